"""Flags that a plan leaves alone, and what each needs of the settings that a plan changes."""

from __future__ import annotations

from typing import Callable, Iterator

from mindspeed_perf.stacks.configuration import known_flags as known
from mindspeed_perf.stacks.configuration.choices import Configuration, Overlap, RecomputeMethod
from mindspeed_perf.stacks.configuration.known_flags import flag
from mindspeed_perf.stacks.detail_limits import graph_argument
from mindspeed_perf.stacks.launch_options import LaunchOptions

_FULL = (RecomputeMethod.UNIFORM, RecomputeMethod.BLOCK)
# The arguments, what they need in words, and whether a configuration has it.
_NEEDS: tuple[tuple[str, str, Callable[[Configuration], bool]], ...] = (
    (
        "use_torch_fsdp2 cpu_offloading hybrid_context_parallel use_global_aux_loss",
        f"{flag(known.STAGES)} 1",
        lambda target: target.stages == 1,
    ),
    ("defer_embedding_wgrad_compute", f"a {flag(known.STAGES)} above 1", lambda target: target.stages > 1),
    ("overlap_param_gather_with_optimizer_step", "interleaving", lambda target: target.chunks > 1),
    (
        "overlap_param_gather_with_optimizer_step reset_bucket_group_order",
        flag(known.PARAMETER_OVERLAP),
        lambda target: Overlap.PARAMETERS in target.overlaps,
    ),
    (
        "overlap_p2p_comm_warmup_flush",
        "interleaving with overlapped transfers",
        lambda target: Overlap.TRANSFERS in target.overlaps,
    ),
    (
        "fp8_param_gather fp4_param_gather use_precision_aware_optimizer use_megatron_fsdp use_custom_fsdp "
        "swap_optimizer enable_expert_placement enable_elastic_training",
        flag(known.SHARDED_OPTIMIZER),
        lambda target: target.distributed_optimizer,
    ),
    (
        "use_torch_fsdp2 use_layer_wise_distributed_optimizer",
        f"a launch without {flag(known.SHARDED_OPTIMIZER)}",
        lambda target: not target.distributed_optimizer,
    ),
    (
        "cpu_offloading",
        "a launch without recomputation",
        lambda target: target.recomputation.method is RecomputeMethod.NONE,
    ),
    (
        "moe_layer_recompute moe_shortcut_connection",
        f"a launch without {flag(known.GRANULARITY)} full",
        lambda target: target.recomputation.method not in _FULL,
    ),
)
# With these, the flags for recomputation have another meaning.
_OWN_RECOMPUTATION = ("swap_attention", "adaptive_memory_optimization", "adaptive_recompute_device_swap")
# These tie some layers to a stage, or to each other.
_TIED_LAYERS = ("moe_num_hash_layers", "share_kvstates", "wide_residual")


def unmet_needs(options: LaunchOptions, current: Configuration, target: Configuration) -> Iterator[str]:
    arguments = options.arguments
    for names, need, is_met in _NEEDS:
        if not is_met(target):
            yield from (
                f"The job's {flag(name)} needs {need}." for name in names.split() if arguments.get(name)
            )
    if target.stages > 1 and arguments.get("ckpt_format") == "torch_dcp":
        yield f"The job's --ckpt-format torch_dcp needs {flag(known.STAGES)} 1."
    if target.distributed_optimizer and "muon" in str(arguments.get("optimizer")):
        yield f"Cannot model {flag(known.SHARDED_OPTIMIZER)} with the Muon optimizer."
    without_gloo = False in (
        arguments.get("use_gloo_process_groups"),
        arguments.get("enable_gloo_process_groups"),
    )
    if target.distributed_optimizer and without_gloo and arguments.get("ckpt_format") == "torch":
        yield f"{flag(known.SHARDED_OPTIMIZER)} needs Gloo groups to save with --ckpt-format torch."
    if Overlap.PARAMETERS in target.overlaps and arguments.get("save_params_interval"):
        yield f"The job's --save-params-interval needs a launch without {flag(known.PARAMETER_OVERLAP)}."
    if Overlap.EXPERT in target.overlaps and arguments.get(known.EXPERT_OVERLAP):
        yield from _of_expert_overlap(options, current, target)
    if target.recomputation != current.recomputation:
        graphs = None if target.recomputation.method is RecomputeMethod.NONE else graph_argument(arguments)
        if other := graphs or next((name for name in _OWN_RECOMPUTATION if arguments.get(name)), None):
            yield f"Cannot model another recomputation in a job with {flag(other)}."
    if target.placement != current.placement and (tied := next(filter(arguments.get, _TIED_LAYERS), None)):
        yield f"Cannot model another split of the layers in a job with {flag(tied)}."


def _of_expert_overlap(
    options: LaunchOptions, current: Configuration, target: Configuration
) -> Iterator[str]:
    """Megatron 0.21 allows more than 0.17, under conditions. We keep to what both accept."""
    switch = flag(known.EXPERT_OVERLAP)
    if target.stages > 1 and target.chunks == 1:
        yield f"In a pipeline, the job's {switch} needs interleaving."
    if target.stages == 1 < current.stages and options.count("mtp_num_layers"):
        yield f"With --mtp-num-layers, the job's {switch} needs a {flag(known.STAGES)} above 1."
    if target.recomputation.method in _FULL and current.recomputation.method not in _FULL:
        yield f"Cannot model {flag(known.GRANULARITY)} full in a job with {switch}."
