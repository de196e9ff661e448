"""The flags with which each stack runs communication beside compute, where a launch lacks and accepts them.

A stack records each switch that it has, on or off. So False means that a flag exists and is not in use.
"""

from __future__ import annotations

from mindspeed_perf.stacks.detail_limits import graph_argument
from mindspeed_perf.stacks.launch_options import FlagChange, LaunchOptions, flag_of

_GRADIENTS, _PARAMETERS = "overlap_grad_reduce", "overlap_param_gather"
_NO_P2P_OVERLAP_FLAG = "--no-overlap-p2p-communication"
# FSDP schedules its own collectives. With the last, the overlap depends on Transformer Engine's version.
_OWN_GRADIENT_SYNC = ("use_torch_fsdp2", "use_custom_fsdp", "use_megatron_fsdp", "delay_wgrad_compute")
_NOT_WITH_MC2 = (
    *("num_experts", "use_ascend_coc", "unaligned_linear", "use_pipe_experts", "use_nanopipe"),
    *("tp_2d", "use_nd_matmul", "lora_target_modules"),
)
_VARYING_SHAPES = ("variable_seq_lengths", "no_pad_to_seq_lengths", "sft", "hybrid_context_parallel")
_NOT_WITH_ALL_TO_ALL_OVERLAP = ("use_ascend_mc2", "moe_tp_extend_ep", "moe_fb_overlap", "moe_alltoall_mc2")
_NOT_WITH_EXPERT_OVERLAP = (
    *("recompute_granularity", "recompute_method", "recompute_num_layers", "moe_layer_recompute"),
    *("moe_shared_expert_overlap", "mtp_num_layers", "use_legacy_models", *_OWN_GRADIENT_SYNC),
)


def overlap_flags(options: LaunchOptions, axis: str) -> FlagChange:
    """For "dp", "pp", "tp", "cp" or "ep". Empty if there is none. CP's ring is overlapped from the start."""
    if axis == "pp":
        # Megatron turns the overlap off by itself without interleaving.
        is_turned_off = options.chunks > 1 and _lacks(options, "overlap_p2p_comm")
        return FlagChange(remove=(_NO_P2P_OVERLAP_FLAG,) if is_turned_off else ())
    switches = {"dp": _for_replicas, "tp": _for_tensors, "ep": _for_experts}.get(axis)
    return FlagChange(tuple(map(flag_of, switches(options))) if switches else ())


def _lacks(options: LaunchOptions, switch: str) -> bool:
    return options.arguments.get(switch) is False


def _uses(options: LaunchOptions, *arguments: str) -> bool:
    return any(map(options.arguments.get, arguments))


def _for_replicas(options: LaunchOptions) -> list[str]:
    if _uses(options, *_OWN_GRADIENT_SYNC) or options.arguments.get("optimizer") == "muon":
        return []
    switches = [_GRADIENTS] if _lacks(options, _GRADIENTS) else []
    is_legacy = _uses(options, "use_legacy_models") or _lacks(options, "use_mcore_models")
    # Releases that have both switches ignore the older one.
    is_legacy &= not _lacks(options, "use_legacy_models")
    can_gather = _uses(options, "use_distributed_optimizer") and not is_legacy
    if can_gather and _lacks(options, _PARAMETERS) and _GRADIENTS in options.arguments:
        switches.append(_PARAMETERS)
    return switches


def _for_tensors(options: LaunchOptions) -> list[str]:
    if not _uses(options, "sequence_parallel"):
        return []
    if options.is_mindspeed:
        switch, is_possible = "use_ascend_mc2", not _uses(options, *_NOT_WITH_MC2)
    else:
        has_engine = options.arguments.get("transformer_impl") == "transformer_engine"
        switch, is_possible = "tp_comm_overlap", has_engine and not _uses(options, *_VARYING_SHAPES)
    return [switch] if is_possible and _lacks(options, switch) else []


def _for_experts(options: LaunchOptions) -> list[str]:
    if options.arguments.get("moe_token_dispatcher_type") != "alltoall":
        return []
    if options.is_mindspeed:
        switch = "moe_alltoall_overlap_comm"
        is_possible = _uses(options, "moe_grouped_gemm") and not _uses(options, *_NOT_WITH_ALL_TO_ALL_OVERLAP)
    else:
        switch = "overlap_moe_expert_parallel_comm"
        is_possible = (
            (options.stages == 1 or options.chunks > 1)
            and _uses(options, "bf16", "fp16")
            and not _uses(options, *_NOT_WITH_EXPERT_OVERLAP)
            and graph_argument(options.arguments) is None
        )
    return [switch] if is_possible and _lacks(options, switch) else []
