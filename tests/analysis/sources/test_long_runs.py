"""Runs that are read through their index, with a budget of lines so small that these count as long."""

import json
import os
import shutil
from pathlib import Path

import pytest

from mindspeed_perf.analysis.sources import run as run_module
from mindspeed_perf.analysis.sources import step_file
from mindspeed_perf.analysis.sources.run import Run
from mindspeed_perf.cli import main
from tests.support.runs import report_json
from tests.support.synthetic.long_runs import write_long_run
from tests.support.synthetic_job import Job, SlowRank, write_run

pytestmark = pytest.mark.slow

JOB = Job(stages=2, dp=2, microbatches=4, steps=12)
STEPS, SAMPLE = 1500, 128


def eventful(rank, line):
    step = line["step"]
    if step in (40, 777):
        line["step_ms"] = 60_000 + step
    if step % 100 == 0:
        line["device_ms"] = {**line["device_ms"], "evaluate": 900}
    if (rank, step) == (1, 901):
        line["memory"] = {**line["memory"], "peak_allocated_bytes": 70 * 2**30}
    if line["tokens"]:
        line["tokens"] += step


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(run_module, "MOST_LINES", 2 * SAMPLE * JOB.world_size)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    write_long_run(folder, JOB, STEPS, eventful, checkpoint_every=500)
    return folder


@pytest.fixture
def run(original):
    return Path(shutil.copytree(original, "run"))


@pytest.fixture
def parsed(monkeypatch):
    texts = []
    for name in ("parse_step", "decode_step"):
        read = getattr(step_file, name)
        monkeypatch.setattr(step_file, name, lambda text, read=read: texts.append(text) or read(text))
    return texts


def index_of(rank):
    return next(Path(f"run/rank-{rank:05d}").glob("*.index"))


def steps_of(rank):
    return next(Path(f"run/rank-{rank:05d}").glob("*.jsonl"))


def unsampled(monkeypatch, *words):
    with monkeypatch.context() as patch:
        patch.setattr(run_module, "MOST_LINES", 10**9)
        return report_json("run", *words)


def assert_same_totals(sampled, exact):
    for key in ("ranks", "steps", "job", "health"):
        assert sampled[key] == exact[key]
    for key in ("samples_per_second", "tokens_per_second"):
        assert sampled[key] == pytest.approx(exact[key], rel=1e-3)
    for key in ("peak_memory_bytes", "peak_reserved_bytes"):
        assert [stage[key] for stage in sampled["stages"]] == [stage[key] for stage in exact["stages"]]
    assert sampled["analysed_steps"]["warm_up_left_out"] == exact["analysed_steps"]["warm_up_left_out"]


@pytest.mark.parametrize(("window", "evaluation_s"), [(":", 13.5), ("300:1100", 8.1)])
def test_totals_cover_every_step_and_outliers_move_no_percentile(run, monkeypatch, window, evaluation_s):
    sampled, exact = report_json(run, "--steps", window), unsampled(monkeypatch, "--steps", window)
    assert_same_totals(sampled, exact)
    assert sampled["stages"][0]["peak_memory_bytes"] == 70 * 2**30
    assert (sampled["job"]["checkpoints"], sampled["job"]["evaluation_s"]) == (2, evaluation_s)
    assert sampled["step_ms"] == pytest.approx(exact["step_ms"], rel=0.01)
    assert sampled["analysed_steps"] == {**exact["analysed_steps"], "count": SAMPLE}
    assert f"{SAMPLE} of {exact['analysed_steps']['count']:,} steps" in sampled["notes"][0]
    assert not any("sample" in note for note in exact["notes"])


def test_a_rare_stall_is_named_and_drawn(run):
    stalls = report_json(run)["notes"][1]
    assert "At least 2 steps" in stalls and "step 777, at 60,777.0 ms: see --steps 767:787" in stalls
    table = Run([run]).overview()
    assert {40, 777} <= set(table.steps[table.coverage.outlier_rows])
    assert main(["report", "run", "--html", "page.html"]) == 0
    assert "60777.0" in Path("page.html").read_text() and "60040.0" in Path("page.html").read_text()


def test_compare_counts_the_stalls_that_its_sample_misses(run, capsys):
    assert main(["compare", str(run), str(run), "--json"]) == 0
    compared = json.loads(capsys.readouterr().out)["samples_per_second"]["a"]
    assert compared == pytest.approx(report_json(run)["samples_per_second"], rel=1e-3)


def test_the_latest_steps_are_replayed():
    write_long_run("run", JOB.but(dp=4, fault=SlowRank(rank=5, factor=1.5)), 600)
    report = report_json("run")
    assert report["replayed_steps"] >= 6 and report["estimates_reliable"]
    assert (report["findings"][0]["cause"], report["findings"][0]["ranks"]) == ("slow_rank", [5])
    assert not any("far longer" in note for note in report["notes"])


