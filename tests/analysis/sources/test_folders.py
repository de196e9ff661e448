"""Run directories as people pass them around, and what format 2 adds to them."""

import gzip
import json
import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from mindspeed_perf.analysis.sources import rank_log
from mindspeed_perf.cli import main
from tests.support.run_edits import edit_lines
from tests.support.runs import load_run, report_json
from tests.support.synthetic_job import Job, SlowRank, write_run

JOB = Job(stages=2, dp=4, microbatches=4, steps=12, fault=SlowRank(rank=1, factor=1.5))
RUN, RANK = Path("run"), Path("run/rank-00001")
STEPS, HEARTBEAT = RANK / f"{JOB.launch}.steps.jsonl", RANK / f"{JOB.launch}.heartbeat.json"


@pytest.fixture(autouse=True)
def clean(tmp_path):
    write_run(RUN, JOB)
    report = report_json(RUN)
    assert report["findings"][0]["ranks"] == [1] and report["notes"] == []
    return report


def files():
    return sorted(RUN.glob("*/*"))


def refusal(capsys, *words):
    assert main(["report", *words]) == 2
    return capsys.readouterr().err


def link_folders():
    RUN.rename("elsewhere")
    RUN.mkdir()
    for folder in Path("elsewhere").iterdir():
        (RUN / folder.name).symlink_to(folder.resolve())


def link_files():
    Path("blobs").mkdir()
    for number, path in enumerate(files()):
        path.symlink_to(path.rename(f"blobs/{number}").resolve())


def link_in_loops():
    write_run("neighbour", JOB.but(launch="other"))
    for name, target in {"self": ".", "up": "..", "out": "../..", "peer": "../rank-00000"}.items():
        (RANK / name).symlink_to(target)


def pass_through_a_mac():
    for path in files():
        for copy in (path.with_name("._" + path.name), RUN / "__MACOSX" / path):
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(b"\0\5\26\7Mac OS X")
    (RUN / ".DS_Store").touch()


def copy_with_marks():
    for path in sorted(RANK.iterdir()):
        shutil.copy(path, path.with_name(path.name.replace(JOB.launch, JOB.launch + " (1)")))
        for mark in (" (2)", " copy", " copy 2", " - Copy", " 2"):
            shutil.copy(path, path.with_name(path.stem + mark + path.suffix))


def keep_only_copies():
    for path in files():
        path.rename(path.with_name(f"{path.stem} (1){path.suffix}"))


def copy_under_any_name():
    shutil.copy(STEPS, RANK / "0-backup.steps.jsonl")


def copy_a_step_file_apart():
    (RUN / "a backup").mkdir()
    shutil.copy(STEPS, RUN / "a backup")


def change_letter_case():
    for path in [*files(), *RUN.iterdir()]:
        path.rename(path.with_name(path.name.upper()))


def save_on_windows():
    STEPS.write_bytes(b"\xef\xbb\xbf" + STEPS.read_bytes().replace(b"\n", b"\r\n\r\n"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "handle",
    [
        *(link_folders, link_files, link_in_loops, pass_through_a_mac, copy_with_marks, keep_only_copies),
        *(copy_under_any_name, copy_a_step_file_apart, change_letter_case, save_on_windows),
    ],
)
def test_the_report_is_that_of_the_clean_folder(clean, handle):
    handle()
    assert report_json(RUN) == clean


def test_ranks_downloaded_into_one_folder_do_not_get_each_others_spans(clean):
    Path("downloads").mkdir()
    for rank, folder in enumerate(sorted(RUN.iterdir())):
        for path in folder.iterdir():
            shutil.copy(path, f"downloads/{path.stem}{f' ({rank})' if rank else ''}{path.suffix}")
    report = report_json("downloads")
    assert report["steps"] == clean["steps"] and report["findings"][0]["ranks"] == [1]
    assert "downloads holds the files of several ranks" in report["notes"][0]
    assert any("no span detail" in note for note in report["notes"])


def test_a_folder_without_step_files_says_what_it_holds(capsys):
    assert main(["export", "run", "-o", "tables"]) == 0
    for path in ("tables", "tables/steps"):
        assert "it is a Parquet data set" in refusal(capsys, path)
    assert main(["trace", "run", "-o", "tables/steps/run.parquet"]) == 0
    shutil.rmtree(f"tables/steps/launch={JOB.launch}")
    assert "name the file itself" in refusal(capsys, "tables")
    for path in RUN.glob("*/*.jsonl"):
        path.rename(f"{path}.txt")
    assert "no file's name ends in .steps.jsonl" in refusal(capsys, "run")


def test_broken_links_are_named(capsys):
    link_folders()
    shutil.rmtree("elsewhere/rank-00003")
    (RUN / "z").symlink_to("z")
    assert "2 paths, such as run/rank-00003: it is a broken link" in report_json(RUN)["notes"][0]
    shutil.rmtree("elsewhere")
    assert "it is a broken link to" in refusal(capsys, "run")
    assert "it is a broken link to" in refusal(capsys, "run/rank-00003")


@pytest.mark.parametrize("kind", ["gztar", "zip", "tar", "xztar"])
def test_an_archive_is_to_be_unpacked(capsys, kind):
    archive = shutil.make_archive("inbox/Run (1)", kind, RUN)
    for path in (archive, "inbox"):
        message = refusal(capsys, path)
        assert "is an archive" in message and "unpack it" in message


def test_gzipped_files_are_to_be_unpacked(capsys):
    def pack(paths):
        for path in paths:
            Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes()))
            path.unlink()

    pack(RANK.glob("*.spans"))
    assert "1 compressed file, such as rank-00001/" in report_json(RUN)["notes"][0]
    pack(RUN.glob("*/*.jsonl"))
    assert "its files are compressed" in refusal(capsys, "run")


