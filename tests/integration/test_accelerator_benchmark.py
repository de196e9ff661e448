"""The script for GPU machines, run without one."""

import importlib
import os
import sys

import pytest

from benchmarks import paired
from benchmarks.device_checks import CHECKS
from mindspeed_perf.verify import processes
from tests.support import launch
from tests.support.simulated_cluster import Job


def gpu_checks(tmp_path, *words, **variables):
    lines = []
    env = launch.environment(env={"PYTHON": sys.executable, "TMPDIR": tmp_path, **variables})
    script = os.fspath(launch.ROOT / "scripts" / "gpu_checks.sh")
    status = processes.run([script, *words], env, tmp_path / "log", lines.append, launch.TIMEOUT_S)
    return status, "\n".join(filter(None, lines))


@pytest.mark.slow
def test_every_row_is_measured_and_none_is_given_as_a_gpus(tmp_path):
    status, output = gpu_checks(tmp_path, "--cpu", "--rounds", "2", "--steps", "2", "--seconds", "2000")
    assert status == 0, output
    assert all("not a GPU]" in line for line in output.splitlines()) and "target" not in output
    assert output.count(": passed") == len(CHECKS) and output.count("event timers, ") == 3
    in_order = (
        "spans follow stream changes: passed",
        "losses off and on: identical to the last bit in 4 steps",
        "package on over off: ",
        "the recorder's estimate",
        "detail steps with recomputation, losses: identical to the last bit in 4 steps",
        "plan, from no recomputation to full recomputation, step time over before: predicted ",
        "plan, from full recomputation to no recomputation, step time over before: predicted ",
        "event timers, ",
        "cleaning off: fails",
        "cleaning auto: survives",
        "steps afterwards over before: ",
        "stock timers at level 2 over off: ",
        "torch.profiler over off: ",
    )
    places = [output.index(text) for text in in_order]
    assert places == sorted(places)


@pytest.mark.slow
def test_what_does_not_fit_the_budget_is_skipped_and_named(tmp_path):
    status, output = gpu_checks(tmp_path, "--cpu", "--seconds", "30")
    assert status == 2 and output.count("skipped for lack of time: ") == 8


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.syspath_prepend(launch.ROOT / "benchmarks")
    return importlib.import_module("accelerator")


@pytest.mark.parametrize(
    ("on", "control", "words", "at_fault"),
    [
        (1.0, 1.0, "identical", False),
        (1.1, 1.0, "DIFFERENT in 1 of 2", True),
        (1.1, 1.2, "cannot tell", False),
    ],
)
def test_a_changed_loss_is_ours_only_if_the_device_repeats_itself(accelerator, on, control, words, at_fault):
    losses = {accelerator.OFF: [2.0, 1.0], accelerator.ON: [2.0, on], accelerator.CONTROL: [2.0, control]}
    sentence, blamed = accelerator.compare_losses(losses)
    assert words in sentence and blamed == at_fault


@pytest.mark.slow
def test_the_check_of_a_plan_tells_a_right_prediction_from_a_wrong_one(accelerator, cluster):
    """CPU mode has no memory figures, so this takes runs from the simulated cluster."""
    check = accelerator.plan_check
    before, after = (
        check.planner_of(cluster.run(Job(flags=f"--num-layers 3 --eval-iters 0 {flags}", steps=4)).run)
        for flags in ("", check.FULL)
    )
    ratio = after.current.step_ms.value / before.current.step_ms.value
    for rows in (check.predictions(before, after, ratio), check.predictions(after, before, 1 / ratio)):
        assert [is_met for _, is_met in rows.values()] == [True, True], rows
    assert not check.predictions(before, after, 1.0)["step time over before"][1]


def test_a_target_is_judged_only_when_the_whole_range_is_on_one_side():
    median = paired.median_range(range(1, 10))
    assert median == (5, 2, 8)  # The sign test's table for nine samples.
    assert [median.verdict(target) for target in (1, 5, 8)] == ["MISSED", "cannot tell", "met"]
    assert paired.median_range([1] * 5).verdict(2) == "cannot tell"


@pytest.mark.slow
def test_it_refuses_to_run_without_a_gpu(tmp_path):
    status, output = gpu_checks(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert status == 2 and "no CUDA GPU" in output


@pytest.mark.parametrize("variable", ["PYTHON", "MEGATRON"])
def test_it_says_what_is_missing(tmp_path, variable):
    status, output = gpu_checks(tmp_path, **{variable: tmp_path / "absent"})
    assert status == 2 and variable in output
