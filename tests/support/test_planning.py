"""The scoring of benchmarks/plan_accuracy.py, on answers and outcomes that are written by hand."""

import pytest

from tests.support.planning.scenarios import SEARCH
from tests.support.planning.training import OUT_OF_MEMORY, Measured, with_flags
from tests.support.planning.trials import Trial
from tests.support.simulated_cluster import Job

JOB = Job(2, "--recompute-granularity selective --recompute-modules mlp core_attn --bf16")
BEFORE = Measured(JOB, None, step_ms=100, peak_bytes=[200, 100])
WHAT_IF = "-- --overlap-grad-reduce"


def trial(question, flags=("--overlap-grad-reduce",), fits=True, **outcome):
    candidate = {"step_ms": 90, "gain_fraction": 0.1, "peak_memory_bytes": [210, 80], "fits": fits}
    return Trial(question, candidate, BEFORE, Measured(with_flags(JOB, flags, ()), None, **outcome))


def test_a_removed_flag_takes_its_values_along():
    edited = with_flags(JOB, ["--num-layers", "2"], ["--recompute-modules"])
    assert edited.flags == "--recompute-granularity selective --bf16 --num-layers 2"


def test_errors_are_of_the_worst_stage_and_the_baseline_is_per_sample():
    doubled = trial(WHAT_IF, ["--global-batch-size", "16"], step_ms=180, peak_bytes=[200, 100])
    assert (doubled.time_error, doubled.memory_error) == pytest.approx((-0.5, -0.2))
    assert (doubled.time_error_of_no_change, doubled.memory_error_of_no_change) == pytest.approx((1 / 9, 0))


@pytest.mark.parametrize(
    ("question", "outcome", "harm"),
    [
        (SEARCH, {"step_ms": 99}, None),
        (SEARCH, {"step_ms": 101}, "it was slower"),
        ("--devices 2", {"step_ms": 101}, "it was slower"),
        (SEARCH, {"failure": OUT_OF_MEMORY, "fits": None}, "it ran out of memory"),
        (WHAT_IF, {"step_ms": 101}, None),
        (WHAT_IF, {"failure": OUT_OF_MEMORY}, "it ran out of memory"),
        (WHAT_IF, {"failure": OUT_OF_MEMORY, "fits": False}, None),
        (WHAT_IF, {"failure": "unknown flag"}, "Megatron did not train it:\nunknown flag"),
        (WHAT_IF, {"step_ms": 100, "flags": ()}, "no flag was printed"),
    ],
)
def test_each_kind_of_harm_is_named(question, outcome, harm):
    assert trial(question, **outcome).harm == harm
