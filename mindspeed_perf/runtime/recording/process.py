"""What Linux says about this process. Elsewhere it is unknown."""

from __future__ import annotations

import contextlib
import functools
import os
import time

from mindspeed_perf.runtime.host_memory import HostMemory, limit_bytes


def resident_bytes() -> int | None:
    with contextlib.closing(HostMemory()) as memory:
        resident = memory.read()
    return None if resident is None else resident.total_bytes


@functools.lru_cache(maxsize=None)  # Read once, in the set-up.
def memory_limit_bytes() -> int | None:
    return limit_bytes()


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
