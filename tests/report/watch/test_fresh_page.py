import os
import re
import shutil
import signal
import time
from contextlib import closing
from pathlib import Path

import pytest

from mindspeed_perf.report import page
from mindspeed_perf.report.watch.fresh_page import FreshPage
from tests.support import browser


def fresh_page(path, title, tell=pytest.fail):
    return closing(FreshPage(path, title, tell))


def update_until(keeper, snapshot, condition):
    for _ in range(3000):
        keeper.update(snapshot)
        if condition():
            return
        time.sleep(0.02)
    pytest.fail("the condition never held")


@pytest.mark.slow
def test_the_page_follows_the_verdict_and_outlives_a_failed_write(waiting, healthy, degraded):
    path, told = Path("site/page.html"), []
    path.parent.mkdir()
    with fresh_page(str(path), "<b>absent", told.append) as keeper:
        keeper.update(waiting)
        assert "<title>INCONCLUSIVE: &lt;b&gt;absent" in path.read_text()
        shutil.rmtree("site")
        update_until(keeper, healthy, lambda: "cannot write site/page.html" in "".join(told))
        path.parent.mkdir()
        update_until(keeper, degraded, lambda: path.exists() and "<title>DEGRADED" in path.read_text())
    assert os.listdir("site") == ["page.html"] and 'http-equiv="refresh"' in path.read_text()


def hang(*arguments):
    Path("hanging").touch()
    for _ in range(60_000):  # One long sleep would miss a signal that comes just before it.
        time.sleep(0.01)


def hang_until_killed(*arguments):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    hang()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "function", "stand_in"),
    [(page, "_render", hang_until_killed), (os, "replace", hang)],
    ids=["rendering", "writing"],
)
def test_a_write_that_hangs_holds_up_nothing_and_leaves_no_draft(
    waiting, healthy, monkeypatch, module, function, stand_in
):
    path = Path("site/page.html")
    path.parent.mkdir()
    with fresh_page(str(path), "absent") as keeper:
        keeper.update(waiting)
        monkeypatch.setattr(module, function, stand_in)
        update_until(keeper, healthy, Path("hanging").exists)
        keeper.update(healthy)
    assert os.listdir("site") == ["page.html"] and "Waiting for the run" in path.read_text()


@pytest.mark.slow
def test_the_page_says_how_old_it_is(waiting, healthy):
    for name, snapshot in (("old.html", waiting), ("new.html", healthy)):
        with fresh_page(name, "absent") as keeper:
            keeper.update(snapshot)
    old = Path("old.html")
    old.write_text(re.sub(r"<time>\d+", "<time>2000", old.read_text()))
    with browser.chromium() as chromium:
        stale, fresh = browser.visit(chromium, old), browser.visit(chromium, "new.html")
        assert "out of date" in stale.page.inner_text("#age")
        assert fresh.page.inner_text("#age").endswith(" ago.")
        assert stale.complaints == fresh.complaints == []
