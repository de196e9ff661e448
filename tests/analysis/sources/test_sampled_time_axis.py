"""When things happened in a long run, of which only a sample is read."""

import re

import numpy as np
import pytest

from mindspeed_perf.analysis.diagnosis import diagnose
from mindspeed_perf.analysis.sources import run as run_module
from mindspeed_perf.analysis.sources.sampling import sample_configurations
from tests.support.runs import load_run, report_json
from tests.support.synthetic.long_runs import write_long_run
from tests.support.synthetic_job import Job

pytestmark = pytest.mark.slow

JOB = Job(stages=1, dp=4, microbatches=4, steps=24)
STEPS, SAMPLE = 4500, 96


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(run_module, "MOST_LINES", 2 * SAMPLE * JOB.world_size)


def slow_rank(is_slow):
    """Rank 2 computes for twice as long, and the others wait for it."""

    def change(rank, line):
        if is_slow(line["step"]):
            ms = line["device_ms"] = dict(line["device_ms"])
            line["step_ms"] += 240
            for name, extra_ms in (
                {"forward": 80, "backward": 160} if rank == 2 else {"grad_sync": 240}
            ).items():
                ms[name] += extra_ms

    return change


def stalls(period, first=1, last=STEPS):
    """On rank 1, outside the schedule."""

    def change(rank, line):
        if first <= line["step"] <= last and line["step"] % period == 7:
            line["step_ms"] += 25 * period
            if rank != 1:
                line["device_ms"] = {
                    **line["device_ms"],
                    "grad_sync": line["device_ms"]["grad_sync"] + 25 * period,
                }

    return change


def sampled_steps(table):
    return table.steps[table.rows()]


@pytest.mark.parametrize("lengths", [[9000], [9000, 5], [9000, 200], [40, 9000], [500] * 20])
def test_the_latest_configuration_gets_half_of_the_sample_and_its_latest_steps(lengths):
    configurations = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    samples = sample_configurations(configurations, 144)
    assert sum(map(len, samples)) <= 144 and len(samples[-1]) >= min(lengths[-1], 72)
    assert samples[-1][-24:].tolist() == configurations[-1][-24:].tolist()
    assert all(len(sample) >= 32 for sample in samples[-3:-1])
    assert all((np.diff(sample) > 0).all() for sample in samples)


def test_throughput_is_that_of_the_latest_configuration():
    write_long_run("run", JOB.but(state="running"), 1500)
    later = JOB.but(launch="later", first_step=1501, start_s=JOB.start_s + 5000, forward_ms=10)
    write_long_run("run", later.but(arguments={"use_flash_attn": True}), 300)
    report = report_json("run")
    assert report["analysed_steps"]["count"] == SAMPLE // 2
    assert report["samples_per_second"] == pytest.approx(32e3 / report["step_ms"]["median"], rel=0.02)
    assert report["configuration_changes"][0]["samples_per_second"]["change_fraction"] > 0.8


def test_a_shift_between_sampled_steps_is_dated_exactly():
    write_long_run("run", JOB, STEPS, slow_rank(lambda step: 1777 <= step <= 3321))
    assert not {1776, 1777, 3321, 3322} & set(sampled_steps(load_run(["run"])))
    (found,) = report_json("run")["findings"]
    assert (found["cause"], found["ranks"]) == ("slow_rank", [2])
    assert (found["first_step"], found["last_step"]) == (1777, 3321)


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy")
    write_long_run(folder, JOB, STEPS)
    return folder


@pytest.mark.parametrize("length", [20, 300])
def test_a_slow_stretch_between_sampled_steps_is_found_and_moves_no_mean(healthy, length):
    sampled = sampled_steps(load_run([healthy]))
    first = int(sampled[np.diff(sampled).argmax()]) + 50
    last = first + length - 1
    write_long_run("run", JOB, STEPS, slow_rank(lambda step: first <= step <= last))
    report, even = report_json("run"), report_json(healthy)
    (found,) = report["findings"]
    assert (found["cause"], found["ranks"]) == ("slow_rank", [2])
    assert (found["first_step"], found["last_step"]) == (first, last)
    assert f"Steps {first} to {last}, which" in report["notes"][1]
    assert float(re.search(r"cost (\S+) s", report["notes"][1])[1]) == pytest.approx(0.24 * length, rel=0.05)
    assert report["step_ms"] == pytest.approx(even["step_ms"], rel=0.01) and len(even["notes"]) == 1


@pytest.mark.parametrize(("period", "first", "last"), [(1000, 1, STEPS), (64, 1500, 4000)])
def test_a_periodic_stall_is_found_with_its_period(period, first, last):
    write_long_run("run", JOB, STEPS, stalls(period, first, last))
    due = [step for step in range(first, last + 1) if step % period == 7]
    report = report_json("run")
    until = "on" if last == STEPS else f"to step {due[-1]}"
    assert f"One step in every {period:,}, from step {due[0]} {until}, took" in report["notes"][2]
    (found,) = report["findings"]
    assert (found["cause"], found["ranks"], found["period_steps"]) == ("host_work", [1], period)
    table = load_run(["run"])
    assert diagnose(table, table.rows()).findings[0].best_estimate == pytest.approx(25 / 283, abs=0.01)
    assert (found["first_step"], found["last_step"]) == (due[0], None if last == STEPS else due[-1])
    assert (report["verdict"] == "degraded") == (last == STEPS)


def test_stalls_at_random_have_no_period():
    stalled = set(np.random.default_rng(0).integers(1, STEPS, 60).tolist())
    write_long_run(
        "run", JOB, STEPS, lambda rank, line: line["step"] in stalled and line.update(step_ms=5000)
    )
    notes = report_json("run")["notes"]
    assert "far longer" in notes[1] and len(notes) == 2
