"""What Linux says about this process. Elsewhere it is unknown."""

from __future__ import annotations

import functools
import os
import time


def resident_bytes() -> int | None:
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            pages = int(file.read(256).split()[1])
    except (OSError, IndexError, ValueError):
        return None
    return pages * os.sysconf("SC_PAGE_SIZE")


@functools.lru_cache(maxsize=None)  # So that every header of a process has the very same value.
def start_time_s(pid: int) -> float | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            # The 22nd field. The second is the program's name in brackets, which may hold spaces.
            ticks_after_boot = int(file.read().rpartition(b")")[2].split()[19])
    except (OSError, IndexError, ValueError):
        return None
    age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks_after_boot / os.sysconf("SC_CLK_TCK")
    return round(time.time() - age_s, 2) if age_s >= 0 else None