def test_a_pipe_under_one_of_our_names_is_not_opened():
    HEARTBEAT.unlink()
    os.mkfifo(HEARTBEAT)
    os.mkfifo(RANK / "other.steps.jsonl")
    assert "2 stray files" in report_json(RUN)["notes"][0]


def test_oversized_input_is_refused_in_little_memory(clean):
    for path in (STEPS, HEARTBEAT):
        os.truncate(path, 2**30)  # Sparse, so it takes no disk.
    tracemalloc.start()
    report = report_json(RUN)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 32 * 2**20 and report["stages"] == clean["stages"]
    assert "longer than 4 MiB" in report["notes"][0] and "larger than 1 MiB" in report["notes"][1]


def test_endless_junk_is_not_read_to_its_end():
    size = STEPS.stat().st_size
    STEPS.write_bytes(STEPS.read_bytes() + b"x\n" * 1_000_000)
    assert f"only up to byte {size + 20_000:,}" in report_json(RUN)["notes"][0]


@pytest.mark.parametrize("torn", [b"", b'{"state": "runn', b'{"beat": 2, "state": "failed", "beat_end": 1}'])
def test_a_torn_heartbeat_is_read_again(monkeypatch, torn):
    whole = HEARTBEAT.read_bytes()
    HEARTBEAT.write_bytes(torn)
    assert load_run([RUN]).launches[0].logs[1].heartbeat is None
    monkeypatch.setattr(rank_log.time, "sleep", lambda seconds: HEARTBEAT.write_bytes(whole))
    assert load_run([RUN]).launches[0].logs[1].heartbeat.state == "finished"


def test_two_models_in_one_folder_are_two_jobs(clean, capsys):
    other = JOB.but(
        launch="other", steps=5, start_s=JOB.start_s + 100, arguments={"hidden_size": 512}, format=1
    )
    write_run(RUN, other)
    latest = report_json(RUN)
    assert (latest["steps"], latest["job"]["launches"], latest["job"]["redone_steps"]) == (5, 1, 0)
    assert "launch other (hidden_size 512, not 4096)" in latest["notes"][0]
    assert f"--launch {JOB.launch}" in latest["notes"][0]
    earlier = report_json(RUN, "--launch", JOB.launch)
    assert "--launch other" in earlier["notes"][0] and {**earlier, "notes": []} == clean
    assert "no launch is named nope" in refusal(capsys, "run", "--launch", "nope")


def test_deleted_records_are_reported():
    with STEPS.open("a") as file:
        print(json.dumps({"type": "lost", "time_s": JOB.start_s, "steps": 40}), file=file)
    assert (
        "rank 1 were deleted while the job ran: the records of up to 40 steps" in report_json(RUN)["notes"][0]
    )


def test_the_keys_of_format_2_are_read():
    def add(line):
        line["host_rss_bytes"], line["memory"]["step_peak_allocated_bytes"] = 7, 9
        if line["step"] == 5:
            line["timers"] = {"upload": {"count": 2, "host_ms": 250, "device_ms": None}}

    edit_lines(RUN, "step", add, rank=1)
    new = {"process_start_s": 3, "commits": {"megatron": "abc"}, "device": {"uuid": "GPU-1"}}
    edit_lines(RUN, "run", lambda line: line.update(new))
    run = load_run([RUN])
    assert (run.table["host_rss_bytes"][0, 1], run.table["step_peak_allocated_bytes"][0, 1]) == (7, 9)
    assert np.isnan(run.table["host_rss_bytes"][:, 0]).all()
    upload = run.timers["upload"]
    assert (upload["count"][4, 1], upload["host_ms"][4, 1], np.isfinite(upload["host_ms"]).sum()) == (
        2,
        250,
        1,
    )
    header = run.header
    assert (header.process_start_s, header.commits, header.device_uuid) == (3, {"megatron": "abc"}, "GPU-1")
    assert header.model.hidden_size == 4096
