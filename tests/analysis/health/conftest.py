import functools

import pytest

from tests.support.heartbeats import HandWrittenRun


@pytest.fixture
def make_run(monkeypatch):
    return functools.partial(HandWrittenRun, monkeypatch)


@pytest.fixture
def run(make_run):
    """Four stages."""
    return make_run()
