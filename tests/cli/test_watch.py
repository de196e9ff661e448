import contextlib
import os
import pty
import signal
import subprocess
import sys

import pytest

from mindspeed_perf.analysis.live.watcher import Watcher
from mindspeed_perf.cli import main
from tests.support.launch import environment, start_python
from tests.support.synthetic_job import Job, SlowRank, restarted, write_run

JOB = Job(stages=1, dp=4, microbatches=2, steps=20)
WATCH = ["-m", "mindspeed_perf", "watch", "run", "--interval", "0.1"]


@contextlib.contextmanager
def watching(stdout):
    """With Python's usual buffering, and with the variable that makes rich take anything for a terminal."""
    env = environment(env={"PYTHONUNBUFFERED": None, "TERM": "xterm", "FORCE_COLOR": "1"})
    with subprocess.Popen(
        ["timeout", "60", sys.executable, *WATCH], env=env, stdout=stdout, stderr=subprocess.PIPE
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.mark.parametrize("interval", ["0", "-1", "nan", "inf", "soon"])
def test_a_bad_interval_is_refused(interval, capsys):
    with pytest.raises(SystemExit):
        main(["watch", "run", f"--interval={interval}"])
    assert f"{interval!r} is not a number of seconds" in capsys.readouterr().err


def test_one_pass_does_not_wait_for_a_run(capsys):
    assert main(["watch", "run", "--once"]) == 0
    assert "INCONCLUSIVE: Waiting for the run to start" in capsys.readouterr().out


def test_a_page_that_cannot_be_written_ends_the_watch_at_its_start(capsys):
    assert main(["watch", "run", "--html", "absent/page.html"]) == 2
    assert "cannot write absent/page.html" in capsys.readouterr().err


def test_a_signal_whose_exception_is_dropped_still_ends_the_watch(monkeypatch):
    refresh, calls = Watcher.refresh, []

    def dropping_a_signal(watcher):
        calls.append(watcher)
        assert len(calls) == 1
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
        return refresh(watcher)

    monkeypatch.setattr(Watcher, "refresh", dropping_a_signal)
    assert main(["watch", "run", "--interval", "0.01"]) == 0


@pytest.mark.slow
def test_it_waits_for_the_run_follows_a_restart_and_ends_on_sigterm(tmp_path):
    with start_python(WATCH, cwd=tmp_path, timeout=60) as watch:
        watch.wait_for("Waiting for the run")
        write_run("run", JOB)
        watch.wait_for(r"healthy \| finished \| step 20\b")
        write_run("run", restarted(JOB, fault=SlowRank(2, 1.6)))
        watch.wait_for(r"DEGRADED: Slow compute: rank 2(?s:.*)1 restart(?s:.*)step 40\b")
        watch.process.terminate()
        assert "Traceback" not in watch.wait().check().output


@pytest.mark.slow
def test_a_pipe_gets_plain_lines_at_once_and_closing_it_ends_a_quiet_watch():
    with watching(subprocess.PIPE) as process:
        line = process.stdout.readline()
        assert b"Waiting for the run" in line and b"\x1b" not in line
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (0, b"")


@pytest.mark.slow
def test_a_terminal_is_redrawn_and_gets_its_cursor_back_after_ctrl_c():
    write_run("run", JOB)
    ours, theirs = pty.openpty()
    with watching(theirs) as process, open(ours, "rb", buffering=0) as terminal:
        os.close(theirs)
        output = b""
        while output.count(b"Memory headroom") < 2:
            output += terminal.read(4096)
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):  # Linux's way to say that the other end has closed.
            while True:
                output += terminal.read(4096)
        assert (process.wait(), process.stderr.read()) == (0, b"")
    assert b"HEALTHY:" in output and output.rfind(b"\x1b[?25h") > output.rfind(b"\x1b[?25l") >= 0
