"""The rules that a stack has for a configuration, whichever flags spell it."""

from __future__ import annotations

import dataclasses
from typing import Any, Iterator

from mindspeed_perf.schema.layout import Layout
from mindspeed_perf.stacks.communication_overlap import overlap_flags
from mindspeed_perf.stacks.configuration import known_flags as known
from mindspeed_perf.stacks.configuration import reading
from mindspeed_perf.stacks.configuration.choices import Configuration, Overlap, RecomputeMethod, Refusal
from mindspeed_perf.stacks.configuration.dependencies import unmet_needs
from mindspeed_perf.stacks.configuration.growing_batch import (
    RAMP,
    SCHEDULE,
    batch_size_varies,
    ramp_sizes,
    scheduled_sizes,
)
from mindspeed_perf.stacks.configuration.known_flags import flag, is_before, stack_has
from mindspeed_perf.stacks.configuration.splits import layers_together
from mindspeed_perf.stacks.launch_options import LaunchOptions

# The axis of each overlap, and what communication_overlap.py asks of a launch for it.
_OVERLAP_NEEDS = {
    Overlap.GRADIENTS: ("dp", "Megatron's own gradient sync, without FSDP, Muon or delayed weight gradients"),
    Overlap.PARAMETERS: ("dp", "a core model and Megatron's own gradient sync"),
    Overlap.TENSOR: (
        "tp",
        "TP, --sequence-parallel, and Transformer Engine with fixed shapes, or on MindSpeed a dense model",
    ),
    Overlap.EXPERT: (
        "ep",
        "EP with the alltoall dispatcher, and on Megatron 16 bits, no recomputation and interleaving in a "
        "pipeline, or on MindSpeed --moe-grouped-gemm",
    ),
}


def check(options: LaunchOptions, layout: Layout, current: Configuration, target: Configuration) -> None:
    """Raises `Refusal` for the first rule that the target breaks.

    The recorded launch ran, so a rule that it breaks in the same way is not one of this stack's.
    """
    for problem in _problems(options, layout, current, target):
        if problem not in _problems(options, layout, current, current):
            raise Refusal(problem)


def _problems(
    options: LaunchOptions, layout: Layout, current: Configuration, target: Configuration
) -> Iterator[str]:
    yield from _of_devices(options, layout, target)
    yield from _of_interleaving(options, target)
    yield from _of_batches(options, current, target)
    yield from _of_recomputation(options, target)
    yield from _of_overlaps(options, layout, current, target)
    yield from unmet_needs(options, current, target)


def _of_devices(options: LaunchOptions, layout: Layout, target: Configuration) -> Iterator[str]:
    devices = target.dp_size * layout.tp_size * layout.cp_size
    for_experts = layout.ep_size * (options.expert_tensor_shards or layout.tp_size)
    if devices % for_experts:
        yield (
            f"A stage would have {devices} devices, but --expert-model-parallel-size {layout.ep_size} and "
            f"the experts' tensor parallelism need a multiple of {for_experts}."
        )


def _of_interleaving(options: LaunchOptions, target: Configuration) -> Iterator[str]:
    overlaps = Overlap.TRANSFERS in target.overlaps
    if target.chunks == 1:
        if overlaps:
            yield "Transfers between stages overlap only with interleaving."
    elif target.stages == 1 or (target.stages == 2 and is_before(options, (0, 8))):
        yield f"Interleaving needs a {flag(known.STAGES)} above {target.stages}."
    elif target.stages == 2 and not overlaps and not options.is_mindspeed_llm:
        yield f"Two stages cannot be interleaved with {flag(known.NO_TRANSFER_OVERLAP)}."
    if target.microbatch_group and not stack_has(options, known.GROUP):
        yield f"The job's stack has no {flag(known.GROUP)}."


def _of_batches(options: LaunchOptions, current: Configuration, target: Configuration) -> Iterator[str]:
    arguments, micro_batch = options.arguments, target.micro_batch_size
    is_new = target.global_batch_size != current.global_batch_size
    yield from _of_one_batch(target, flag(known.GLOBAL_BATCH), target.global_batch_size, micro_batch)
    final = options.count(known.GLOBAL_BATCH) or target.global_batch_size
    # Both are recorded as the training sizes unless they were given.
    evaluated, at_once = options.count("eval_global_batch_size"), options.count("eval_micro_batch_size")
    if evaluated and (evaluated, at_once) != (final, current.micro_batch_size):
        size = target.global_batch_size if evaluated == final else evaluated
        at_once = at_once if at_once and at_once != current.micro_batch_size else micro_batch
        yield from _of_one_batch(target, "--eval-global-batch-size", size, at_once)
    if not batch_size_varies(options):
        return
    final = target.global_batch_size if is_new else final
    if arguments.get(SCHEDULE):
        if is_new:
            yield f"{flag(known.GLOBAL_BATCH)} cannot be used with {flag(SCHEDULE)}."
        name, sizes = SCHEDULE, scheduled_sizes(options)
    elif arguments.get(RAMP):
        name, sizes = RAMP, ramp_sizes(options, final)
        if not sizes:
            yield f"The steps of {flag(RAMP)} do not lead to {flag(known.GLOBAL_BATCH)} {final}."
    else:
        name, sizes = known.GLOBAL_BATCH, [final]
    # A job that resumes beyond the smaller sizes never runs them again.
    for size in sizes[-1:] if options.resumes_at_full_batch and not is_new else sizes:
        yield from _of_one_batch(target, f"{flag(name)}, at a batch of", size, micro_batch)


