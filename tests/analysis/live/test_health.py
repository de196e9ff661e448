"""Health is fresh in every refresh, and earlier heartbeats take the place of a wait."""

import pytest

from mindspeed_perf.analysis.live.snapshot import Phase
from mindspeed_perf.analysis.live.watcher import Watcher
from mindspeed_perf.analysis.verdict import State
from tests.support.growing_run import GrowingRun
from tests.support.synthetic_job import Job

JOB = Job(dp=2, microbatches=4, steps=12, arguments={"train_iters": 112})


@pytest.fixture
def growing(tmp_path):
    growing = GrowingRun(tmp_path, JOB)
    growing.advance_to(12)
    return growing


@pytest.mark.parametrize("phase, kind", [(Phase.CHECKPOINT, "checkpoint"), (Phase.EVALUATION, "evaluate")])
def test_a_stall_shows_at_once_with_its_phase(growing, clock, phase, kind):
    watcher = Watcher([growing.folder])
    snapshot = watcher.refresh()
    assert snapshot.time_left_s == pytest.approx(100 * snapshot.last_step.step_ms / 1e3, rel=0.05)
    growing.beat(stack=["save"], quiet_s=70, open_spans=[{"name": "timer", "kind": kind}])
    snapshot = watcher.refresh()
    assert (snapshot.verdict.state, snapshot.phase, snapshot.time_left_s) == (State.DOWN, phase, None)
    growing.beat()
    snapshot = watcher.refresh()
    assert (snapshot.verdict.state, snapshot.phase, clock.slept_s) == (State.HEALTHY, Phase.TRAINING, 0)


def test_a_job_whose_clock_is_wrong_lives_as_long_as_it_beats(growing, clock):
    watcher = Watcher([growing.folder])
    watcher.refresh()
    for beat in range(20):
        growing.beat(time_s=1000.0 + beat)
        clock.now_s += 10
        assert watcher.refresh().verdict.state is State.HEALTHY
    clock.now_s += 10
    assert watcher.refresh().verdict.state is State.HEALTHY
    clock.now_s += 10
    assert (watcher.refresh().summary.health.state, clock.slept_s) == ("stopped", 0)


def test_only_the_first_look_at_a_dead_job_waits(growing, clock):
    growing.beat(time_s=1000.0)
    watcher = Watcher([growing.folder])
    assert watcher.refresh().verdict.state is State.DOWN
    slept_s = clock.slept_s
    assert (watcher.refresh().verdict.state, clock.slept_s) == (State.DOWN, slept_s)
    growing.beat(time_s=1002.0)
    assert watcher.refresh().verdict.state is State.HEALTHY


def test_a_torn_heartbeat_ends_no_stall(growing, clock):
    growing.beat(stack=["wait"], quiet_s=70)
    watcher = Watcher([growing.folder])
    watcher.refresh()
    for path in growing.folder.glob("*/*.heartbeat.json"):
        path.write_text('{"time_s": 17')
    assert (watcher.refresh().verdict.state, clock.slept_s) == (State.DOWN, 0)