def test_a_long_job_that_restarts_on_a_newer_format_is_one_job(monkeypatch):
    write_long_run("run", JOB.but(format=1, state="running"), 700, eventful)
    later = JOB.but(launch="later", first_step=601, start_s=JOB.start_s + 5000, forward_ms=10)
    write_long_run("run", later, 600)
    sampled = report_json("run")
    assert (sampled["steps"], sampled["job"]["launches"], sampled["job"]["redone_steps"]) == (1200, 2, 100)
    assert_same_totals(sampled, unsampled(monkeypatch))


def test_a_narrow_window_gives_the_figures_of_a_full_reading(run, monkeypatch):
    for window in ("1:5", "950:1049", "1495:"):
        assert report_json(run, "--steps", window) == unsampled(monkeypatch, "--steps", window)


def test_opening_and_a_window_parse_few_lines(run, parsed):
    opened = Run([run])
    assert len(opened.steps) == STEPS and len(parsed) == 2 * JOB.world_size
    assert opened.window(700, 709).steps.tolist() == list(range(700, 710))
    assert len(parsed) == 12 * JOB.world_size


def test_trace_reads_only_the_latest_steps(run, parsed, capsys):
    assert main(["trace", "run", "-o", "trace.json"]) == 0
    assert "steps 1498 to 1500" in capsys.readouterr().err and len(parsed) < 30 * JOB.world_size
    assert main(["trace", "run", "-o", "trace.json", "--steps", "2000:"]) == 2
    assert "steps 1 to 1500" in capsys.readouterr().err


def flip_a_byte(content):
    return content[:700] + bytes([content[700] ^ 1]) + content[701:]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda index: index.unlink(),
        lambda index: index.write_bytes(b""),
        lambda index: index.write_bytes(index.read_bytes()[:777]),
        lambda index: index.write_bytes(flip_a_byte(index.read_bytes())),
        lambda index: index.write_bytes(index.read_bytes() * 2),
        lambda index: index.write_bytes(bytes(len(index.read_bytes()))),
        lambda index: shutil.copy(index_of(0), index),
    ],
    ids=["missing", "empty", "torn", "flipped", "doubled", "zeros", "another rank's"],
)
def test_a_bad_index_changes_nothing_and_is_rebuilt(run, spoil):
    expected, index = report_json(run), index_of(2)
    content = index.read_bytes()
    spoil(index)
    assert report_json(run) == expected
    assert index.read_bytes() == content


@pytest.mark.parametrize(
    ("old", "new"), [(b"60777", b"90777"), (b"60777", b"1234567"), (b'"step":600,', b'"step":599,')]
)
def test_an_edited_step_file_outvotes_its_index(run, old, new):
    before = report_json(run), report_json(run, "--steps", "595:605")
    for rank in range(JOB.world_size):
        steps_of(rank).write_bytes(steps_of(rank).read_bytes().replace(old, new))
        if b"step" in old:  # Only reading the line can show this one.
            os.utime(index_of(rank))
    narrow = report_json(run, "--steps", "595:605")
    edited = report_json(run), narrow
    for rank in range(JOB.world_size):
        index_of(rank).unlink()
    assert before != edited == (report_json(run), report_json(run, "--steps", "595:605"))


def test_format_1_in_a_read_only_folder_opens_whole(run, monkeypatch):
    expected = report_json(run)
    for rank in range(JOB.world_size):
        index_of(rank).unlink()

    def refuse(path):
        raise PermissionError(path)  # Permission bits do not stop root.

    monkeypatch.setattr(step_file, "replacing", refuse)
    assert report_json(run) == expected and not list(run.glob("*/*.index"))


def test_a_file_that_grew_from_half_a_line_is_indexed_as_if_whole(run):
    content, index = steps_of(0).read_bytes(), index_of(0).read_bytes()
    steps_of(0).write_bytes(content[: len(content) // 2])
    assert "1 torn or damaged record" in report_json(run)["notes"][0]
    steps_of(0).write_bytes(content)
    Run([run])
    assert index_of(0).read_bytes() == index


def test_steps_that_are_numbered_unevenly_are_found():
    write_run("run", JOB)
    numbers = [0, 10, 20, 30, 31, 32, 100, 5, 5, 200, 400, 401]
    for rank in range(JOB.world_size):
        header, names, *steps = map(json.loads, steps_of(rank).read_text().splitlines())
        for place, (line, number) in enumerate(zip(steps, numbers)):
            line.update(step=number, step_ms=place)
        steps_of(rank).write_text("\n".join(map(json.dumps, [header, names, *steps])))
    table = Run(["run"]).window(5, 200)
    assert table.steps.tolist() == [5, 10, 20, 30, 31, 32, 100, 200]
    assert table.table["step_ms"][:, 0].tolist() == [8, 1, 2, 3, 4, 5, 6, 9]
