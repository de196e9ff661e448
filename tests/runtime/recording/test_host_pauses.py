"""What the report makes of a host that pauses, on a simulated device that works through its backlog."""

import gc
import itertools

import pytest

import mindspeed_perf as perf
from tests.support.runs import lines, report_json


@pytest.fixture
def collect(sim):
    """Runs a collection that takes 60 ms."""
    is_ours = []

    def take_time(phase, info):
        if phase == "start" and is_ours:
            sim.host_work(60)

    def run():
        is_ours.append(True)
        gc.callbacks.append(take_time)
        gc.collect(0)
        gc.callbacks.remove(take_time)
        is_ours.clear()

    return run


@pytest.mark.parametrize("schedule", [{}, {"schedules_method": "dualpipev"}], ids=["known", "dualpipev"])
@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize(("microbatch", "causes"), [(3, []), (0, ["gc_pause"])], ids=["hidden", "exposed"])
def test_a_collection_counts_as_far_as_it_lengthened_the_step(
    sim, start, folder, collect, schedule, every, microbatch, causes
):
    trainer, forwards = start(sim, **schedule), itertools.count()
    trainer.in_forward = lambda: next(forwards) % (4 * every) == microbatch and collect()
    trainer.run(16)
    perf.undo()
    line = lines(folder)[4]
    assert line["host_ms"]["gc"] == 60 and (line["step_ms"] > 125) == bool(causes)
    assert [finding["cause"] for finding in report_json(folder)["findings"]] == causes


@pytest.mark.parametrize("make_sim", ["cuda"], indirect=True)
@pytest.mark.parametrize(("backlog_ms", "has_figures"), [(300, True), (10**6, False)])
@pytest.mark.slow
def test_3000_microbatches_give_the_figures_or_name_the_setting(sim, start, folder, backlog_ms, has_figures):
    trainer = start(sim, microbatches=3000)
    trainer.in_forward = lambda: sim.wait_until(sim.busy_until_ms - backlog_ms)
    trainer.run(3)
    perf.undo()
    report = report_json(folder)
    assert report["stages"][0]["compute_ms"] == (90_000 if has_figures else None)
    assert ("MINDSPEED_PERF_EVENTS" in " ".join(report["notes"])) != has_figures
    assert has_figures or report["verdict"] == "inconclusive"
    assert "no hook sees it" not in " ".join(report["notes"])
