"""The manual's links lead somewhere, and its tables keep up with the code."""

import re

import pytest

from mindspeed_perf.runtime import session
from tests.support.launch import ROOT
from tests.support.runs import report_json

DOCS = ROOT / "docs"
PAGES = [*ROOT.glob("*.md"), *DOCS.glob("*.md"), ROOT / "patches/README.md"]


def anchors(page):
    titles = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.*\]\(docs/(.*\.md)\)", (ROOT / "README.md").read_text(), re.MULTILINE))
    assert listed == {page.name for page in DOCS.glob("*.md")}


def test_every_setting_has_a_row():
    rows = re.findall(r"^\| `([A-Z_]+)` \|", (DOCS / "settings.md").read_text(), re.MULTILINE)
    assert {setting.variable for setting in session.SETTINGS} <= set(rows)


def test_every_key_of_the_report_is_explained():
    report = report_json(ROOT / "tests/samples/format-1")
    text = "".join((DOCS / f"{name}.md").read_text() for name in ("report", "verdict", "findings"))
    keys = [*report, *report["stages"][0], *report["findings"][0], *report["job"], *report["health"]]
    assert [key for key in keys if f"`{key}`" not in text] == []