def _of_one_batch(target: Configuration, name: str, size: int, micro_batch: int) -> Iterator[str]:
    microbatches, rest = divmod(size, max(target.dp_size * micro_batch, 1))
    group = target.group_size
    if rest or min(microbatches, target.dp_size, micro_batch) < 1:
        yield (
            f"{name} {size} is not a multiple of {flag(known.MICRO_BATCH)} {micro_batch} times the "
            f"data-parallel size, {target.dp_size}."
        )
    elif target.chunks > 1 and not target.microbatch_group and microbatches % group:
        yield (
            f"{name} {size} gives {microbatches} microbatches, but interleaving needs a multiple of "
            f"{flag(known.STAGES)} {group}."
        )
    elif target.chunks > 1 and not target.stages <= group <= microbatches:
        yield f"{flag(known.GROUP)} must be from {target.stages} (stages) to {microbatches} (microbatches)."
    elif target.chunks > 1 and 0 < microbatches % group < target.stages:
        yield (
            f"{flag(known.GROUP)} {group} leaves {microbatches % group} of the {microbatches} microbatches "
            f"for the last group, which needs at least {target.stages}."
        )


def _of_recomputation(options: LaunchOptions, target: Configuration) -> Iterator[str]:
    method, layers = target.recomputation.method, target.recomputation.layers
    if method in (RecomputeMethod.UNIFORM, RecomputeMethod.BLOCK) and layers < 1:
        yield f"{flag(known.RECOMPUTED)} must be at least 1."
    if method is not RecomputeMethod.UNIFORM or layers == 1:
        return
    uniform = f"With {flag(known.METHOD)} uniform, {flag(known.RECOMPUTED)}"
    if options.count("mtp_num_layers") and not is_before(options, (0, 13)):
        yield f"{uniform} must be 1 in a model with --mtp-num-layers."
    placement, together = target.placement, layers_together(options, target.recomputation)
    empty = placement.empty_layers or [0] * len(placement.layers)
    for count in sorted({real + other for real, other in zip(placement.layers, empty)}):
        if count % together:
            yield f"{uniform} {layers} must divide the layers of every chunk, but one has {count}."


def _of_overlaps(
    options: LaunchOptions, layout: Layout, current: Configuration, target: Configuration
) -> Iterator[str]:
    if Overlap.PARAMETERS in target.overlaps:
        if Overlap.GRADIENTS not in target.overlaps:
            yield f"{flag(known.PARAMETER_OVERLAP)} needs {flag(known.GRADIENT_OVERLAP)}."
        if not target.distributed_optimizer:
            yield f"{flag(known.PARAMETER_OVERLAP)} needs {flag(known.SHARDED_OPTIMIZER)}."
    for overlap, (axis, needs) in _OVERLAP_NEEDS.items():
        if overlap in target.overlaps and overlap not in current.overlaps:
            switch = reading.overlap_switch(options, overlap)
            has_peers = axis == "dp" or layout.parallel_sizes[axis] > 1
            if not has_peers or flag(switch) not in overlap_flags(_as_launched(options, target), axis).add:
                yield f"Cannot model {flag(switch)} for this job. It needs {needs}."


def _as_launched(options: LaunchOptions, target: Configuration) -> LaunchOptions:
    """The options of the target, before it has any new overlap."""
    recomputes = target.recomputation.method is not RecomputeMethod.NONE
    changed: dict[str, Any] = {
        **dict.fromkeys(known.RECOMPUTING, recomputes),
        **dict.fromkeys((known.GRADIENT_OVERLAP, known.PARAMETER_OVERLAP), False),
        known.SHARDED_OPTIMIZER: target.distributed_optimizer,
    }
    arguments = {**options.arguments, **changed}
    return dataclasses.replace(options, arguments=arguments, stages=target.stages, chunks=target.chunks)
