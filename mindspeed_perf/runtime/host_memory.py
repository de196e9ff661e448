"""This process's resident memory, as Linux counts it."""

from __future__ import annotations

import contextlib
import os
from typing import BinaryIO, NamedTuple


class Resident(NamedTuple):
    total_bytes: int
    #: Mapped files and shared memory.
    shared_bytes: int


class HostMemory:
    """Keeps the kernel's counters open, so that a reading in a step opens no file."""

    def __init__(self) -> None:
        self._statm: BinaryIO | None = None
        with contextlib.suppress(OSError):
            self._statm = open("/proc/self/statm", "rb", buffering=0)  # noqa: SIM115

    def read(self) -> Resident | None:
        """None on other systems."""
        if self._statm is None:
            return None
        try:
            _, resident, shared = map(int, os.pread(self._statm.fileno(), 128, 0).split()[:3])
        except (OSError, ValueError):
            return None
        page_bytes = os.sysconf("SC_PAGE_SIZE")
        return Resident(resident * page_bytes, shared * page_bytes)

    def close(self) -> None:
        if self._statm is not None:
            self._statm.close()
