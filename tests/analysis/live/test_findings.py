"""The verdict of a followed job is that of `report`, soon, and it does not flap."""

import dataclasses

import pytest

from mindspeed_perf.analysis.live import kept_replay, sample, watcher
from mindspeed_perf.analysis.live.watcher import Watcher
from mindspeed_perf.analysis.verdict import State
from tests.analysis.live.conftest import assert_agrees_with_report, faults
from tests.support.growing_run import GrowingRun
from tests.support.synthetic_job import Job, SlowCompute, SlowRank, When

JOB = Job(dp=2, microbatches=4, steps=60)


@pytest.mark.slow
@pytest.mark.parametrize("is_large", [False, True])
def test_a_straggler_is_named_soon_and_its_end_too(tmp_path, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(kept_replay, "MANY_SPANS", 10)
        monkeypatch.setattr(kept_replay, "_SPAN_BUDGET", 10)
    loaded, load_steps = [], kept_replay.load_steps
    monkeypatch.setattr(
        kept_replay, "load_steps", lambda run, rows: loaded.append(run.steps[rows]) or load_steps(run, rows)
    )
    growing = GrowingRun(tmp_path, JOB.but(fault=SlowRank(1, 1.2, when=When(21, 40))))
    watching, seen = Watcher([tmp_path]), {}
    for step in range(16, 57, 4):
        growing.advance_to(step)
        seen[step] = faults(watching.refresh().diagnosis)
    assert seen[16] == seen[20] == seen[56] == []
    assert seen[32] == seen[36] == seen[40] == [("slow_rank", [1], 21)]
    steps = [step for own in loaded for step in own]
    assert len(steps) == len(set(steps))
    assert not is_large or max(map(len, loaded[1:])) == 2
    growing.finish()
    assert_agrees_with_report(watching.refresh(), tmp_path)


@pytest.mark.slow
def test_a_slowdown_of_the_whole_job_outlasts_the_latest_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "_MOST_STEPS", 96)
    growing = GrowingRun(tmp_path, JOB.but(steps=600, fault=SlowCompute(1.3, When(71))))
    watching = Watcher([tmp_path])
    for step in (80, 200, 400, 600):
        growing.advance_to(step)
        assert faults(watching.refresh().diagnosis) == [("job_slowdown", [], 71)]
    assert_agrees_with_report(Watcher([tmp_path]).refresh(), tmp_path)


def test_a_finding_that_slips_below_its_threshold_is_held_for_a_while(tmp_path, monkeypatch):
    growing, watching = GrowingRun(tmp_path, JOB.but(fault=SlowRank(1, 1.2))), Watcher([tmp_path])
    growing.advance_to(20)
    named, diagnose = faults(watching.refresh().diagnosis), watcher.diagnose
    monkeypatch.setattr(watcher, "diagnose", lambda *run: dataclasses.replace(diagnose(*run), findings=[]))
    growing.advance_to(49)
    snapshot = watching.refresh()
    assert (snapshot.verdict.state, faults(snapshot.diagnosis)) == (State.DEGRADED, named)
    growing.advance_to(50)
    assert watching.refresh().verdict.state is State.HEALTHY


def test_a_small_fault_is_named_only_once_it_has_lasted(tmp_path):
    growing = GrowingRun(tmp_path, JOB.but(noise=0.005, fault=SlowRank(1, 1.06, when=When(21))))
    watching = Watcher([tmp_path])
    growing.advance_to(20)
    watching.refresh()
    growing.advance_to(30)
    assert Watcher([tmp_path]).refresh().verdict.state is State.DEGRADED
    assert watching.refresh().verdict.state is State.HEALTHY
    growing.advance_to(33)
    assert faults(watching.refresh().diagnosis) == [("slow_rank", [1], 21)]
