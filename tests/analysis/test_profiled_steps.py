"""The pause of a kernel trace is no finding and no hang, and a slow rank's finding offers the trace."""

import shlex
from pathlib import Path

import pytest

from mindspeed_perf.analysis.live import sample
from mindspeed_perf.analysis.live.watcher import Watcher
from mindspeed_perf.analysis.sources import run as reading
from mindspeed_perf.schema import profiles
from tests.support.heartbeats import FORWARD, RECEIVE, HandWrittenRun
from tests.support.run_edits import edit_lines
from tests.support.runs import report_json, report_text
from tests.support.synthetic_job import HostWork, Job, SlowRank, When, write_run


def mark(folder, first, last):
    """On rank 1 alone, as when the others hear of the request late."""
    edit_lines(folder, "step", lambda line: line.update(profiled=first <= line["step"] <= last), rank=1)
    with next(folder.glob("rank-00001/*.jsonl")).open("a") as file:
        file.write(f'{{"type": "profile", "time_s": 0, "step": {first}, "steps": {last - first + 1}}}\n')


@pytest.mark.parametrize("steps", [16, pytest.param(400, marks=pytest.mark.slow)])
def test_profiled_steps_are_left_out_for_all_ranks(tmp_path, monkeypatch, steps):
    monkeypatch.setattr(reading, "MOST_LINES", 256)  # The longer run is sampled.
    monkeypatch.setattr(sample, "_MOST_LINES", 256)
    when = When(steps - 3, steps - 2)
    faults = (SlowRank(1, 3, when=when), HostWork(60_000, when=when))
    write_run(tmp_path, Job(stages=2, dp=2, microbatches=4, steps=steps, fault=faults))
    before = report_json(tmp_path)
    assert before["verdict"] != "healthy" or before["findings"]

    mark(tmp_path, steps - 3, steps - 1)
    trace = tmp_path / "rank-00001" / profiles.trace_folder_name("launch", steps - 3)
    trace.mkdir()
    (trace / "rank-00001.pt.trace.json").write_text("{}")
    (tmp_path / profiles.REQUEST_NAME).write_text("{}")
    write_run(tmp_path.with_name(tmp_path.name + "-calm"), Job(stages=2, dp=2, microbatches=4, steps=steps))
    after, calm = report_json(tmp_path), report_json(tmp_path.with_name(tmp_path.name + "-calm"))
    assert after["verdict"] == "healthy" and len(after["notes"]) == len(calm["notes"])
    assert [one["cause"] for one in after["findings"]] == [one["cause"] for one in calm["findings"]]
    assert after["samples_per_second"] == pytest.approx(calm["samples_per_second"], rel=0.02)
    watched = Watcher([tmp_path]).refresh()
    assert watched.verdict.state == "healthy" and not watched.diagnosis.faults


@pytest.mark.slow
@pytest.mark.parametrize(("quiet_s", "state"), [(200, "running"), (400, "stalled")])
@pytest.mark.parametrize("holds_lock", [False, True])
def test_a_stall_in_a_profiled_step_is_a_hang_only_after_five_minutes(
    monkeypatch, quiet_s, state, holds_lock
):
    run = HandWrittenRun(monkeypatch)
    for rank in run.ranks:
        run.stall(rank, RECEIVE, quiet_s=quiet_s)
    assert run.health()["state"] == "stalled"
    tracing = {"profiled": True, "profile": {"state": "tracing"}}
    if holds_lock:
        run.beat(1, FORWARD, **tracing)
        run.hold_lock(1, "export_chrome_trace")
    else:
        run.stall(1, quiet_s=quiet_s, **tracing)
    assert run.health()["state"] == state


def test_a_trace_hides_no_death(monkeypatch):
    run = HandWrittenRun(monkeypatch)
    for rank in run.ranks:
        run.stall(rank, RECEIVE, quiet_s=150, profiled=True)
    run.end(2, "exception", 0, error="KeyError")
    assert run.suspects()[0] == [2]


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["it's $my run", "-run"])
def test_a_slow_rank_comes_with_the_command_for_it_and_a_healthy_peer(folder):
    faults = (SlowRank(5, 1.6), SlowRank(4, 1.25))
    write_run(Path(folder), Job(stages=2, dp=4, microbatches=4, steps=16, fault=faults))
    lines = report_text(f"./{folder}").splitlines()
    command = next(shlex.split(line) for line in lines if "mindspeed-perf profile" in line)
    assert command[3:] in (["--ranks", "5,6"], ["--ranks", "5,7"])
    assert Path(command[2]) == Path(folder) and not command[2].startswith("-")
    assert report_json(f"./{folder}")["findings"][0]["advice"].endswith(f"profile RUN --ranks {command[4]}")


def test_a_slow_rank_that_has_recovered_is_not_worth_a_trace(tmp_path):
    write_run(
        tmp_path, Job(stages=2, dp=2, microbatches=4, steps=80, fault=SlowRank(1, 2, when=When(10, 40)))
    )
    text = report_text(tmp_path)
    assert "Slow compute: rank 1" in text and "mindspeed-perf profile" not in text
