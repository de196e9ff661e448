"""`plan` as its users call it. The planner's figures are tested in tests/analysis/planning."""

import contextlib
import io
import json
import re
import shlex
from pathlib import Path

import pytest
from rich.console import Console

from mindspeed_perf.analysis import predicted_gains
from mindspeed_perf.analysis.live.watcher import Watcher
from mindspeed_perf.cli import main
from mindspeed_perf.report.plan import terminal
from tests.support.launch import ROOT
from tests.support.run_edits import edit_lines
from tests.support.runs import report_json, report_text
from tests.support.synthetic_job import Job, SlowRank, StageImbalance, restarted, write_run

JOB = Job(stages=2, dp=2, layers=8, microbatches=4, steps=14, fault=StageImbalance(1, 1.5), state="running")
SPLIT = ("--decoder-last-pipeline-num-layers", "3")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planned")
    write_run(folder, JOB)
    return folder


def plan_text(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["plan", *map(str, arguments)]) == 0
    return printed.getvalue()


def plan_json(folder, *arguments):
    return json.loads(plan_text(folder, "--json", *arguments))


def on_a_terminal(monkeypatch):
    screen = Console(force_terminal=True, color_system=None, width=80, height=50, markup=False)
    monkeypatch.setattr(terminal, "console", lambda: screen)


@pytest.mark.slow
def test_a_search_lists_what_is_faster_and_fits_best_first(run):
    plan = plan_json(run)
    current, candidates = plan["current"], plan["candidates"]
    assert (current["flags"], current["gain_fraction"], current["layout"]["layers"]) == ([], 0, [4, 4])
    times = [each["step_ms"] for each in candidates]
    assert times and times == sorted(times)
    for each in candidates:
        layout, (low, high) = each["layout"], each["step_ms_range"]
        assert each["fits"] is True and low <= each["step_ms"] <= high < current["step_ms"]
        assert each["gain_fraction"] == pytest.approx(1 - each["step_ms"] / current["step_ms"], abs=1e-3)
        assert (layout["devices"], layout["global_batch_size"], sum(layout["layers"])) == (4, 16, 8)
        assert len(each["peak_memory_bytes"]) == len(each["peak_memory_bytes_range"]) == layout["pp"]

    best = candidates[0]
    without = [word for flag in best["remove_flags"] for word in ("--without", flag)]
    (asked,) = plan_json(run, *without, "--", *best["flags"])["candidates"]
    assert (asked["layout"], asked["step_ms"]) == (best["layout"], pytest.approx(best["step_ms"], rel=0.01))


def test_every_key_is_explained(run):
    plan, text = plan_json(run, "--", *SPLIT), (ROOT / "docs/plan.md").read_text()
    keys = [*plan, *plan["current"], *plan["current"]["layout"]]
    assert [key for key in keys if f"`{key}`" not in text] == []


@pytest.mark.slow
def test_a_what_if_is_answered_even_if_it_does_not_fit(run):
    words = ("--micro-batch-size", "32", "--global-batch-size", "256")
    (candidate,) = plan_json(run, "--", *words)["candidates"]
    assert candidate["fits"] is False and candidate["numbers_change"] == "training"
    assert plan_text(run, "--", *words).startswith("It does not fit: stage 0 needs about")


def test_a_gain_is_per_sample(run):
    plan = plan_json(run, "--devices", 8, "--", "--global-batch-size", 32)
    (candidate,) = plan["candidates"]
    assert (candidate["layout"]["devices"], candidate["layout"]["dp"]) == (8, 4)
    assert candidate["step_ms"] > 0.95 * plan["current"]["step_ms"] and candidate["gain_fraction"] > 0.45


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--overlap-grad-reduce", "overlap-grad-reduce"])
def test_a_flag_can_be_taken_away(flag):
    write_run("run", JOB.but(steps=5, arguments={"overlap_grad_reduce": True}))
    (candidate,) = plan_json("run", "--without", flag)["candidates"]
    assert (candidate["flags"], candidate["remove_flags"]) == ([], ["--overlap-grad-reduce"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--micro-batch-size 4", "plan RUN -- --micro-batch-size 4"),
        ("-- --micro-batch-size 4 --json", "--json is an option of plan"),
        ("-- --tensor-model-parallel-size 2", "--tensor-model-parallel-size"),
        ("-- --micro-batch-size 3", "--micro-batch-size 3"),
        ("-- '--a\x1b[2J\nb'", r"--a\x1b[2J\nb"),
    ],
)
def test_a_refusal_is_one_line_that_names_the_flag(run, capsys, words, named):
    assert main(["plan", str(run), *shlex.split(words)]) == 2
    printed = capsys.readouterr()
    assert not printed.out and named in printed.err and printed.err.count("\n") == 1


def test_an_unknown_schedule_is_named(capsys):
    write_run("run", JOB.but(steps=5))
    edit_lines(Path("run"), "run", lambda header: header.update(schedule="dualpipev"))
    assert main(["plan", "run"]) == 2 and "dualpipev" in capsys.readouterr().err


def test_a_search_for_more_devices_says_that_no_link_was_timed(capsys):
    write_run("run", Job(stages=1, dp=1, steps=8))
    assert main(["plan", "run", "--devices", "2"]) == 2
    assert "timed no transfer" in capsys.readouterr().err


