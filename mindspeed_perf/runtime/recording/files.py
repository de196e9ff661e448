"""How a rank's files are written. Only the writer's thread comes here.

Every write opens and closes its file. On NFS it is the close that shows the data to other clients, and
reports a full disk. Opening without creating also tells us when a file has been deleted.
"""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any, Iterator

from mindspeed_perf.runtime import notices
from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.schema import atomic_file

_encode = json.JSONEncoder(separators=(",", ":"), default=str).encode


class DiskTrouble:
    """Counts a launch's lost steps, and warns once."""

    def __init__(self, guard: Guard, folder: str) -> None:
        self._guard = guard
        self.folder = folder
        self._dropped_before = guard.counters.get("dropped_steps", 0)
        self._warned = False

    @property
    def dropped_steps(self) -> int:
        return int(self._guard.counters.get("dropped_steps", 0) - self._dropped_before)

    def drop(self, steps: int) -> None:
        self._guard.count("dropped_steps", steps)

    def report(self, cause: object, lost_steps: int = 0) -> None:
        self.drop(lost_steps)
        if not self._warned:
            self._warned = True
            notices.warn(f"cannot write to {self.folder} ({cause}); records are dropped, training goes on")


def json_line(record: dict[str, Any]) -> bytes:
    return (_encode(record) + "\n").encode()


def create(path: str) -> None:
    """Empty, whatever was there."""
    os.close(_open_new(path, os.O_TRUNC))


@contextlib.contextmanager
def appending(path: str, may_create: bool = False) -> Iterator[tuple[int, int]]:
    """A file's descriptor and its size."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_APPEND)
    except FileNotFoundError:
        if not may_create:
            raise
        descriptor = _open_new(path, os.O_APPEND)
    try:
        yield descriptor, os.lseek(descriptor, 0, os.SEEK_END)
    finally:
        os.close(descriptor)


def _open_new(path: str, flags: int) -> int:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return os.open(path, os.O_RDWR | os.O_CREAT | flags, 0o666)


def write_all(descriptor: int, data: bytes) -> None:
    """Unbuffered, so that a kill loses nothing written and a fork has nothing to write again."""
    while data:
        data = data[os.write(descriptor, data) :]


def write_lines(descriptor: int, size: int, lines: bytes) -> int:
    """Returns where the lines begin. After a write that failed halfway, that is on a fresh line."""
    newline = b"\n" if size and os.pread(descriptor, 1, size - 1) != b"\n" else b""
    write_all(descriptor, newline + lines)
    return size + len(newline)


class HeartbeatFile:
    """Overwritten in place: a create and a rename from every rank would load a shared file system."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._beats = 0
        self._size = 0

    def write(self, beat: dict[str, Any]) -> None:
        self._beats += 1
        # A reader that got parts of two beats sees two different numbers.
        text = _encode({"beat": self._beats, **beat, "beat_end": self._beats}).encode()
        # Spaces cover the rest of a longer beat, so that one write leaves valid JSON.
        self._size = max(self._size, len(text))
        text = text.ljust(self._size)
        try:
            descriptor = os.open(self.path, os.O_WRONLY)
        except FileNotFoundError:
            with atomic_file.replacing(self.path) as file:  # So that nobody finds it empty.
                file.write(text)
            return
        try:
            write_all(descriptor, text)
        finally:
            os.close(descriptor)
