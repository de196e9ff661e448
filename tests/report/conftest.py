import pytest

from mindspeed_perf.cli import main
from tests.support import browser


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as running:
        yield running


@pytest.fixture
def show(chromium):
    """Opens a run's page. The test fails if the page logs an error, opens a dialog or fetches anything."""
    visits = []

    def open_page(folder):
        assert main(["report", str(folder), "--html", "page.html"]) == 0
        visits.append(browser.visit(chromium, "page.html"))
        return visits[-1].page

    yield open_page
    for visit in visits:
        visit.page.close()
        assert visit.complaints == []