def test_a_run_without_memory_figures_is_not_said_to_fit():
    words = (ROOT / "tests/samples/format-1", "--", "--micro-batch-size", "1")
    plan = plan_json(*words)
    assert [plan["candidates"][0][key] for key in ("fits", "peak_memory_bytes")] == [None, None]
    assert "no memory figures" in plan["notes"][0] and "Memory was not checked." in plan_text(*words)


def test_a_slow_rank_comes_first(run):
    write_run("run", JOB.but(fault=SlowRank(3, 1.5)))
    assert plan_text("run", "--", *SPLIT).splitlines()[1].startswith("Fix this first: Slow compute: rank 3")
    assert "Fix this first" not in plan_text(run, "--", *SPLIT)


@pytest.mark.slow
def test_no_layer_moves_off_a_stage_whose_only_device_is_slow():
    write_run("run", Job(stages=4, layers=32, steps=12, fault=SlowRank(1, 1.6)))
    plan = plan_json("run")
    assert plan["candidates"] and all(len(set(each["layout"]["layers"])) == 1 for each in plan["candidates"])
    assert any("a stage has slow devices" in note for note in plan["notes"])


@pytest.mark.slow
def test_a_first_step_alone_recommends_nothing():
    write_run("run", JOB.but(steps=1, warm_up_ms=9000))
    assert plan_text("run").startswith("This run is too short to tell")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "hint"),
    [(["torchrun", "--nnodes", "2"], "without the launcher"), (["--micro-batch-size 1"], "without quotes")],
)
def test_a_pasted_command_gets_a_hint(run, capsys, words, hint):
    assert main(["plan", str(run), "--", *words]) == 2 and hint in capsys.readouterr().err


def test_the_screen_has_80_columns_and_flags_that_a_shell_reads_back(monkeypatch):
    on_a_terminal(monkeypatch)
    write_run("[red]\x1b[2J", Job(stages=12, layers=24, microbatches=12, steps=3))
    words = ["--pipeline-model-parallel-layout", "Ett|(tt|)*10ttL", "--recompute-granularity", "selective"]
    words += ["--micro-batch-size", "8", "--global-batch-size", "96"]
    text = plan_text("[red]\x1b[2J", "--", *words)
    assert r"[red]\x1b[2J" in text and max(len(line.rstrip()) for line in text.splitlines()) <= 80
    flags = re.search(r"Add: +((?:.*\\\n)+.*)", text)[1]
    assert shlex.split(flags.replace("\\\n", "")) == words
    stages = [line.split()[1:] for line in text.splitlines() if line.startswith("Stage")]
    assert [int(stage) for row in stages for stage in row] == list(range(12))


@pytest.mark.slow
@pytest.mark.parametrize("resume_after", [None, 0], ids=["resumed", "tried-again"])
def test_a_restart_shows_the_gain_that_was_predicted(run, resume_after):
    before_ms = write_run("run", JOB)[3:].mean()
    after_ms = write_run("run", restarted(JOB, resume_after, layer_split=(5, 3)))[3:].mean()
    (change,) = report_json("run")["configuration_changes"]
    (planned,) = plan_json(run, "--", *SPLIT)["candidates"]
    assert change["gain_fraction"] == pytest.approx(1 - after_ms / before_ms, abs=0.005)
    assert change["predicted_gain_fraction"] == pytest.approx(planned["gain_fraction"], abs=0.005)
    assert planned["gain_fraction"] > 0.03


@pytest.mark.slow
def test_the_prediction_ignores_the_later_steps_and_names_what_it_leaves_out(run):
    write_run("run", JOB)
    write_run("run", restarted(JOB, stages=1, dp=4, microbatches=2, fault=None, arguments={"num_workers": 8}))
    (planned,) = plan_json(run, "--", "--pipeline-model-parallel-size", 1)["candidates"]
    (change,) = report_json("run")["configuration_changes"]
    assert change["predicted_gain_fraction"] == pytest.approx(planned["gain_fraction"], abs=0.005)
    assert change["gain_fraction"] > change["predicted_gain_fraction"] + 0.1
    text = " ".join(report_text("run", "--html", "page.html").split())
    for shown in (text, Path("page.html").read_text()):
        assert f"Gain per sample: {change['predicted_gain_fraction']:.1%} predicted" in shown
        assert "The prediction leaves out the change of --num-workers." in shown


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"arguments": {"num_workers": 8}}, {"tp": 2, "dp": 1}], ids=str)
def test_what_the_planner_cannot_model_has_no_prediction(changes):
    write_run("run", JOB.but(steps=5))
    write_run("run", restarted(JOB.but(steps=5), **changes))
    assert report_json("run")["configuration_changes"][0]["predicted_gain_fraction"] is None


@pytest.mark.slow
def test_watch_predicts_a_restart_once(monkeypatch):
    calls, recorded_job = [], predicted_gains.recorded_job
    monkeypatch.setattr(predicted_gains, "recorded_job", lambda *run: calls.append(1) or recorded_job(*run))
    first = JOB.but(steps=5)
    second = restarted(first, layer_split=(5, 3))
    write_run("run", first)
    write_run("run", second)
    watcher = Watcher(["run"])
    (before,) = watcher.refresh().summary.configuration_changes
    write_run("run", restarted(second))
    summary = watcher.refresh().summary
    assert summary.steps == 15 and len(calls) == 1
    assert summary.configuration_changes[0].predicted_gain_fraction == before.predicted_gain_fraction > 0
