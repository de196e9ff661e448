import time

import pytest

from mindspeed_perf.analysis.diagnosis import diagnose
from mindspeed_perf.analysis.sources.opening import open_run
from mindspeed_perf.analysis.summary import summarize
from mindspeed_perf.analysis.verdict import judge


class Clock:
    """Moves only when a test or a sleep moves it."""

    def __init__(self):
        self.now_s, self.slept_s = time.time(), 0.0

    def sleep(self, seconds):
        self.now_s += seconds
        self.slept_s += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "monotonic", lambda: clock.now_s)
    monkeypatch.setattr(time, "sleep", clock.sleep)
    return clock


def faults(diagnosis):
    return [(each.cause, each.ranks, each.episode.first_step) for each in diagnosis.continuing_faults]


def assert_agrees_with_report(snapshot, folder):
    run = open_run([folder])
    summary, diagnosis = summarize(run, run.rows()), diagnose(run, run.rows())
    assert snapshot.verdict == judge(summary, diagnosis), snapshot.problem
    assert faults(snapshot.diagnosis) == faults(diagnosis)
    assert snapshot.goodput_fraction == pytest.approx(summary.job_time.goodput_fraction)
    assert snapshot.summary.job == summary.job
    assert snapshot.summary.tokens_per_second == pytest.approx(summary.tokens_per_second, rel=1e-3)
