"""Binding a process to CPU cores."""

from __future__ import annotations

import contextlib
import os

from mindspeed_perf.schema.core_list import format_core_list

# The mask that we last set, and the one that we found: our own narrowing must not limit a later call.
_ours: set[int] = set()
_found: set[int] = set()


def allowed_cores() -> set[int]:
    if not hasattr(os, "sched_getaffinity"):
        raise OSError("this system has no CPU affinity")
    mask = os.sched_getaffinity(0)
    return set(_found) if mask == _ours else mask


def bind(wanted: set[int]) -> set[int]:
    """Bind to those of the cores that are allowed, and return them."""
    global _ours, _found
    allowed = allowed_cores()
    cores = wanted & allowed
    if not cores:
        raise OSError(f"this process is allowed only cores {format_core_list(allowed)}")
    os.sched_setaffinity(0, cores)
    _ours, _found = set(cores), allowed
    # Affinity is per thread, and one not yet bound may start another meanwhile.
    for _ in range(2):
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)
    return cores
