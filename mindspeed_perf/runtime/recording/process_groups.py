"""What torch.distributed knows of this rank's groups and collectives. All of it is on the host."""

from __future__ import annotations

import contextlib
import json
import sys
from types import FrameType
from typing import Any, Sequence

from mindspeed_perf.stacks import job_state

_C10D = "torch.distributed.distributed_c10d"
_OPERATIONS = (
    *("all_reduce", "all_gather", "all_to_all", "reduce", "broadcast", "gather", "scatter"),
    *("barrier", "monitored_barrier", "send", "recv", "isend", "irecv", "batch_isend_irecv"),
)
#: By backend, the module and the function of Flight Recorder's dump.
_RECORDERS = {
    "gloo": ("torch._C._distributed_c10d", "_dump_fr_trace_json"),
    "nccl": ("torch._C._distributed_c10d", "_dump_nccl_trace_json"),
    "hccl": ("torch_npu._C._distributed_c10d", "_dump_hccl_trace_json"),
}
_DEVICES = {"nccl": "cuda", "hccl": "npu"}


def collective_in(frames: Sequence[tuple[FrameType, int]]) -> dict[str, Any] | None:
    """The outermost call of a collective or a transfer among these frames, which go from the outside in."""
    for caller, _ in frames:
        name = caller.f_code.co_name
        if caller.f_globals.get("__name__") == _C10D and name.lstrip("_").startswith(_OPERATIONS):
            world, variables = _world(), caller.f_locals
            group = variables.get("group")
            if group is None and "group" in variables:
                group = world.default_pg
            return {"op": name, "group": world.pg_names.get(group)}
    return None


def read_groups() -> list[dict[str, Any]]:
    world = _world()
    if world is None:
        return []
    roles = job_state.group_roles()
    return [
        {
            "name": world.pg_names.get(group),
            "roles": (["world"] if group is world.default_pg else []) + roles.get(id(group), []),
            "backend": str(world.pg_map.get(group, ("",))[0]),
            "members": as_ranges(sorted(ranks)),
            "sequence": sequence_number(group),
        }
        for group, ranks in members_by_group().items()
    ]


def members_by_group() -> dict[Any, dict[int, int]]:
    """The keys of each value are the group's global ranks."""
    groups = dict(getattr(_world(), "pg_group_ranks", {}))
    # For a group without this rank, torch's key is a number.
    return {group: ranks for group, ranks in groups.items() if not isinstance(group, int)}


def read_flight_recorder() -> list[dict[str, Any]]:
    statuses = []
    for backend, (module, function) in _RECORDERS.items():
        dump = getattr(sys.modules.get(module), function, None)
        if dump is None:
            continue
        # Only the entries name a group, but to list those of a device torch would query their events.
        trace = json.loads(dump(backend == "gloo", False))
        names = {str(entry["pg_id"]): entry["process_group"][0] for entry in trace.get("entries", ())}
        names = names or _names_by_uid(backend)
        for number, status in trace.get("pg_status", {}).items():
            counts = {
                stage: int(status.get(f"last_{stage}_collective", -1))
                for stage in ("enqueued", "started", "completed")
            }
            counters = {stage: None if count < 0 else count for stage, count in counts.items()}
            statuses.append({"backend": backend, "id": int(number), "group": names.get(number), **counters})
    return statuses


def _names_by_uid(backend: str) -> dict[str, str]:
    """A device backend's `uid` is its id in Flight Recorder."""
    names = {}
    for group, name in list(getattr(_world(), "pg_names", {}).items()):
        with contextlib.suppress(AttributeError, KeyError, RuntimeError):
            names[str(group._get_backend(sys.modules["torch"].device(_DEVICES[backend])).uid)] = name
    return names


def as_ranges(ranks: Sequence[int]) -> list[list[int]]:
    """A group of ten thousand ranks is usually one range."""
    ranges: list[list[int]] = []
    for rank in ranks:
        if ranges:
            start, stop, step = ranges[-1]
            if stop == start + 1 or rank == stop - 1 + step:
                ranges[-1] = [start, rank + 1, rank - (stop - 1)]
                continue
        ranges.append([rank, rank + 1, 1])
    return ranges


def _world() -> Any:
    return getattr(sys.modules.get(_C10D), "_world", None)


def sequence_number(group: Any) -> int | None:
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return None  # The backend keeps none, as HCCL in early releases.
