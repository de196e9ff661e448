"""Reading run directories, whole and damaged, through the command line."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mindspeed_perf.analysis.timeline import load_timeline, rows_with_spans
from mindspeed_perf.cli import main
from mindspeed_perf.schema.files import SPANS_SUFFIX, STEPS_SUFFIX
from mindspeed_perf.schema.spans import SPAN, SpanKind
from tests.support.runs import load_run
from tests.support.synthetic.damage import damage, edit_lines
from tests.support.synthetic_job import Job, SlowRank, write_run

SAMPLE = Path(__file__).parents[2] / "samples" / "format-1"
JOB = Job(stages=2, dp=2, microbatches=4, steps=12, ranks_per_host=2)


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.fixture
def report(capsys):
    def run(*words):
        assert main(["report", *map(str, words)]) == 0
        printed = capsys.readouterr().out
        return strict_json(printed) if "--json" in words else printed

    return run


@pytest.fixture
def refusal(capsys):
    def run(*words):
        assert main(["report", *words]) == 2
        printed = capsys.readouterr()
        assert not printed.out and printed.err.count("\n") == 1
        return printed.err

    return run


def file_of(rank, suffix=STEPS_SUFFIX):
    return min(Path(f"run/rank-{rank:05d}").glob(f"*{suffix}"))


def has_note(summary, words):
    return any(words in note for note in summary["notes"])


@pytest.mark.slow
@pytest.mark.parametrize(("chunks", "overlap"), [(1, False), (2, False), (2, True)])
def test_the_figures_of_a_known_job(report, chunks, overlap):
    free = {"noise": 0, "transfer_ms": 0, "gap_ms": 0, "data_ms": 0.01, "loss_ms": 0}
    job = JOB.but(stages=4, microbatches=8, chunks=chunks, overlap_p2p=overlap, **free)
    step_ms = write_run("run", job)[-1]
    summary = report("run", "--json")
    assert (summary["ranks"], summary["steps"], summary["missing_ranks"]) == (8, 12, [])
    assert summary["step_ms"] == pytest.approx({"median": step_ms, "p95": step_ms}, abs=1e-3)
    assert summary["samples_per_second"] == pytest.approx(32e3 / step_ms, rel=1e-4)
    assert summary["tokens_per_second"] == pytest.approx(32e3 * 4096 / step_ms, rel=1e-4)
    bubble = 3 / (8 * chunks + 3)
    assert summary["theoretical_bubble_fraction"] == pytest.approx(bubble, abs=1e-6)
    assert summary["measured_bubble_fraction"] == pytest.approx(bubble, abs=1e-3)
    assert 0 < summary["overhead_fraction"] < 0.005
    stages = {key: [stage[key] for stage in summary["stages"]] for key in summary["stages"][0]}
    assert stages["stage"] == [0, 1, 2, 3]
    assert stages["compute_ms"] == pytest.approx([480] * 4, abs=0.01)
    assert stages["data_ms"] == pytest.approx([0.08, 0, 0, 0.08], abs=1e-3)
    assert stages["idle_fraction"] == pytest.approx([1 - 486 / step_ms] * 4, abs=1e-3)
    assert stages["peak_memory_bytes"] == [gib * 2**30 for gib in (44, 38, 32, 26)]
    text = report("run")
    assert f"{step_ms:.1f} ms median" in text and f"{bubble:.1%} in theory" in text


def test_warm_up_is_left_out_and_the_report_says_so(report):
    step_ms = write_run("run", JOB.but(warm_up_ms=5000))
    summary = report("run", "--json")
    assert summary["analysed_steps"] == {"count": 9, "first": 4, "last": 12, "warm_up_left_out": 3}
    assert summary["step_ms"]["p95"] == pytest.approx(np.percentile(step_ms[3:], 95), abs=0.01)
    assert "3 warm-up steps left out" in report("run")
    assert report("run", "--steps", "1", "--json")["step_ms"]["median"] > 5000


def test_a_window_picks_steps(report, refusal):
    step_ms = write_run("run", JOB.but(fault=SlowRank(factor=2, from_step=9)))
    for window, picked in (("5:8", step_ms[4:8]), ("9:", step_ms[8:]), (":6", step_ms[3:6])):
        summary = report("run", "--steps", window, "--json")
        assert summary["analysed_steps"]["count"] == len(picked)
        assert summary["step_ms"]["median"] == pytest.approx(np.median(picked), abs=0.01)
    assert "steps 1 to 12" in refusal("run", "--steps", "50:60")


@pytest.mark.parametrize("window", ["9:3", "x", "", "1:2:3", "1.5"])
def test_a_malformed_window_is_refused(capsys, window):
    with pytest.raises(SystemExit):
        main(["report", "run", "--steps", window])
    assert repr(window) in capsys.readouterr().err


def test_a_restart_is_one_job_with_downtime_and_redone_steps(report):
    killed_s = JOB.start_s + write_run("run", JOB.but(state="running")).sum() / 1e3
    again = JOB.but(launch="later", first_step=9, start_s=killed_s + 90, forward_ms=10, warm_up_ms=5000)
    step_ms = write_run("run", again)
    summary = report("run", "--json")
    assert (summary["steps"], summary["job"]["launches"], summary["job"]["redone_steps"]) == (20, 2, 4)
    assert summary["job"]["downtime_s"] == pytest.approx(90, abs=0.01)
    assert summary["analysed_steps"]["warm_up_left_out"] == 6
    assert summary["health"]["state"] == "finished"
    redone = report("run", "--steps", "12", "--json")
    assert redone["step_ms"]["median"] == pytest.approx(step_ms[3], abs=0.01)
    assert "90.0 s down, 4 steps redone" in report("run")


def test_a_restart_with_another_layout_reports_the_later_one(report):
    write_run("run", JOB)
    write_run(
        "run", JOB.but(stages=4, dp=1, layers=8, launch="later", first_step=13, start_s=JOB.start_s + 100)
    )
    summary = report("run", "--json")
    assert (len(summary["stages"]), summary["job"]["launches"]) == (4, 2)
    assert has_note(summary, "another parallel layout")


def test_folders_from_several_nodes_read_as_one_run(report):
    write_run("run", JOB)
    whole = report("run", "--json")
    for rank in range(4):
        shutil.copytree(f"run/rank-{rank:05d}", f"nodes/{rank // 2}/rank-{rank:05d}")
    assert report("nodes/1", "nodes/0", "--json") == whole
    assert report("nodes", "--json") == whole
    # A copy taken while the job ran gives way to the full file.
    early = next(Path("nodes/1/rank-00002").glob("*.jsonl"))
    edit_lines(early, lambda line: None if line.get("step", 0) > 5 else line)
    assert report("nodes", "run", "run", "--json") == whole


@pytest.mark.slow
@pytest.mark.parametrize("alone", [(2, 3), (0, 1, 2, 3)])
def test_ranks_that_did_not_agree_on_a_name_join_the_nearest_launch(report, alone):
    write_run("run", JOB)
    write_run("run", JOB.but(launch="later", first_step=13, start_s=JOB.start_s + 200))
    agreed = report("run", "--json")
    for rank in alone:
        for path in list(file_of(rank).parent.iterdir()):
            if path.name.endswith(STEPS_SUFFIX):
                renamed = {"agreed": False, "launch": f"{rank}-{path.name}"}
                edit_lines(path, lambda line, new=renamed: {**line, **new} if line["type"] == "run" else line)
            path.rename(path.with_name(f"{rank}-{path.name}"))
    assert report("run", "--json") == agreed


def test_a_folder_of_different_runs_asks_for_one(refusal):
    write_run("runs/old", JOB)
    write_run("runs/new", JOB.but(launch="20260101-000000.000-0000"))
    assert "holds 2 runs; name one, such as the newest: runs/new" in refusal("runs")


def test_rotated_segments_cost_only_the_detail(report):
    write_run("whole", JOB)
    write_run("run", JOB.but(segment_steps=2, steps_with_spans=4))
    assert report("run", "--json")["stages"] == report("whole", "--json")["stages"]
    run = load_run(["run"])
    assert run.steps[rows_with_spans(run, run.rows())].tolist() == [9, 10, 11, 12]
    assert load_timeline(run, 7) is None
    assert (load_timeline(run, 10).spans["step"] == 11).all()


def test_a_torn_last_record_is_skipped_with_a_note(report):
    write_run("run", JOB)
    for rank in range(4):
        file_of(rank).write_bytes(file_of(rank).read_bytes()[:-40])
    summary = report("run", "--json")
    assert summary["steps"] == 11 and has_note(summary, "1 torn or damaged record skipped")


def test_a_torn_segment_loses_that_ranks_last_spans(report):
    write_run("run", JOB)
    whole = report("run", "--json")
    segment = file_of(1, SPANS_SUFFIX)
    segment.write_bytes(segment.read_bytes()[:-45])
    assert report("run", "--json")["stages"] == whole["stages"]
    run = load_run(["run"])
    assert [set(load_timeline(run, row).column) for row in (10, 11)] == [{0, 1, 2, 3}, {0, 2, 3}]


@pytest.mark.slow
@pytest.mark.parametrize("missing", [[0], [3], [2, 3]])
def test_missing_ranks_are_named(report, missing):
    step_ms = write_run("run", JOB)
    for rank in missing:
        shutil.rmtree(file_of(rank).parent)
    summary = report("run", "--json")
    assert (summary["ranks"], summary["missing_ranks"]) == (4 - len(missing), missing)
    assert summary["step_ms"]["median"] == pytest.approx(np.median(step_ms[3:]), rel=0.01)
    assert "No records from rank" in report("run")


def test_stray_files_are_ignored_with_a_note(report):
    write_run("run", JOB)
    Path("run/notes.txt").write_text("hello")
    Path("run/rank-00000/junk.steps.jsonl").write_bytes(b"\xff\x00junk")
    summary = report("run", "--json")
    assert (summary["ranks"], summary["steps"]) == (4, 12)
    assert has_note(summary, "notes.txt") and has_note(summary, "junk.steps.jsonl is left out")


def test_what_is_not_a_run_costs_one_line(report, refusal):
    Path("empty").mkdir()
    Path("file").write_text("hello")
    assert "no run is recorded in empty" in refusal("empty")
    assert "file is not a run directory" in refusal("file")
    assert "does not exist" in refusal("nowhere")
    assert "not a run directory" in refusal("x" * 5000)
    write_run("run", JOB)
    assert has_note(report("run", "empty", "--json"), "empty holds no records")


def test_a_newer_format_is_left_out_and_asks_for_an_upgrade(report, refusal):
    def make_newer(rank):
        edit_lines(file_of(rank), lambda line: {**line, "format": 99} if line["type"] == "run" else line)

    write_run("run", JOB)
    make_newer(3)
    summary = report("run", "--json")
    assert summary["missing_ranks"] == [3] and has_note(summary, "format 99")
    for rank in range(3):
        make_newer(rank)
    assert "upgrade mindspeed-perf" in refusal("run")


def test_unknown_keys_and_lines_are_ignored(report):
    write_run("run", JOB)
    before = report("run", "--json")
    edit_lines(file_of(0), lambda line: {**line, "novel": [1]})
    with file_of(0).open("a") as file:
        file.write('{"type": "novel"}\n')
    assert report("run", "--json") == before


def test_a_real_run_in_format_1_opens_whole(report):
    summary = report(SAMPLE, "--json")
    assert (summary["ranks"], summary["steps"], summary["schedule"]) == (2, 7, "interleaved")
    assert summary["notes"] == []
    assert summary["theoretical_bubble_fraction"] == pytest.approx(1 / 9, abs=1e-6)
    run = load_run([SAMPLE])
    timelines = [load_timeline(run, row) for row in range(7)]
    stored = sum(path.stat().st_size for path in SAMPLE.glob("*/*.spans")) // SPAN.size
    assert sum(len(timeline.spans) for timeline in timelines) == stored
    assert {len(timeline.messages.forward) for timeline in timelines} == {24}


def test_the_generator_orders_its_work_as_the_real_run_did():
    def order(folder):
        timeline = load_timeline(load_run([folder]), 4)
        spans = timeline.spans[
            np.isin(
                timeline.spans["kind"], (SpanKind.FORWARD, SpanKind.BACKWARD, SpanKind.P2P, SpanKind.P2P_WAIT)
            )
        ]
        spans["detail"][spans["kind"] != SpanKind.P2P_WAIT] = -1
        return spans[["kind", "chunk", "microbatch", "flags", "detail"]].tolist()

    write_run("run", Job(stages=2, chunks=2, microbatches=4, overlap_p2p=True, steps=5))
    assert order("run") == order(SAMPLE)


@pytest.mark.slow
def test_reading_imports_no_torch():
    script = f"""
