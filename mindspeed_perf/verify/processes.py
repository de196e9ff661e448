"""Runs a command into a log file, and leaves none of its processes behind."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

from mindspeed_perf.schema.errors import UserError

try:
    import psutil
except ImportError:  # A checkout may run beside only torch and wrapt.
    psutil = None

_POLL_S = 0.05
_TRACK_EVERY_S = 2.0
GRACE_S = 10.0
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(
    words: Sequence[str],
    env: Mapping[str, str],
    log: Path,
    on_line: Callable[[str], None],
    timeout_s: float | None = None,
) -> int:
    """Returns the exit status. Ctrl-C, SIGTERM and SIGHUP end the command, and then this process."""
    # A file and not a pipe, so that a slow reader cannot hold up the job that is being timed.
    with _deferred_signals() as received, log.open("ab") as sink, log.open("rb") as source:
        try:
            job = subprocess.Popen(
                words, env=env, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink, start_new_session=True
            )
        except OSError as error:
            raise UserError(
                f"cannot start {words[0]!r} ({error.strerror}). No shell reads the command: "
                "write `bash SCRIPT` for a script, and `env NAME=VALUE ...` for a variable"
            ) from None
        tree = _ProcessTree(job)
        began_s = tracked_s = time.monotonic()
        unread = b""
        try:
            while True:
                status = job.poll()
                unread += source.read()
                if status is not None:
                    unread += b"\n"  # The last line may lack its end.
                *lines, unread = unread.split(b"\n")
                for line in lines:
                    on_line(line.decode(errors="replace"))
                if received:
                    return -received[0]
                if status is not None:
                    return status
                now_s = time.monotonic()
                if timeout_s is not None and now_s - began_s > timeout_s:
                    raise UserError(f"the command did not end within {timeout_s:g} s; its log is {log}")
                if now_s - tracked_s > _TRACK_EVERY_S:
                    tracked_s = now_s
                    tree.track()
                time.sleep(_POLL_S)
        finally:
            tree.end()


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Signals are only noted, so that none can fall between a start and its clean-up."""
    received: list[int] = []
    previous: dict[int, Any] = {
        number: signal.signal(number, lambda number, frame: received.append(number))
        for number in _STOP_SIGNALS
        if signal.getsignal(number) is not signal.SIG_IGN  # As under nohup.
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if received:
            sys.exit(128 + received[0])


class _ProcessTree:
    """A command and its descendants. torchrun gives each worker a session, so a group is not enough."""

    def __init__(self, job: subprocess.Popen[bytes]) -> None:
        self._job = job
        self._members: set[psutil.Process] = set()

    def track(self) -> None:
        """A process in another session can be told as ours only while its parent lives."""
        for process in psutil.process_iter() if psutil else ():
            with contextlib.suppress(OSError, psutil.Error):  # It ended meanwhile.
                if os.getsid(process.pid) == self._job.pid:
                    self._members.update([process, *process.children(recursive=True)])
        self._members = set(filter(_is_alive, self._members))

    def end(self) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            self.track()
            for process in self._members:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)
            if not self._members and self._job.poll() is None:
                os.killpg(self._job.pid, number)  # Without psutil, torchrun has to end its own workers.
            deadline_s = time.monotonic() + GRACE_S
            while self._is_running() and time.monotonic() < deadline_s:
                time.sleep(_POLL_S)

    def _is_running(self) -> bool:
        return self._job.poll() is None or any(map(_is_alive, self._members))


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
