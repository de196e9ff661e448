"""Binding the user's own process to CPU cores."""

from __future__ import annotations

import logging

from mindspeed_perf.runtime.affinity import bind
from mindspeed_perf.schema.core_list import format_core_list, parse_core_list

_log = logging.getLogger("mindspeed_perf")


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
