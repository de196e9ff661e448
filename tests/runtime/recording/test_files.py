"""How the files are written: the index, the heartbeat, and a folder that is deleted."""

import builtins
import json
import os
import shutil
import time

import pytest

import mindspeed_perf as perf
from mindspeed_perf.runtime import session
from mindspeed_perf.runtime.recording import writer
from mindspeed_perf.runtime.recording.files import HeartbeatFile
from mindspeed_perf.schema.files import HEARTBEAT_SUFFIX, STEPS_SUFFIX
from mindspeed_perf.schema.index import BLOCK_STEPS, INDEX_SUFFIX, IndexBuilder
from tests.support import internals
from tests.support.runs import lines, report_json, timeline


@pytest.fixture(autouse=True)
def quick_writer(folder, monkeypatch):
    monkeypatch.setenv("MINDSPEED_PERF_DIR", str(folder))
    monkeypatch.setattr(writer, "_BATCH_S", 0.01)
    monkeypatch.setattr("mindspeed_perf.runtime.recording.heartbeat._LONGEST_INTERVAL_S", 0.01)


def train(steps):
    session.apply()
    for _ in range(steps):
        with perf.record_step(), perf.get_timers().work:
            pass
    internals.recorder().writer.flush(60)


def only(folder, suffix):
    (path,) = folder.rglob("*" + suffix)
    return path


def wait_for_beats(folder, count):
    seen, deadline_s = set(), time.monotonic() + 60
    while len(seen) <= count:
        assert time.monotonic() < deadline_s
        seen.update(path.read_bytes() for path in folder.rglob("*" + HEARTBEAT_SUFFIX))
        time.sleep(0.005)


def remove(folder):
    """In one go, so that the writer cannot add a file halfway."""
    shutil.rmtree(folder.rename(folder.with_name("removed")))


def rebuilt_index(folder):
    builder, texts = IndexBuilder(), only(folder, STEPS_SUFFIX).read_bytes().splitlines(keepends=True)
    return b"".join(builder.add(text, json.loads(text)) for text in texts) + builder.finish()


def test_the_index_grows_with_the_job_and_equals_a_rebuilt_one(folder):
    train(2)
    early_bytes = only(folder, INDEX_SUFFIX).stat().st_size
    train(2 * BLOCK_STEPS)
    running = only(folder, INDEX_SUFFIX).read_bytes()
    assert len(running) > early_bytes and rebuilt_index(folder).startswith(running)
    perf.undo()
    assert only(folder, INDEX_SUFFIX).read_bytes() == rebuilt_index(folder)


def test_a_steady_job_creates_and_renames_nothing_and_closes_what_it_wrote(folder, monkeypatch):
    train(3)
    wait_for_beats(folder, 1)
    calls, open_now, real_open, real_close = [], set(), os.open, os.close

    def spied_open(path, flags, *args):
        descriptor = real_open(path, flags, *args)
        calls.append("create" if flags & os.O_CREAT else os.path.splitext(path)[1])
        open_now.add(descriptor)
        return descriptor

    def spied_builtin_open(path, mode="r", *args, real=builtins.open, **kwargs):
        calls.extend(["create"] * ("r" not in mode))
        return real(path, mode, *args, **kwargs)

    monkeypatch.setattr(os, "open", spied_open)
    monkeypatch.setattr(builtins, "open", spied_builtin_open)
    monkeypatch.setattr(os, "close", lambda number: (open_now.discard(number), real_close(number)))
    for name in ("rename", "replace", "mkdir", "unlink"):
        monkeypatch.setattr(os, name, lambda *args, name=name: calls.append(name))
    train(2 * BLOCK_STEPS)
    wait_for_beats(folder, 3)
    perf.undo()
    assert set(calls) == {".jsonl", ".spans", ".index", ".csv", ".json"} and not open_now


def test_the_heartbeat_stays_valid_json_when_it_shrinks_and_a_torn_one_shows(tmp_path):
    path = tmp_path / "beat.json"
    heartbeat = HeartbeatFile(str(path))
    heartbeat.write({"step": 1, "stack": ["a frame"] * 100})
    inode = path.stat().st_ino
    heartbeat.write({"step": 2, "stack": None})
    older = path.read_bytes()
    assert json.loads(older) == {"beat": 2, "step": 2, "stack": None, "beat_end": 2}
    heartbeat.write({"step": 3, "stack": None})
    torn = json.loads(path.read_bytes()[:20] + older[20:])
    assert torn["beat"] != torn["beat_end"] and path.stat().st_ino == inode


def test_a_deleted_folder_is_made_again_and_the_lost_steps_are_counted(folder, capsys):
    train(11)
    remove(folder)
    train(5)
    remove(folder)
    train(4)
    perf.undo()
    assert [(line["step"], line["dropped_steps"]) for line in lines(folder)] == [
        (n, 15) for n in range(16, 21)
    ]
    assert [line["steps"] for line in lines(folder, "lost")] == [5] and len(lines(folder, "run")) == 1
    step = timeline(folder, 18)
    assert "work" in [step.names[0][name] for name in step.spans["name"]]
    assert only(folder, INDEX_SUFFIX).read_bytes() == rebuilt_index(folder)
    assert [row.split(",")[0] for row in only(folder, ".csv").read_text().split()][:2] == ["step", "16"]
    assert report_json(folder)["steps"] == 5 and capsys.readouterr().err.count("were deleted") == 1


def test_a_job_that_makes_no_progress_also_gets_its_folder_back(folder):
    train(4)
    remove(folder)
    wait_for_beats(folder, 1)
    assert lines(folder, "run") and lines(folder, "lost")[0]["steps"] == 3
    perf.undo()
    assert json.loads(only(folder, HEARTBEAT_SUFFIX).read_text())["dropped_steps"] == 3
