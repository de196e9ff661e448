"""The arguments with which a detail step cannot see everything, or must not run."""

from __future__ import annotations

from typing import Any, Mapping

from mindspeed_perf.schema.details import EXPERTS, LAYERS

_GRAPH_SWITCHES = ("enable_cuda_graph", "external_cuda_graph")
#: These run one microbatch's forward and another's backward together, by calling the layers' pieces.
FUSED_SCHEDULES = ("overlap_moe_expert_parallel_comm", "moe_fb_overlap")
# These fuse a collective with a matmul, or use a library or process groups of their own for it.
_HIDING_SWITCHES = {
    "tp": (
        *("tp_comm_overlap", "use_ascend_mc2", "use_mc2", "coc_fused_kernel", "moe_bmm_mc2"),
        *("tp_2d", "use_nd_matmul"),
    ),
    "ep": ("moe_enable_deepep", "moe_alltoall_mc2", "moe_bmm_mc2"),
}
# These use `batch_isend_irecv`, which torch_npu hands straight to HCCL.
_BATCHED_CP = ("adaptive_cp_algo", "hybrid_adaptive_cp_algo")


def graph_argument(arguments: Mapping[str, Any]) -> str | None:
    """The argument that turns CUDA graphs on. Megatron's graphs refuse hooks, and a replay runs no Python."""
    if arguments.get("cuda_graph_impl") not in (None, "none"):
        return "cuda_graph_impl"
    return next((name for name in _GRAPH_SWITCHES if arguments.get(name)), None)


def hidden_by(arguments: Mapping[str, Any]) -> dict[str, str]:
    """By what is hidden, the argument that hides it."""
    hidden = {axis: name for axis, names in _HIDING_SWITCHES.items() for name in names if arguments.get(name)}
    if arguments.get("moe_token_dispatcher_type") == "flex":
        hidden["ep"] = "moe_token_dispatcher_type"
    if arguments.get("context_parallel_algo") in _BATCHED_CP:
        hidden["cp"] = "context_parallel_algo"
    for name in FUSED_SCHEDULES:
        if arguments.get(name):
            hidden.update(dict.fromkeys(("tp", "cp", "ep", LAYERS, EXPERTS), name))
    return hidden
