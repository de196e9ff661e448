"""Recording under a failing disk, a kill, a fork and a cap. Each job is a plain loop with marked steps."""

import errno
import json
import os
import re
import signal
import threading
import time

import pytest
import torch

import mindspeed_perf as perf
from mindspeed_perf.runtime import session
from mindspeed_perf.runtime.recording import naming, writer
from mindspeed_perf.schema.files import SPANS_SUFFIX, STEPS_SUFFIX
from tests.support import internals
from tests.support.launch import run_python, start_python
from tests.support.runs import lines, report_json, report_text


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINDSPEED_PERF_DIR", str(tmp_path / "run"))
    monkeypatch.setattr(writer, "_BATCH_S", 0.01)
    return tmp_path / "run"


def train(steps, spans=1):
    session.apply()
    for _ in range(steps):
        with perf.record_step():
            for _ in range(spans):
                with perf.get_timers().work:
                    pass


def dropped():
    return perf.status()["recording"]["counters"].get("dropped_steps", 0)


def settle():
    internals.recorder().writer.flush(60)


def test_a_full_disk_costs_one_warning_and_counted_drops_and_recording_resumes(folder, monkeypatch, capsys):
    train(5), settle()
    write, room = os.write, [10]

    def nearly_full(descriptor, data):
        if not room[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        count, room[0] = min(room[0], len(data)), 0
        return write(descriptor, data[:count])

    with monkeypatch.context() as disk:
        disk.setattr(os, "write", nearly_full)
        train(20), settle()
    assert dropped() == 20
    train(5)
    perf.undo()
    assert capsys.readouterr().err.count("No space left") == 1
    assert report_json(folder)["steps"] == 10 and "20 steps were dropped" in report_text(folder)


def test_a_folder_that_cannot_be_made_costs_one_warning(folder, capsys):
    folder.write_text("a file is in the way")
    train(10), settle()
    assert dropped() == 9 and perf.status()["recording"]["state"] == "applied"
    assert capsys.readouterr().err.count("warning") == 1


def test_a_hanging_disk_stalls_neither_steps_nor_the_exit(folder, monkeypatch, capsys):
    recovers, makedirs, callers = threading.Event(), os.makedirs, set()

    def hanging(*args, **kwargs):
        callers.add(threading.current_thread())
        recovers.wait(120)
        makedirs(*args, **kwargs)

    monkeypatch.setattr(os, "makedirs", hanging)
    monkeypatch.setattr(writer, "MOST_QUEUED_STEPS", 50)
    monkeypatch.setattr(writer, "CLOSE_TIMEOUT_S", 0.1)
    train(501)
    assert dropped() == 450
    perf.undo()
    (thread,) = callers
    assert thread.daemon and thread.is_alive() and capsys.readouterr().err.count("warning") == 1
    recovers.set(), thread.join()


def test_the_cap_holds_across_restarts_and_the_step_files_stay(folder, monkeypatch):
    monkeypatch.setenv("MINDSPEED_PERF_DISK_MB", "0.05")
    for _ in range(3):
        train(100, spans=20)
        perf.undo()
        sizes = [path.stat().st_size for path in folder.rglob("*" + SPANS_SUFFIX)]
        assert 0.03 * 2**20 < sum(sizes) <= 0.05 * 2**20
    assert len(lines(folder)) == 300 and len(next(folder.rglob("*.csv")).read_text().splitlines()) == 301
    newest = max(folder.rglob("*" + STEPS_SUFFIX)).name[: -len(STEPS_SUFFIX)]
    assert all(path.name.startswith(newest) for path in folder.rglob("*" + SPANS_SUFFIX))


@pytest.mark.slow
def test_kill_9_loses_at_most_two_steps_or_two_seconds(tmp_path):
    code = (
        "import time, mindspeed_perf.patch, mindspeed_perf as perf\n"
        "for number in range(1, 2000):\n"
        "    with perf.record_step():\n"
        "        time.sleep(0.1)\n"
        "    print('done', number)\n"
    )
    with start_python(["-c", code], env={"MINDSPEED_PERF_DIR": tmp_path}) as job:
        job.wait_for("done 40")
        assert report_json(tmp_path)["health"]["state"] == "running"
        os.kill(job.process.pid, signal.SIGKILL)
        done = int(re.findall(r"done (\d+)", job.wait().output)[-1])
    report = report_json(tmp_path)
    assert report["steps"] >= done - 20 and report["health"]["state"] == "stopped"


@pytest.mark.slow
def test_forked_workers_write_nothing_and_signal_handlers_stay(tmp_path):
    run_python(
        """
        import os, signal, sys
        handlers = lambda: [signal.getsignal(number) for number in signal.valid_signals()]
        before = handlers()
        import mindspeed_perf.patch, mindspeed_perf as perf
        for number in range(6):
            with perf.record_step():
                if number == 3 and os.fork() == 0:
                    break
        else:
            assert os.wait()[1] == 0 and handlers() == before
            sys.exit()
        for _ in range(5):
            with perf.record_step(), perf.get_timers().in_worker:
                pass
        """,
        env={"MINDSPEED_PERF_DIR": tmp_path},
    ).check()
    assert [line["step"] for line in lines(tmp_path)] == [1, 2, 3, 4, 5, 6]
    assert len(list(tmp_path.rglob("*.csv"))) == 1 and "in_worker" not in json.dumps(lines(tmp_path, "names"))


def test_ranks_agree_through_the_store_anew_after_a_restart_and_else_fall_back(monkeypatch):
    store, never = torch.distributed.HashStore(), threading.Event()
    for _ in range(2):
        first, second = (naming.agree(naming.propose(None), store, rank, 2, never) for rank in (0, 1))
        assert first.folder == second.folder and first.name == second.name and second.agreed
        time.sleep(0.002)
    monkeypatch.setattr(naming, "AGREEMENT_TIMEOUT_S", 0)
    alone = naming.agree(naming.propose(None), store, 1, 2, never)
    assert not alone.agreed and alone.name != first.name
