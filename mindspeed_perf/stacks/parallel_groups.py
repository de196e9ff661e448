"""The globals in which Megatron and MindSpeed keep their TP, CP, EP and DP process groups."""

from __future__ import annotations

import sys
from typing import Any, Iterator

_MODULES = (
    "megatron.core.parallel_state",
    "mindspeed.core.parallel_state",
    "mindspeed.core.context_parallel.model_parallel_utils",
)
# Where one group is in several globals, the first name counts.
_NAMES = {
    "_TENSOR_MODEL_PARALLEL_GROUP": "tp",
    "_EXPERT_TENSOR_PARALLEL_GROUP": "tp_experts",
    "_CONTEXT_PARALLEL_GROUP": "cp",
    "_HIERARCHICAL_CONTEXT_PARALLEL_GROUPS": "cp_level",
    "_CONTEXT_PARALLEL_GROUP_FOR_SEND_RECV_OVERLAP": "cp_overlap",
    "_CONTEXT_PARALLEL_GROUP_FOR_HYBRID_ULYSSES": "cp_ulysses",
    "_CONTEXT_PARALLEL_GROUP_FOR_HYBRID_RING": "cp_ring",
    "_CONTEXT_PARALLEL_GROUP_FOR_RING_INTRA_WINDOW": "cp_window",
    "_CONTEXT_PARALLEL_GROUP_FOR_RING_INTRA_WINDOW_SEND_RECV_OVERLAP": "cp_window_overlap",
    "_TENSOR_AND_CONTEXT_PARALLEL_GROUP": "tp_cp",
    "_EXPERT_MODEL_PARALLEL_GROUP": "ep",
    "_EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP": "ep_tp",
    "_TENSOR_AND_EXPERT_PARALLEL_GROUP": "ep_tp",
    "_DATA_PARALLEL_GROUP": "dp",
    "_DATA_PARALLEL_GROUP_WITH_CP": "dp_cp",
    "_DATA_PARALLEL_GROUP_WITH_CP_AG": "dp_cp_gather",
    "_INTRA_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP": "dp_cp_shard",
    "_INTER_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP": "dp_cp_replica",
    "_EXPERT_DATA_PARALLEL_GROUP": "dp_experts",
    "_DATA_MODULO_EXPERT_PARALLEL_GROUP": "dp_experts",
    "_DATA_MODULO_EXPERT_PARALLEL_GROUP_WITH_CP": "dp_experts_cp",
    "_INTRA_PARTIAL_EXPERT_DATA_PARALLEL_GROUP": "dp_experts_shard",
    "_INTER_PARTIAL_EXPERT_DATA_PARALLEL_GROUP": "dp_experts_replica",
    "_TENSOR_AND_DATA_PARALLEL_GROUP": "dp_tp",
    "_TENSOR_AND_DATA_PARALLEL_GROUP_WITH_CP": "dp_tp_cp",
}


def named_groups() -> Iterator[tuple[str, Any]]:
    """This rank's groups. A name begins with the axis that the group's time counts in."""
    for variable, name in _NAMES.items():
        for module in _MODULES:
            value = getattr(sys.modules.get(module), "__dict__", {}).get(variable)
            if isinstance(value, list):
                yield from ((f"{name}{place}", group) for place, group in enumerate(value))
            elif value is not None:
                yield name, value
