"""The rules that a stack has for a configuration, whichever flags spell it."""

from __future__ import annotations

from mindspeed_perf.schema.layout import Layout
from mindspeed_perf.stacks.configuration import known_flags as known
from mindspeed_perf.stacks.configuration.choices import Configuration, Overlap, Refusal
from mindspeed_perf.stacks.configuration.known_flags import flag, is_before, stack_has
from mindspeed_perf.stacks.configuration.splits import layers_together
from mindspeed_perf.stacks.launch_options import LaunchOptions


def check(options: LaunchOptions, layout: Layout, current: Configuration, target: Configuration) -> None:
    """Raises `Refusal` for the first rule that the target breaks."""
    together = target.dp_size * target.micro_batch_size
    if together < 1 or target.global_batch_size % together or target.microbatches < 1:
        raise Refusal(
            f"--global-batch-size {target.global_batch_size} must be a multiple of --micro-batch-size "
            f"{target.micro_batch_size} times the {target.dp_size} data-parallel replicas."
        )
    if target.dp_size * layout.cp_size % layout.ep_size and target.dp_size != current.dp_size:
        raise Refusal(f"--expert-model-parallel-size {layout.ep_size} does not divide a stage's devices.")
    if target.chunks > 1:
        has_overlap = Overlap.TRANSFERS in target.overlaps and not is_before(options, (0, 8))
        if target.stages < (2 if has_overlap else 3):
            raise Refusal(f"Interleaving needs a larger {flag(known.STAGES)}.")
        group = target.microbatch_group or target.stages
        if (
            not target.stages <= group <= target.microbatches
            or 0 < target.microbatches % group < target.stages
        ):
            raise Refusal(f"Interleaving cannot run {target.microbatches} microbatches in groups of {group}.")
    elif Overlap.TRANSFERS in target.overlaps:
        raise Refusal("Transfers between stages overlap only with interleaving.")
    if target.microbatch_group and not stack_has(options, known.GROUP):
        raise Refusal(f"This stack has no {flag(known.GROUP)}.")
    if any(count % layers_together(options, target.recomputation) for count in target.placement.layers):
        raise Refusal("With --recompute-method uniform, --recompute-num-layers must divide every chunk.")
    if Overlap.PARAMETERS in target.overlaps and not (
        Overlap.GRADIENTS in target.overlaps and target.distributed_optimizer
    ):
        raise Refusal("--overlap-param-gather needs --overlap-grad-reduce and --use-distributed-optimizer.")
