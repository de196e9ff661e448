"""The report says that no fault stands out only where it could have seen one."""

import shutil
from pathlib import Path

import pytest

from mindspeed_perf.analysis.sources import run as run_module
from tests.support.run_edits import edit_lines
from tests.support.runs import report_json, report_text
from tests.support.synthetic.long_runs import write_long_run
from tests.support.synthetic_job import Job, SlowRank, write_run

JOB = Job(stages=2, microbatches=4, steps=12)
ALL_CLEAR = "No fault stands out"


def outputs(*arguments):
    """The terminal's text and the page's."""
    return report_text("run", "--html", "page.html", *arguments), Path("page.html").read_text()


def graphed(line):
    line.update(graph=True, device_ms={"forward": None, "backward": None}, spans=None)


def without_events(line):
    line["device_ms"].update(forward=None, backward=None)


def without_timers(line):
    line.update(device_ms={}, host_ms={}, pipeline_ms=None, spans=None)


@pytest.mark.parametrize(
    ("change", "rank", "reason"),
    [
        (graphed, "*", "one CUDA graph"),
        (without_events, "*", "all device events are in use"),
        (without_events, 1, "all device events are in use"),
        (without_timers, "*", "calls no forward or backward timer"),
    ],
)
def test_without_compute_times_it_cannot_tell(tmp_path, change, rank, reason):
    write_run("run", JOB)
    edit_lines(tmp_path / "run", "step", change, rank)
    for text in outputs():
        (verdict,) = [line for line in text.splitlines() if "Cannot tell" in line]
        assert reason in verdict and ALL_CLEAR not in text


@pytest.mark.parametrize(("steps", "window"), [(1, ":"), (12, "7")])
def test_from_one_step_it_cannot_tell(steps, window):
    write_run("run", JOB.but(steps=steps))
    for text in outputs("--steps", window):
        assert "it takes 5 steps" in text and ALL_CLEAR not in text


def test_without_every_ranks_records_it_cannot_tell():
    write_run("run", JOB)
    shutil.rmtree("run/rank-00001")
    for text in outputs():
        assert "some ranks left no records" in text and ALL_CLEAR not in text


def test_a_healthy_run_is_clear_though_its_last_step_lacks_device_times(tmp_path):
    write_run("run", JOB)
    edit_lines(tmp_path / "run", "step", lambda line: without_events(line) if line["step"] == 12 else None)
    for text in outputs():
        assert ALL_CLEAR in text and "Cannot tell" not in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stall_ms", "window", "is_clear"),
    [(600_000, ":", False), (600_000, "290:310", False), (600_000, "310:", True), (2_000, ":", True)],
)
def test_a_costly_stall_is_listed_or_prevents_the_all_clear(monkeypatch, stall_ms, window, is_clear):
    def stall(rank, line):
        if line["step"] == 300:
            line["step_ms"] = stall_ms

    monkeypatch.setattr(run_module, "MOST_LINES", 256)
    write_long_run("run", JOB, 600, stall)
    report = report_json("run", "--steps", window)
    listed = [finding["first_step"] for finding in report["findings"] if finding["last_step"]]
    assert (report["verdict"] == "healthy" and not listed) == is_clear
    assert is_clear or listed == [300] or "unexplained" in report["verdict_sentence"]


def test_a_fault_is_the_answer():
    write_run("run", JOB.but(dp=4, fault=SlowRank(rank=1, factor=1.5)))
    for text in outputs():
        assert "rank 1" in text and ALL_CLEAR not in text and "Cannot tell" not in text
