"""The configuration of a recorded launch."""

from __future__ import annotations

import math
from typing import Any, Mapping

from mindspeed_perf.schema.layout import Layout
from mindspeed_perf.stacks.configuration import known_flags as known
from mindspeed_perf.stacks.configuration.choices import (
    Configuration,
    Overlap,
    Recomputation,
    RecomputeMethod,
    Refusal,
)
from mindspeed_perf.stacks.configuration.placing import place, recorded_placing
from mindspeed_perf.stacks.launch_options import LaunchOptions

#: Megatron's, then MindSpeed's if it has its own.
OVERLAP_SWITCHES = {
    Overlap.GRADIENTS: (known.GRADIENT_OVERLAP,),
    Overlap.PARAMETERS: (known.PARAMETER_OVERLAP,),
    Overlap.TENSOR: known.TENSOR_OVERLAPS,
    Overlap.EXPERT: known.EXPERT_OVERLAPS,
}
_SWITCHES = (
    *(known.SHARDED_OPTIMIZER, known.SPREAD_INPUTS, known.NO_TRANSFER_OVERLAP),
    *(name for names in OVERLAP_SWITCHES.values() for name in names),
)


def read_configuration(
    options: LaunchOptions,
    layout: Layout,
    global_batch_size: int | None = None,
    microbatches: int | None = None,
) -> Configuration:
    """The last two are what the steps showed. They win over the arguments."""
    given = recorded_arguments(options)
    placement = place(options, given, options.stages, options.chunks)
    if placement.chunks != options.chunks:
        raise Refusal(f"The recorded arguments do not give the {options.chunks} chunks that the job ran.")
    micro_batch = options.micro_batch_size
    if not micro_batch and microbatches:
        samples = global_batch_size or options.count(known.GLOBAL_BATCH) or 0
        micro_batch = samples // (microbatches * layout.dp_size)
    micro_batch = micro_batch or 1
    together = micro_batch * layout.dp_size
    samples = (microbatches or 0) * together or global_batch_size or options.count(known.GLOBAL_BATCH) or 0
    if samples < together:
        raise Refusal("The run does not say how many microbatches a step has (--global-batch-size).")
    return Configuration(
        placement,
        layout.dp_size,
        micro_batch,
        samples // together * together,
        recomputation_of(options, given, placement.chunks),
        known.SHARDED_OPTIMIZER in given,
        overlaps_of(given, placement.chunks),
        group_of(given, placement.stages, placement.chunks),
    )


def recorded_arguments(options: LaunchOptions) -> dict[str, Any]:
    """Of the arguments that a plan can change, those in use. The sizes of pipeline and batch are apart."""
    given = recorded_placing(options)
    given.update({name: True for name in _SWITCHES if options.arguments.get(name)})
    given.update({name: options.count(name) for name in (known.GROUP, known.RECOMPUTED)})
    given.update({name: options.arguments.get(name) for name in (known.GRANULARITY, known.METHOD)})
    # Without interleaving Megatron turns the overlap off by itself.
    if options.chunks > 1 and options.arguments.get("overlap_p2p_comm") is False:
        given[known.NO_TRANSFER_OVERLAP] = True
    return {name: value for name, value in given.items() if value}


def recomputation_of(options: LaunchOptions, given: Mapping[str, Any], chunks: int) -> Recomputation:
    granularity, layers = given.get(known.GRANULARITY), given.get(known.RECOMPUTED, 1)
    if granularity != "full":
        return Recomputation(RecomputeMethod.SELECTIVE if granularity else RecomputeMethod.NONE)
    if given.get(known.METHOD) != "block":
        return Recomputation(RecomputeMethod.UNIFORM, layers)
    return Recomputation(
        RecomputeMethod.BLOCK, math.ceil(layers / chunks) if options.recomputes_by_stage else layers
    )


def overlap_switch(options: LaunchOptions, overlap: Overlap) -> str:
    return OVERLAP_SWITCHES[overlap][-1 if options.is_mindspeed else 0]


def overlaps_of(given: Mapping[str, Any], chunks: int) -> frozenset[Overlap]:
    overlaps = {overlap for overlap, names in OVERLAP_SWITCHES.items() if any(map(given.get, names))}
    if chunks > 1 and known.NO_TRANSFER_OVERLAP not in given:
        overlaps.add(Overlap.TRANSFERS)
    return frozenset(overlaps)


def group_of(given: Mapping[str, Any], stages: int, chunks: int) -> int | None:
    group: int | None = given.get(known.GROUP)
    return group if chunks > 1 and group != stages else None
