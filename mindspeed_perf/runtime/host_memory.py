"""This process's resident memory and its limit, as Linux counts them."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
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


def limit_bytes(root: Path = Path("/")) -> int | None:
    """The least of the host's memory and the limits of this process's cgroups. None on other systems."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
        limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    except (OSError, ValueError):
        return None
    for _, controllers, group in (fields for fields in memberships if len(fields) == 3):
        if controllers and "memory" not in controllers.split(","):
            continue
        # Version 2 names no controller. In a container, the job's own group may be mounted as the top one.
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # No limit reads "max".
                limits.append(int((root / "sys/fs/cgroup" / controllers / folder / name).read_text()))
    return min(limits)
