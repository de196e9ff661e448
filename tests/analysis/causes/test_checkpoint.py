"""Costly saves and evaluations, on simulated jobs."""

import pytest

from tests.support.run_edits import edit_lines
from tests.support.runs import report_json
from tests.support.synthetic.faults import Checkpoints, When
from tests.support.synthetic.long_runs import write_long_run
from tests.support.synthetic_job import Job, step_times_ms, write_run

JOB = Job(stages=1, dp=2, steps=60, fault=Checkpoints(3000, 10))
STEP_MS = step_times_ms(JOB.healthy()).mean()


def findings(folder, *options):
    return report_json(folder, *options)["findings"]


@pytest.mark.parametrize("changes", [{}, {"format": 1}, {"steps_with_spans": 0}], ids=str)
def test_costly_saves_are_a_continuing_fault(tmp_path, changes):
    write_run(tmp_path, JOB.but(**changes))
    (finding,) = findings(tmp_path)
    assert (finding["cause"], finding["last_step"], finding["period_steps"]) == ("checkpoint", None, 10)
    assert finding["gain_fraction"] == pytest.approx(3000 / (3000 + 10 * STEP_MS), abs=0.02)
    assert finding["flags"] == ["--async-save", "--use-persistent-ckpt-worker"]


@pytest.mark.parametrize(
    "saves",
    [Checkpoints(100, 10), Checkpoints(60_000, 60), Checkpoints(60_000, 10, When(10, 10))],
    ids=["cheap", "only the final one", "one, long ago"],
)
def test_saves_that_are_no_continuing_fault(tmp_path, saves):
    write_run(tmp_path, JOB.but(fault=saves))
    assert report_json(tmp_path)["verdict"] == "healthy"


def test_saves_that_become_slow_and_recover(tmp_path):
    write_run(tmp_path, JOB.but(steps=100, fault=Checkpoints(3000, 10)))
    edit_lines(
        tmp_path, "checkpoint", lambda line: None if 40 <= line["step"] <= 70 else line.update(elapsed_ms=9)
    )
    (finding,) = findings(tmp_path)
    assert (finding["first_step"], finding["last_step"]) == (40, 70)
    assert findings(tmp_path, "--steps", "1:75")[0]["last_step"] is None
    assert not findings(tmp_path, "--steps", "75:100")


def test_saves_that_are_asynchronous_already_can_only_be_rarer(tmp_path):
    write_run(tmp_path, JOB.but(arguments={"async_save": True, "save_interval": 10}))
    (finding,) = findings(tmp_path)
    assert finding["flags"] == ["--save-interval", "500"] and "already asynchronous" in finding["evidence"]


@pytest.mark.slow
def test_a_long_run_counts_the_saves_that_its_sample_misses(tmp_path, monkeypatch):
    monkeypatch.setattr("mindspeed_perf.analysis.sources.run.MOST_LINES", 200)
    write_long_run(tmp_path, JOB.healthy().but(steps=20), 3000, checkpoint_every=250)
    edit_lines(tmp_path, "checkpoint", lambda line: line.update(elapsed_ms=50 * STEP_MS))
    (finding,) = findings(tmp_path)
    assert (finding["figures"]["saves"], finding["last_step"]) == (11, None)
    assert finding["gain_fraction"] == pytest.approx(11 * 50 / (11 * 50 + 3000), abs=0.005)


@pytest.mark.parametrize(("every", "is_noted"), [(10, True), (60, False)])
def test_costly_evaluation_gets_a_note_unless_it_only_ends_the_job(tmp_path, every, is_noted):
    write_run(tmp_path, JOB.healthy().but(eval_every=every, eval_ms=10 * STEP_MS))
    report = report_json(tmp_path)
    assert report["verdict"] == "healthy"
    assert (
        any("Evaluation takes 49%" in note for note in report["notes"]) == bool(report["notes"]) == is_noted
    )
