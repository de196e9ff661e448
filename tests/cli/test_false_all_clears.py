"""Runs whose recorded steps look well, although they say nothing about the job now, or about a change."""

import pytest

from mindspeed_perf.analysis.alerts import AlertTracker, Event, Waits
from mindspeed_perf.analysis.live.snapshot import Phase
from mindspeed_perf.analysis.live.watcher import Watcher
from mindspeed_perf.cli import main
from tests.support.growing_run import GrowingRun
from tests.support.run_edits import edit_lines
from tests.support.synthetic_job import Job, SlowCompute, SlowRank, When, restarted, write_run

JOB = Job(dp=2, steps=20)


def events(watcher, times_s=(0, 599, 601)):
    tracker = AlertTracker(Waits(60, 600))
    alerts = [tracker.update(watcher.refresh(), now_s) for now_s in times_s]
    return [alert and alert.event for alert in alerts]


@pytest.mark.slow
def test_a_restart_is_not_healthy_before_it_has_trained(tmp_path, capsys):
    write_run(tmp_path, JOB.but(state="failed"))
    again = GrowingRun(tmp_path, restarted(JOB))
    again.advance_to(0)
    assert main(["report", str(tmp_path), "--check"]) == 5
    assert "it has restarted" in capsys.readouterr().out
    assert main(["report", str(tmp_path), "--check", "--steps", ":15"]) == 0
    again.advance_to(35)
    assert main(["report", str(tmp_path), "--check"]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("heartbeat", ['{"time_s": 1, "state": "off"}', ""])
def test_a_job_that_no_longer_records_is_not_healthy_and_raises_an_alert(tmp_path, capsys, heartbeat):
    write_run(tmp_path, JOB)
    for path in tmp_path.glob("*/*.heartbeat.json"):
        path.write_text(heartbeat)
    assert main(["report", str(tmp_path), "--check"]) == 5
    assert "stopped recording" in capsys.readouterr().out
    assert events(Watcher([tmp_path])) == [None, None, Event.UNREADABLE]


def test_a_watch_waits_only_for_a_run_that_may_still_come(tmp_path):
    for folder in (tmp_path, tmp_path / "missing"):
        assert Watcher([folder]).refresh().phase is Phase.WAITING
    write_run(tmp_path, JOB)
    assert Watcher([tmp_path], launch="misspelt").refresh().phase is Phase.UNREADABLE
    for path in tmp_path.glob("*/*.steps.jsonl"):
        path.write_text("damaged\n")
    assert events(Watcher([tmp_path])) == [None, None, Event.UNREADABLE]


@pytest.mark.slow
def test_a_gate_does_not_pass_on_windows_that_overlap(tmp_path, capsys):
    write_run(tmp_path, Job(steps=150, fault=SlowCompute(1.1, When(16))))
    gate = ["compare", str(tmp_path), str(tmp_path), "--fail-above", "5", "--steps-b", "16:"]
    assert main(gate) == 5
    assert "share steps" in capsys.readouterr().out
    assert main([*gate, "--steps-a", ":15"]) == 3


def test_the_log_gives_the_whole_excess_of_one_of_two_ranks(tmp_path, capsys):
    write_run(tmp_path, JOB.but(noise=0, fault=SlowRank(1, 1.5)))
    assert main(["watch", str(tmp_path), "--once"]) == 0
    log = capsys.readouterr().out
    assert "slowest rank 1 (node-000) +50%" in log and "runs: mindspeed-perf profile" in log


def test_the_log_shows_a_loss_that_stopped_being_a_number(tmp_path, capsys):
    write_run(tmp_path, Job(steps=12))
    edit_lines(tmp_path, "step", lambda line: line.update(loss="nan") if line["step"] > 9 else None)
    assert main(["watch", str(tmp_path), "--once"]) == 0
    assert "loss NaN" in capsys.readouterr().out
