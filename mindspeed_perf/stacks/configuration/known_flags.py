"""The arguments that a plan can change, by Megatron's names, and which stacks have them."""

from __future__ import annotations

import re

from mindspeed_perf.stacks.launch_options import LaunchOptions, flag_of

LAYERS, STAGES = "num_layers", "pipeline_model_parallel_size"
FIRST, LAST = "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"
EMBEDDING_COUNTS = "account_for_embedding_in_pipeline_split"
LOSS_COUNTS = "account_for_loss_in_pipeline_split"
LAYOUT, LAYER_LIST, EMPTY_LAYERS = "pipeline_model_parallel_layout", "num_layer_list", "noop_layers"
DENSE_LAYERS = "first_k_dense_replace"
CHUNKS, CHUNK_LAYERS = "num_virtual_stages_per_pipeline_rank", "num_layers_per_virtual_pipeline_stage"
GROUP = "microbatch_group_size_per_vp_stage"
GRANULARITY, METHOD, RECOMPUTED = "recompute_granularity", "recompute_method", "recompute_num_layers"
#: Megatron replaces this with the granularity "selective", and then deletes it from its arguments.
SELECTIVE = "recompute_activations"
#: Only with full recomputation.
SPREAD_INPUTS = "distribute_saved_activations"
MICRO_BATCH, GLOBAL_BATCH = "micro_batch_size", "global_batch_size"
SHARDED_OPTIMIZER = "use_distributed_optimizer"
GRADIENT_OVERLAP, PARAMETER_OVERLAP = "overlap_grad_reduce", "overlap_param_gather"
NO_TRANSFER_OVERLAP = "no_overlap_p2p_communication"
EXPERT_OVERLAP = "overlap_moe_expert_parallel_comm"
_MC2, _ALL_TO_ALL_OVERLAP = "use_ascend_mc2", "moe_alltoall_overlap_comm"
#: Megatron's switch, then MindSpeed's.
TENSOR_OVERLAPS, EXPERT_OVERLAPS = ("tp_comm_overlap", _MC2), (EXPERT_OVERLAP, _ALL_TO_ALL_OVERLAP)

SPLITTING = (FIRST, LAST, EMBEDDING_COUNTS, LOSS_COUNTS, LAYOUT, LAYER_LIST, EMPTY_LAYERS)
PLACING = (LAYERS, DENSE_LAYERS, *SPLITTING, CHUNKS, CHUNK_LAYERS)
RECOMPUTING = (GRANULARITY, METHOD, RECOMPUTED)

# The first Megatron release with each argument.
_SINCE = {
    **dict.fromkeys((FIRST, LAST), (0, 9)),
    GROUP: (0, 10),
    **dict.fromkeys((CHUNKS, EMBEDDING_COUNTS, LOSS_COUNTS), (0, 11)),
    LAYOUT: (0, 13),
}


def flag(argument: str) -> str:
    return "--microbatch-group-size-per-virtual-pipeline-stage" if argument == GROUP else flag_of(argument)


def megatron_release(options: LaunchOptions) -> tuple[int, int] | None:
    found = re.match(r"(\d{1,4})\.(\d{1,4})", str(options.versions.get("megatron")))
    return (int(found[1]), int(found[2])) if found else None


def is_before(options: LaunchOptions, release: tuple[int, int]) -> bool:
    """False if the run does not name its Megatron release."""
    return (megatron_release(options) or release) < release


def stack_has(options: LaunchOptions, argument: str) -> bool:
    if argument in (LAYER_LIST, DENSE_LAYERS):
        return options.is_mindspeed_llm
    if options.arguments.get(argument):
        return True
    is_known = argument in options.accepts or argument in options.arguments
    if argument == EMPTY_LAYERS:
        return (is_known or options.is_mindspeed_llm) and not is_before(options, (0, 8))
    if argument in (*TENSOR_OVERLAPS, *EXPERT_OVERLAPS):
        return options.is_mindspeed == (argument in (_MC2, _ALL_TO_ALL_OVERLAP))
    if argument == LAYOUT and options.is_mindspeed:
        # MindSpeed has added it to Megatron 0.12 since its releases are named by the year.
        release = options.versions.get("mindspeed_llm") or options.versions.get("mindspeed")
        return is_known and not str(release).startswith(("1.", "2."))
    if argument not in _SINCE:
        return True
    # Not every run says which arguments its stack knows, and the oldest never name the microbatch group.
    by_release = megatron_release(options) is not None and (argument == GROUP or not options.accepts)
    return (is_known or by_release) and not is_before(options, _SINCE[argument])
