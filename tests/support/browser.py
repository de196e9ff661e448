"""Opens a page in the system's Chromium, offline. As a script, takes its picture: PAGE.html PICTURE.png."""

import shutil
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest

# Moves a pointer along a canvas and gathers the tooltips, without a round trip for each pixel.
_SWEEP = """(canvas, y) => {
    const [box, said] = [canvas.getBoundingClientRect(), new Set()];
    for (let x = 0; x < box.width; x++) {
        canvas.dispatchEvent(new PointerEvent("pointermove", {clientX: box.x + x, clientY: box.y + y}));
        const tooltip = document.getElementById("tooltip");
        if (!tooltip.hidden) said.add(tooltip.textContent);
    }
    return [...said];
}"""
# Has the charts drawn again, as a change of theme does, and gathers what one of them writes.
_LABELS = """(canvas) => {
    const [pen, written] = [canvas.getContext("2d"), []];
    pen.fillText = (text) => written.push(text);
    DARK_THEME.dispatchEvent(new Event("change"));
    delete pen.fillText;
    return written;
}"""


@dataclass
class Visit:
    page: object
    #: Console errors and warnings, exceptions, dialogs, and requests for anything but the page.
    complaints: list = field(default_factory=list)


@contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium; see scripts/install_browser.sh")
    api = pytest.importorskip("playwright.sync_api", reason="needs playwright from requirements-test.txt")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program, args=["--disable-gpu", "--disable-quic"]
        )
        try:
            yield browser
        finally:
            browser.close()


def visit(browser, path):
    page = browser.new_page(viewport={"width": 1280, "height": 900}, offline=True)
    address, complaints = Path(path).resolve().as_uri(), []
    page.on("console", lambda said: said.type in ("error", "warning") and complaints.append(said.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url != address and complaints.append(request.url))
    page.goto(address)
    # The charts are drawn once they have a size.
    page.evaluate("new Promise((drawn) => requestAnimationFrame(() => requestAnimationFrame(drawn)))")
    return Visit(page, complaints)


def tooltips(page, section, y=15):
    return page.locator(f"#{section} canvas").evaluate(_SWEEP, y)


def labels(page, section):
    return page.locator(f"#{section} canvas").evaluate(_LABELS)


if __name__ == "__main__":
    with chromium() as running:
        seen = visit(running, sys.argv[1])
        seen.page.screenshot(path=sys.argv[2], full_page=True)
    sys.exit("\n".join(seen.complaints) or 0)
