"""Runs a command into a log file, and leaves none of its processes behind."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

from mindspeed_perf.schema.errors import UserError

_POLL_S = 0.05
_CENSUS_S = 2.0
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
        family = _Family(job)
        began_s = counted_s = time.monotonic()
        unread = b""
        try:
            while True:
                status = job.poll()
                *lines, unread = (unread + source.read() + (b"" if status is None else b"\n")).split(b"\n")
                for line in lines:
                    on_line(line.decode(errors="replace"))
                if received:
                    return -received[0]
                if status is not None:
                    return status
                now_s = time.monotonic()
                if timeout_s is not None and now_s - began_s > timeout_s:
                    raise UserError(f"the command did not end within {timeout_s:g} s; its log is {log}")
                if now_s - counted_s > _CENSUS_S:
                    counted_s = now_s
                    family.living()  # While their parents live, by whom they can be told as ours.
                time.sleep(_POLL_S)
        finally:
            family.end()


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


class _Process(NamedTuple):
    parent: int
    session: int
    #: Tells a process from a later one with the same id.
    started: str


class _Family:
    """A command and its descendants. torchrun gives each worker a session, so a group is not enough."""

    def __init__(self, job: subprocess.Popen[bytes]) -> None:
        self._job = job
        self._known: set[tuple[int, str]] = set()

    def living(self) -> set[int]:
        table = _process_table()
        found = {
            pid
            for pid, process in table.items()
            if process.session == self._job.pid or (pid, process.started) in self._known
        }
        while children := {pid for pid, process in table.items() if process.parent in found} - found:
            found |= children
        self._known = {(pid, table[pid].started) for pid in found}
        return found

    def end(self) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            # Without /proc there is only the group.
            targets = self.living() or ({-self._job.pid} if self._job.poll() is None else set())
            for target in targets:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(target, number)
            deadline_s = time.monotonic() + GRACE_S
            while (self._job.poll() is None or self.living()) and time.monotonic() < deadline_s:
                time.sleep(_POLL_S)


def _process_table() -> dict[int, _Process]:
    table = {}
    for name in os.listdir("/proc") if os.path.isdir("/proc") else ():
        if name.isdecimal():
            with contextlib.suppress(OSError, IndexError):  # It ended meanwhile.
                fields = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].decode().split()
                if fields[0] != "Z":
                    table[int(name)] = _Process(int(fields[1]), int(fields[3]), fields[19])
    return table