import sys
from mindspeed_perf.cli import main
sample = {str(SAMPLE)!r}
assert main(["report", sample]) == main(["compare", sample, sample]) == 0
assert not {{"torch", "megatron"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120, cwd=SAMPLE.parents[2])


@pytest.mark.parametrize(
    "layout",
    [{"stages": 4}, {"stages": 4, "chunks": 2, "overlap_p2p": True}, {"stages": 1, "dp": 8}, {"tp": 2}],
    ids=str,
)
def test_skewed_and_drifting_clocks_are_put_back_on_one(layout):
    job = JOB.but(microbatches=8, **layout)
    write_run("one", job.but(ranks_per_host=job.world_size))
    write_run("skewed", job.but(clock_skew_s=5, drift_ppm=2000))
    true, skewed = load_run(["one"]), load_run(["skewed"])
    assert np.ptp(skewed.table["start_s"][0]) > 5
    for row in (1, 11):
        errors_ms = load_timeline(skewed, row).start_ms - load_timeline(true, row).start_ms
        assert np.abs(errors_ms).max() < job.transfer_ms


def read_damaged(seed, capsys):
    chance = random.Random(seed)
    folder = Path(f"run-{seed}")
    job = JOB.but(steps=4, dp=chance.choice((1, 2)), microbatches=2, ranks_per_host=1, state="running")
    job = job.but(chunks=2, overlap_p2p=True) if chance.random() < 0.5 else job
    write_run(folder, job)
    if chance.random() < 0.3:
        write_run(folder, job.but(launch="later", first_step=3, start_s=job.start_s + 60))
    damage(folder, chance)
    status = main(["report", str(folder)])
    printed = capsys.readouterr()
    assert printed.out if status == 0 else printed.err.count("\n") == 1
    if status == 0:
        for words in (["report", str(folder)], ["compare", str(SAMPLE), str(folder)]):
            assert main([*words, "--json"]) == 0
            strict_json(capsys.readouterr().out)
        assert main(["compare", str(folder), str(SAMPLE)]) == 0
        capsys.readouterr()
        run = load_run([folder])
        for row in range(len(run.steps)):
            timeline = load_timeline(run, row)
            assert timeline is None or np.isfinite(timeline.end_ms).all()
    shutil.rmtree(folder)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "seeds", [range(6), pytest.param(range(6, 46), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_no_damage_ends_in_a_traceback(capsys, monkeypatch, seeds):
    monkeypatch.setattr("mindspeed_perf.analysis.health.liveness._LONGEST_WAIT_S", 0)
    for seed in seeds:
        read_damaged(seed, capsys)
