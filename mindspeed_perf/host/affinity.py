"""Binding a process to CPU cores."""

from __future__ import annotations

import contextlib
import logging
import os

from mindspeed_perf.core_list import format_core_list, parse_core_list

_log = logging.getLogger("mindspeed_perf")
# The mask that we last set, and the one that we found: our own narrowing must not limit a later call.
_ours: set[int] = set()
_found: set[int] = set()


def setup_cpu_affinity(core_bind_string: str) -> set[int]:
    """Bind every thread of this process, size torch's thread pool to match, and return the cores."""
    if core_bind_string.strip().lower() == "all":
        return set()
    wanted = parse_core_list(core_bind_string)
    try:
        cores = bind(wanted)
    except OSError as error:
        _log.warning("cannot bind to cores %s: %s", format_core_list(wanted), error)
        return set()
    if cores != wanted:
        _log.warning("cores %s are not allowed to this process", format_core_list(wanted - cores))
    import torch

    torch.set_num_threads(len(cores))
    _log.info("bound to cores %s", format_core_list(cores))
    return cores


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
