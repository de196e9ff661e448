"""Data waits and garbage collections that start, stop, recur and drift."""

import pytest

from tests.support.run_edits import edit_lines
from tests.support.runs import report_json
from tests.support.synthetic.faults import DataWait, GcPause, When
from tests.support.synthetic_job import Job, step_times_ms, write_run

JOB = Job(stages=2, dp=2, steps=120)


def faults(folder):
    return [finding for finding in report_json(folder)["findings"] if finding["cause"] != "bubble"]


@pytest.mark.parametrize(
    ("fault", "steps", "pattern"),
    [
        (DataWait((0,), 30, When(61)), (61, None), "shift"),
        (DataWait((0,), 30, When(31, 70)), (31, 70), "shift"),
        (DataWait(None, 300, When(20, every=20)), (20, None), "periodic"),
        (DataWait(None, 30, When(41, ramp_steps=80)), (43, None), "drift"),
        (GcPause(150, 0.5, When(31, 70)), (31, 70), "shift"),
        (GcPause(400, 8, When(61)), (61, None), "bursts"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_pause_has_its_steps_and_its_gain_between_them(tmp_path, fault, steps, pattern):
    job = JOB.but(fault=fault)
    step_ms = write_run(tmp_path, job)
    (finding,) = faults(tmp_path)
    assert (finding["cause"], finding["last_step"], finding["pattern"]) == (fault.cause, steps[1], pattern)
    assert finding["first_step"] == pytest.approx(steps[0], abs=3)
    between = slice(finding["first_step"] - 1, finding["last_step"])
    cost = 1 - step_times_ms(job.healthy())[between].sum() / step_ms[between].sum()
    assert finding["gain_fraction"] == pytest.approx(cost, abs=0.04 if pattern == "bursts" else 0.02)


def test_a_harmless_steady_wait_does_not_hide_an_onset(tmp_path):
    write_run(tmp_path, JOB.but(data_ms=1, fault=DataWait(None, 30, When(61))))
    assert faults(tmp_path)[0]["first_step"] == 61


@pytest.mark.parametrize("fault", [DataWait((0,), 30, When(61)), GcPause(150, 2, When(61))], ids=str)
def test_without_spans_a_pause_is_found_without_a_gain(tmp_path, fault):
    write_run(tmp_path, JOB.but(steps_with_spans=0, fault=fault))
    assert [(each["cause"], each["gain_fraction"]) for each in faults(tmp_path)] == [(fault.cause, None)]


def test_without_spans_collections_that_lengthen_no_step_are_no_fault(tmp_path):
    write_run(tmp_path, JOB.but(steps_with_spans=0))
    edit_lines(tmp_path, "step", lambda line: line["host_ms"].update(gc=200 * (line["step"] % 3 == 0)))
    assert not faults(tmp_path)


@pytest.mark.slow
def test_the_breakdown_counts_rare_waits_as_often_as_they_happened(tmp_path):
    job = JOB.but(steps=400, fault=DataWait(None, 2000, When(50, every=100)))
    step_ms = write_run(tmp_path, job)
    found = report_json(tmp_path)["time_fractions"]
    assert found["data_wait"] == pytest.approx(
        1 - step_times_ms(job.healthy()).sum() / step_ms.sum(), abs=0.02
    )
    assert found["unexplained"] < 0.02
