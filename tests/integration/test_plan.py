"""`plan` in a closed loop on the simulated cluster. benchmarks/plan_accuracy.py has many more changes."""

from dataclasses import replace

import pytest

from tests.support.planning.scenarios import CHUNK_LAYERS, SEARCH, SHARDED, STAGES, recomputing
from tests.support.planning.training import measure, with_flags, with_restart
from tests.support.planning.trials import plan_json, try_out
from tests.support.runs import report_json
from tests.support.simulated_cluster import Costs, Job
from tests.support.simulated_cluster.layouts import TWO_STAGES

pytestmark = pytest.mark.slow

HEAVY_LAST_STAGE = Job(2, TWO_STAGES, costs=Costs(output_layer_us=250))


def tried(cluster, question):
    def train(job):
        return measure(cluster.run(job))

    trial = try_out(train(HEAVY_LAST_STAGE), question, train)
    assert trial.harm is None
    assert trial.candidate["fits"]
    return trial


@pytest.mark.parametrize(
    "question",
    [SEARCH, f"-- {CHUNK_LAYERS} 1", f"-- {recomputing('block', 1)}", f"-- {STAGES} 1 {SHARDED}"],
    ids=["search", "interleaving", "recomputation", "replicas for stages"],
)
def test_the_printed_flags_train_as_predicted(cluster, question):
    trial = tried(cluster, question)
    assert abs(trial.time_error) < 0.03 < abs(trial.time_error_of_no_change)
    assert abs(trial.memory_error) < 0.08 < abs(trial.memory_error_of_no_change)
    assert trial.candidate["gain_fraction"] == pytest.approx(
        1 - trial.after.sample_ms / trial.before.sample_ms, abs=0.03
    )


def test_a_new_micro_batch_size_takes_a_time_within_its_range(cluster):
    trial = tried(cluster, "-- --micro-batch-size 4")
    assert trial.time_is_in_range
    assert abs(trial.memory_error) < 0.08 < abs(trial.memory_error_of_no_change)


def test_a_restart_with_the_advised_flags_shows_the_predicted_gain_beside_the_measured(cluster, tmp_path):
    stopping, resuming = with_restart(Job(2, f"{TWO_STAGES} {recomputing('uniform', 1)}"), "")
    with cluster.start(stopping, tmp_path) as running:
        before = measure(running.wait().check())
    best = next(one for one in plan_json(before.run)["candidates"] if not one["convert_checkpoint"])
    assert "--recompute-granularity" in best["remove_flags"]
    advised = replace(with_flags(resuming, best["flags"], best["remove_flags"]), steps=resuming.steps)
    with cluster.start(advised, tmp_path) as running:
        after = measure(running.wait().check())
    (change,) = report_json(after.run)["configuration_changes"]
    true_gain = 1 - after.step_ms / before.step_ms
    assert change["predicted_gain_fraction"] == pytest.approx(best["gain_fraction"], abs=0.001)
    assert change["gain_fraction"] == pytest.approx(true_gain, abs=0.01)
    assert best["gain_fraction"] == pytest.approx(true_gain, abs=0.02) and true_gain > 0.15
    assert best["peak_memory_bytes"] == pytest.approx(after.peak_bytes, rel=0.08)
