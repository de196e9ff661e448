import pytest

from mindspeed_perf.analysis.live.snapshot import Phase
from mindspeed_perf.analysis.live.watcher import Watcher
from mindspeed_perf.analysis.verdict import State
from tests.support.synthetic_job import Job, SlowRank, When, write_run


def test_the_figures_describe_the_latest_steps(tmp_path):
    watcher = Watcher([tmp_path / "run"], peak_tflops=100)
    waiting = watcher.refresh()
    assert (waiting.phase, waiting.verdict.state) == (Phase.WAITING, State.INCONCLUSIVE)
    assert "does not exist" in waiting.problem

    step_ms = write_run(tmp_path / "run", Job(dp=3, steps=40, fault=SlowRank(4, 1.5, when=When(21))))
    snapshot = watcher.refresh()
    assert (snapshot.phase, snapshot.verdict.state) == (Phase.ENDED, State.DEGRADED)
    assert [step.number for step in snapshot.history] == list(range(1, 41))
    assert snapshot.last_step.step_ms == pytest.approx(step_ms[-1], rel=0.01)
    assert snapshot.last_step.loss == pytest.approx(2 + 9 / 5)
    assert snapshot.samples_per_second < 0.9 * snapshot.summary.samples_per_second
    assert snapshot.slowest_ranks[0].place.rank == 4
    assert snapshot.slowest_ranks[0].excess_fraction == pytest.approx(0.5, abs=0.05)
    assert 0 < snapshot.memory.free_fraction < 1
