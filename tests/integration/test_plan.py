"""`plan` in a closed loop on the simulated cluster. benchmarks/plan_accuracy.py has many more changes."""

from dataclasses import replace

import pytest

from tests.support.planning.scenarios import CHUNK_LAYERS, SEARCH, SHARDED, STAGES, recomputing
from tests.support.planning.training import measure
from tests.support.planning.trials import try_out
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
