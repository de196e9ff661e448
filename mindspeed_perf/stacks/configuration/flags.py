"""The flags to add to a launch and to remove from it, for another configuration."""

from __future__ import annotations

from typing import Any, Collection, Mapping

from mindspeed_perf.schema.layout import Layout
from mindspeed_perf.stacks.configuration import known_flags as known
from mindspeed_perf.stacks.configuration import reading
from mindspeed_perf.stacks.configuration.checks import check
from mindspeed_perf.stacks.configuration.choices import Configuration, Overlap, RecomputeMethod
from mindspeed_perf.stacks.configuration.growing_batch import batch_size_varies
from mindspeed_perf.stacks.configuration.known_flags import flag
from mindspeed_perf.stacks.configuration.numbering import check_numbering
from mindspeed_perf.stacks.configuration.splits import placing_arguments
from mindspeed_perf.stacks.launch_options import FlagChange, LaunchOptions


def flags_for(
    options: LaunchOptions, layout: Layout, current: Configuration, target: Configuration
) -> FlagChange:
    """Raises `Refusal` if the stack cannot run the target. An added flag wins over the launch's own."""
    if target == current:
        return FlagChange()
    check(options, layout, current, target)
    given = launch_arguments(options, current)
    wanted = {**given, **_sizes(target), known.SHARDED_OPTIMIZER: target.distributed_optimizer}
    if target.placement != current.placement:
        wanted.update(dict.fromkeys(known.PLACING), **placing_arguments(options, given, target.placement))
    recounts = options.recomputes_by_stage and target.chunks != current.chunks
    if recounts or target.recomputation != current.recomputation:
        wanted.update(dict.fromkeys(known.RECOMPUTING), **_recomputing(options, target))
    if target.microbatch_group != reading.group_of(given, target.stages, target.chunks):
        wanted[known.GROUP] = target.microbatch_group
    if target.chunks > 1:
        wanted[known.NO_TRANSFER_OVERLAP] = Overlap.TRANSFERS not in target.overlaps
    for overlap in (current.overlaps ^ target.overlaps) - {Overlap.TRANSFERS}:
        wanted.update(dict.fromkeys(reading.OVERLAP_SWITCHES[overlap]))
        wanted[reading.overlap_switch(options, overlap)] = overlap in target.overlaps
    check_numbering(options, given, wanted, target)
    return difference(options, current, target, given, wanted)


def launch_arguments(options: LaunchOptions, current: Configuration) -> dict[str, Any]:
    return {**_sizes(current), **reading.recorded_arguments(options)}


def difference(
    options: LaunchOptions,
    current: Configuration,
    target: Configuration,
    given: Mapping[str, Any],
    wanted: Mapping[str, Any],
    apart_from: Collection[str] = (),
) -> FlagChange:
    """Between two sets of arguments, in which one that is not in use is missing or false."""
    added = [name for name, value in wanted.items() if value and value != given.get(name)]
    removed = [name for name in given if not wanted.get(name)]
    # A launch without the flag has one microbatch, whatever the other sizes are.
    may_be_unset = current.microbatches == 1 and not batch_size_varies(options)
    if may_be_unset and target.microbatches > 1 and known.GLOBAL_BATCH not in added:
        added.append(known.GLOBAL_BATCH)
    if known.SPREAD_INPUTS in given and wanted.get(known.GRANULARITY) != "full":
        removed.append(known.SPREAD_INPUTS)
    if given.get(known.GRANULARITY) == "selective" and wanted.get(known.GRANULARITY) != "selective":
        # Older runs do not say which of its two flags gave selective recomputation.
        by_switch = options.arguments.get(known.SELECTIVE)
        removed = [name for name in removed if not (by_switch and name == known.GRANULARITY)]
        if by_switch is not False:
            removed.append(known.SELECTIVE)
    added = [name for name in added if name not in apart_from]
    words = [[flag(name)] if wanted[name] is True else [flag(name), str(wanted[name])] for name in added]
    return FlagChange(tuple(word for pair in words for word in pair), tuple(map(flag, removed)))


def _sizes(configuration: Configuration) -> dict[str, Any]:
    return {
        known.STAGES: configuration.stages,
        known.MICRO_BATCH: configuration.micro_batch_size,
        known.GLOBAL_BATCH: configuration.global_batch_size,
    }


def _recomputing(options: LaunchOptions, target: Configuration) -> dict[str, Any]:
    method, layers = target.recomputation.method, target.recomputation.layers
    if method is RecomputeMethod.NONE:
        return {}
    if method is RecomputeMethod.SELECTIVE:
        return {known.GRANULARITY: "selective"}
    if method is RecomputeMethod.BLOCK and options.recomputes_by_stage:
        layers *= target.chunks
    return {known.GRANULARITY: "full", known.METHOD: method.value, known.RECOMPUTED: layers}
