"""The arguments that decide when Megatron needs memory, and who manages it; the allocator's settings."""

from __future__ import annotations

import re
from typing import Any, Mapping, NamedTuple

#: The first iteration that each of these selects opens communicators for its collectives.
LOGGING_INTERVALS = ("log_interval", "tensorboard_log_interval")
#: Each makes MindSpeed install an allocator of its own, which torch_npu does not report.
OWN_ALLOCATOR = (
    "smart_swap",
    "memory_fragmentation",
    "adaptive_recompute_device_swap",
    "adaptive_memory_optimization",
)
#: With this, Megatron schedules Python's garbage collection itself.
MANUAL_GC = "manual_gc"

_VARIABLE_BY_DEVICE = {"cuda": "PYTORCH_CUDA_ALLOC_CONF", "npu": "PYTORCH_NPU_ALLOC_CONF"}
# Newer releases read this one on any device. torch_npu refuses it together with its own.
_COMMON_VARIABLE = "PYTORCH_ALLOC_CONF"
ALLOCATOR_VARIABLES = (*_VARIABLE_BY_DEVICE.values(), _COMMON_VARIABLE)
_EXPANDABLE = "expandable_segments"
_NOT_WITH_EXPANDABLE_ON_NPU = ("max_split_size_mb", "garbage_collection_threshold")
_REQUEST = re.compile(r"[Tt]ried to allocate (\d{1,15}(?:\.\d{1,6})?) (bytes|KiB|MiB|GiB)")
_UNIT_BYTES = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


class ExpandableSegments(NamedTuple):
    """The allocator's remedy for fragmentation, for one job."""

    is_on: bool
    #: The variable and the value that turn it on. The job's other options are kept.
    setting: tuple[str, str]
    #: The argument of the job that rules it out.
    ruled_out_by: str | None
    #: Another variable that Megatron then demands, with its value.
    also_needs: tuple[str, str] | None


def expandable_segments(
    device_kind: str | None, environment: Mapping[str, Any], arguments: Mapping[str, Any]
) -> ExpandableSegments:
    variable = _VARIABLE_BY_DEVICE["npu" if device_kind == "npu" else "cuda"]
    if environment.get(_COMMON_VARIABLE) and not environment.get(variable):
        variable = _COMMON_VARIABLE
    # A list in brackets is cut apart here, and joined again below.
    options = [one for one in str(environment.get(variable) or "").replace(" ", "").split(",") if one]
    dropped = (_EXPANDABLE, *(_NOT_WITH_EXPANDABLE_ON_NPU if device_kind == "npu" else ()))
    kept = [option for option in options if not option.startswith(dropped)]
    has_graphs = arguments.get("cuda_graph_impl") not in (None, "none")
    return ExpandableSegments(
        is_on=f"{_EXPANDABLE}:True" in options,
        setting=(variable, ",".join([*kept, f"{_EXPANDABLE}:True"])),
        ruled_out_by=next((name for name in ("nccl_ub", *OWN_ALLOCATOR) if arguments.get(name)), None),
        also_needs=("NCCL_GRAPH_REGISTER", "0") if has_graphs and device_kind == "cuda" else None,
    )


def requested_bytes(out_of_memory_message: str) -> int | None:
    match = _REQUEST.search(out_of_memory_message)
    return None if match is None else int(float(match[1]) * _UNIT_BYTES[match[2]])
