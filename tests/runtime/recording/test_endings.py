"""What a rank leaves behind when it ends or holds Python's lock. Each job is a process without torch."""

import contextlib
import json
import os
import re
import signal
import textwrap
import time

import pytest

from mindspeed_perf.schema import stack_dumps
from mindspeed_perf.stacks.lost_peers import is_lost_peer
from tests.support.launch import start_python
from tests.support.runs import lines

PRELUDE = "import faulthandler, os, signal, threading\nfrom tests.jobs.ending_job import *\n"


@pytest.fixture
def launch(folder):
    with contextlib.ExitStack() as jobs:

        def launch(code, **settings):
            words = ["-c", PRELUDE + textwrap.dedent(code)]
            return jobs.enter_context(start_python(words, env={"MINDSPEED_PERF_DIR": folder, **settings}))

        yield launch


def beat(folder):
    return json.loads(next(folder.rglob("*.heartbeat.json")).read_text())


def dumps(folder):
    text = "".join(path.read_text() for path in folder.rglob("*" + stack_dumps.STACKS_SUFFIX))
    return stack_dumps.parse(text, beat(folder)["thread"])


def wait_until(condition):
    deadline_s = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.05)


PEER = "RuntimeError('Connection closed by peer')"
CAUGHT = "try: {}\nexcept BaseException: pass\n"
ENDINGS = {
    "return": ("train()", 0, "finished", {"how": "return", "step": 3}),
    "set-up": ("set_up(); 1 / 0", 1, "failed", {"error": "ZeroDivisionError", "step": None}),
    "logging": ("train(); {}[1]", 1, "failed", {"how": "exception", "peer_lost": False, "step": 3}),
    "no data": ("train(1, iter([]).__next__)", 1, "failed", {"error": "StopIteration"}),
    "peer": (f"train(); raise {PEER}", 1, "failed", {"how": "exception", "peer_lost": True}),
    "exit in a step": ("train(1, lambda: sys.exit(3))", 3, "failed", {"how": "exit", "status": 3, "step": 1}),
    "exit in set-up": ("set_up(); exit('bad')", 1, "failed", {"how": "exit", "status": 1, "step": None}),
    "bare exit in set-up": ("set_up(); raise SystemExit(4)", 4, "failed", {"how": "exit", "status": None}),
    "bare exit at the end": ("train(); raise SystemExit", 0, "finished", {"how": "exit", "status": None}),
    "exit while loading": (
        "def load_checkpoint(): sys.exit()\nset_up(); load_checkpoint()",
        *(0, "failed", {"how": "exit", "status": 0}),
    ),
    "clean exit": ("train(); sys.exit()", 0, "finished", {"how": "exit", "status": 0}),
    "exit for an error": (
        "train()\ntry: {}[1]\nexcept KeyError: sys.exit(2)",
        2,
        "failed",
        {"error": "KeyError"},
    ),
    "first error": (
        f"try: train(1, lambda: 1 / 0)\nfinally: raise {PEER}",
        1,
        "failed",
        {"peer_lost": False},
    ),
    "ctrl-c": ("train(); raise KeyboardInterrupt", -2, "finished", {"how": "signal", "signal": "SIGINT"}),
    "caught exit": ("train()\n" + CAUGHT.format("sys.exit(3)") + "train()", 0, "finished", {"how": "return"}),
    "caught error": (CAUGHT.format("train(1, lambda: 1 / 0)") + "train()", 0, "finished", {"how": "return"}),
    "error printed by an extension": (
        "train(); sys.last_value = ImportError()",
        *(0, "finished", {"how": "return"}),
    ),
    "exit of a thread": (
        "train(); thread = threading.Thread(target=sys.exit, args=[3]); thread.start(); thread.join()",
        *(0, "finished", {"how": "return"}),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", ENDINGS)
def test_the_heartbeat_tells_how_the_rank_ended(launch, folder, case):
    code, status, state, facts = ENDINGS[case]
    result = launch(code).wait()
    last = beat(folder)
    assert (result.returncode, last["state"]) == (status, state), result.output
    assert {key: last["ended"][key] for key in facts} == facts
    assert "warning" not in result.output and not list(folder.rglob("*.txt"))


@pytest.mark.slow
def test_the_jobs_traceback_is_unchanged_and_its_message_is_not_stored(launch, folder, tmp_path):
    (tmp_path / "loading.py").write_text("def load():\n    raise ValueError('a secret')\n")
    code = "import loading; {}; loading.load()"
    stock = launch(code.format("pass"), PYTHONPATH=tmp_path, MINDSPEED_PERF=0).wait()
    ours = launch(code.format("set_up()"), PYTHONPATH=tmp_path).wait()
    assert "a secret" in stock.output and (ours.output, ours.returncode) == (stock.output, 1)
    assert beat(folder)["ended"]["stack"][-1].endswith("line 2, in load\n")
    assert [(line["error"], line["peer_lost"]) for line in lines(folder, "error")] == [("ValueError", False)]
    assert not any(b"secret" in path.read_bytes() for path in folder.rglob("*.*"))


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["1 / 0", "sys.exit(3)"])
def test_a_failure_shows_while_a_thread_of_the_jobs_keeps_the_process_alive(launch, folder, ending):
    code = f"train(); threading.Thread(target=time.sleep, args=[600]).start(); {ending}"
    launch(code, MINDSPEED_PERF_STALL_S=1)
    wait_until(lambda: any(b'"failed"' in path.read_bytes() for path in folder.rglob("*.json")))


@pytest.mark.slow
@pytest.mark.parametrize("holding_the_lock", [False, True])
def test_sigterm_kills_a_rank_in_native_code_and_leaves_its_stack(launch, folder, holding_the_lock):
    job = launch(f"train(); block_in_native_code({holding_the_lock})")
    job.wait_for("blocking")
    job.process.terminate()
    assert job.wait().returncode == -signal.SIGTERM
    assert dumps(folder).sigterm[-1].endswith("in block_in_native_code\n")
    assert (beat(folder)["state"], beat(folder)["ended"]) == ("running", None)


@pytest.mark.slow
def test_after_sigterm_a_small_jobs_last_recorded_step_is_recent(launch, folder):
    code = """
        from mindspeed_perf.runtime.recording import writer
        from tests.support import internals
        writer._BATCH_S = 600  # Only the steps themselves wake the writer.
        def step():
            time.sleep(0.06)
            while len(internals.recorder().writer._queue) > 1:  # Whatever the load on this machine.
                time.sleep(0.01)
        train(11, step)
        os.kill(os.getpid(), signal.SIGTERM)
        """
    assert launch(code).wait().returncode == -signal.SIGTERM
    assert lines(folder)[-1]["step"] >= 9


@pytest.mark.slow
@pytest.mark.parametrize("code", ["{}; train()", "train(); {}", "train(); {}; perf.undo(); train(0)"])
def test_the_jobs_own_sigterm_handler_runs_and_interrupts_a_read(launch, folder, code):
    handle = "signal.signal(signal.SIGTERM, lambda *details: sys.exit(7))"
    job = launch(code.format(handle) + "; print('reading'); os.read(os.pipe()[0], 1)")
    job.wait_for("reading")
    job.process.terminate()
    assert job.wait().returncode == 7 and dumps(folder).sigterm is None
    assert "undo" in code or beat(folder)["ended"]["status"] == 7


@pytest.mark.slow
def test_a_worker_that_exits_or_is_terminated_leaves_no_trace(launch, folder):
    code = """
        train()
        for end, status in ((sys.exit, 0), (lambda: os.kill(os.getpid(), signal.SIGTERM), signal.SIGTERM)):
            if os.fork() == 0:
                end()
            assert os.wait()[1] == status
        for _ in range(20):  # Also before it has run any Python.
            os.kill(os.fork() or time.sleep(60), signal.SIGTERM)
            os.wait()
        block_in_native_code(True)
        """
    launch(code, MINDSPEED_PERF_STALL_S=1).wait_for("blocking")
    wait_until(lambda: dumps(folder).held_lock)
    assert dumps(folder).sigterm is None and beat(folder)["ended"] is None


@pytest.mark.slow
def test_a_held_lock_leaves_a_stack_and_then_a_line_when_it_recovers(launch, folder):
    code = """
        faulthandler.enable(); faulthandler.register(signal.SIGUSR1)
        train(); train(1, lambda: block_in_native_code(True, 3)); train()
        """
    launch(code, MINDSPEED_PERF_STALL_S=1).wait().check()
    (stall,) = [line for line in lines(folder, "stall") if line["held_lock"]]
    assert stall["stack"][-1].endswith("in block_in_native_code\n") and stall["quiet_s"] >= 1
    assert not list(folder.rglob("*.txt"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        "{}(1.5, exit=True); train()",
        "train(); {}(1.5, exit=True)",
        "faulthandler.enable(2); {}(1.5, 0, 2, 1); train()",
    ],
    ids=["before", "after", "to a descriptor, as pytest's"],
)
def test_the_jobs_own_faulthandler_timer_still_fires(launch, code):
    code = code.format("faulthandler.dump_traceback_later") + "; time.sleep(30)"
    result = launch(code, MINDSPEED_PERF_STALL_S=1).wait()
    assert result.returncode == 1 and re.search(r"Timeout \(0:00:01.5", result.output)


@pytest.mark.slow
def test_the_jobs_own_faulthandler_keeps_sigterm(launch, folder):
    code = "faulthandler.register(signal.SIGTERM); train(); os.kill(os.getpid(), signal.SIGTERM)"
    assert "most recent call first" in launch(code).wait().check().output and dumps(folder).sigterm is None


@pytest.mark.slow
def test_a_killed_rank_leaves_an_empty_stacks_file(launch, folder):
    assert launch("train(); os.kill(os.getpid(), signal.SIGKILL)").wait().returncode == -signal.SIGKILL
    assert [os.path.getsize(path) for path in folder.rglob("*.txt")] == [0] and beat(folder)["ended"] is None


@pytest.mark.parametrize(
    "error, lost",
    [
        (RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:4"), True),
        (RuntimeError("[unbound_buffer.cc:78] Timed out waiting 60000ms for recv operation"), True),
        (RuntimeError("NCCL error: remote process exited or there was a network error"), True),
        (type("DistNetworkError", (RuntimeError,), {})("failed to recv"), True),
        (ConnectionResetError(104, "Connection reset by peer"), False),
        (RuntimeError("Caught RuntimeError in DataLoader worker process 0. Connection reset by peer"), False),
        (RuntimeError("NCCL error: unhandled cuda error"), False),
        (RuntimeError(), False),
    ],
)
def test_only_a_backends_error_means_a_lost_peer(error, lost):
    assert is_lost_peer(error) == lost


@pytest.mark.slow
def test_a_fault_in_noting_the_end_costs_one_warning_and_keeps_the_jobs_error(launch):
    code = "from mindspeed_perf.runtime.recording import endings; endings.describe = None; train(); 1 / 0"
    result = launch(code).wait()
    assert result.returncode == 1 and "ZeroDivisionError" in result.output
    assert result.output.count("warning") == 1 and result.output.count("Traceback") == 1


@pytest.mark.slow
def test_a_fault_in_arming_the_dumps_after_a_fork_costs_one_warning(launch):
    code = "train(); faulthandler.register = None; os.fork() or sys.exit(); os.wait(); train()"
    assert launch(code).wait().check().output.count("warning") == 1
