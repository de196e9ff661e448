"""A recorded launch with a user's flags laid over it."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

from mindspeed_perf.schema.layout import Layout
from mindspeed_perf.stacks.configuration import known_flags as known
from mindspeed_perf.stacks.configuration import placing, reading
from mindspeed_perf.stacks.configuration.checks import check
from mindspeed_perf.stacks.configuration.choices import Configuration, Placement, Refusal
from mindspeed_perf.stacks.configuration.flags import difference, launch_arguments
from mindspeed_perf.stacks.configuration.known_flags import flag, is_before, stack_has
from mindspeed_perf.stacks.configuration.numbering import check_numbering, dense_layers_for
from mindspeed_perf.stacks.configuration.words import modelled_argument, read_words
from mindspeed_perf.stacks.launch_options import FlagChange, LaunchOptions

_ENDS, _COUNTED = (known.FIRST, known.LAST), (known.EMBEDDING_COUNTS, known.LOSS_COUNTS)
_INTERLEAVING = (known.CHUNKS, known.CHUNK_LAYERS)
# No argument on the left goes with one on the right.
_CONFLICTS = (
    ((known.LAYOUT,), (*_ENDS, *_COUNTED, *_INTERLEAVING, known.LAYER_LIST, known.EMPTY_LAYERS)),
    ((known.LAYER_LIST,), (*_ENDS, *_COUNTED, *_INTERLEAVING, known.EMPTY_LAYERS)),
    ((known.EMPTY_LAYERS,), (*_ENDS, *_COUNTED)),
    (_ENDS, (*_COUNTED, known.CHUNK_LAYERS)),
    ((known.CHUNKS,), (known.CHUNK_LAYERS,)),
)


class WhatIf(NamedTuple):
    configuration: Configuration
    #: The words as they were typed, then any flags that they need.
    flags: FlagChange


def what_if(
    options: LaunchOptions,
    layout: Layout,
    current: Configuration,
    words: Sequence[str],
    devices: int | None = None,
    remove: Sequence[str] = (),
) -> WhatIf:
    """`remove` has flags to take out of the launch first, with or without their leading dashes."""
    given = launch_arguments(options, current)
    fixed_sizes = {
        "tensor_model_parallel_size": layout.tp_size,
        "context_parallel_size": layout.cp_size,
        "expert_model_parallel_size": layout.ep_size,
    }
    typed = read_words(options, fixed_sizes, words)
    if typed.pop(known.SELECTIVE, None):
        typed[known.GRANULARITY] = "selective"
    wanted = {**_without(options, given, remove), **typed}
    _settle_conflicts(options, current, typed, wanted)
    _settle_empty_layers(given, typed, wanted)
    _settle_recomputation(typed, wanted)
    is_moved = any(given.get(name) != wanted.get(name) for name in (*known.PLACING, known.STAGES))
    replicas = _replicas(layout, wanted[known.STAGES], devices)
    placement = _placement(options, typed, wanted) if is_moved else current.placement
    target = Configuration(
        placement,
        replicas,
        wanted[known.MICRO_BATCH],
        wanted[known.GLOBAL_BATCH],
        reading.recomputation_of(options, wanted, placement.chunks),
        known.SHARDED_OPTIMIZER in wanted,
        reading.overlaps_of(wanted, placement.chunks),
        reading.group_of(wanted, placement.stages, placement.chunks),
    )
    check(options, layout, current, target)
    check_numbering(options, given, wanted, target)
    add, removed = difference(options, current, target, given, wanted, apart_from=typed)
    return WhatIf(target, FlagChange((*words, *add), removed))


def _without(options: LaunchOptions, given: Mapping[str, Any], flags: Sequence[str]) -> dict[str, Any]:
    left = dict(given)
    for word in flags:
        name = modelled_argument(options, "--" + word.lstrip("-"))
        if name == known.SELECTIVE and given.get(known.GRANULARITY) == "selective":
            name = known.GRANULARITY
        if name not in given:
            raise Refusal(f"The job was not launched with {flag(name)}.")
        if name in (known.LAYERS, known.DENSE_LAYERS, known.MICRO_BATCH, known.GLOBAL_BATCH):
            raise Refusal(f"The job needs {flag(name)}.")
        for gone in known.RECOMPUTING if name in known.RECOMPUTING else (name,):
            left.pop(gone, None)
    return {known.STAGES: 1, **left}


def _settle_conflicts(
    options: LaunchOptions, current: Configuration, typed: Mapping[str, Any], wanted: dict[str, Any]
) -> None:
    """A typed flag takes the place of the recorded ones that cannot go with it."""
    was_interleaved = any(name in wanted for name in (*_INTERLEAVING, known.LAYOUT)) and current.chunks > 1
    for left, right in _CONFLICTS:
        for one, other in ((a, b) for a in left for b in right):
            if one in typed and other in typed:
                raise Refusal(f"{flag(one)} cannot be used with {flag(other)}.")
            if one in typed or other in typed:
                wanted.pop(other if one in typed else one, None)
    # Another split does not ask for another schedule.
    sets_chunks = any(name in wanted for name in (*_INTERLEAVING, known.LAYOUT, known.LAYER_LIST))
    if was_interleaved and not sets_chunks:
        if not stack_has(options, known.CHUNKS):
            raise Refusal(
                f"This split needs {flag(known.CHUNKS)} to interleave, which the job's stack lacks."
            )
        wanted[known.CHUNKS] = current.chunks


def _settle_empty_layers(given: Mapping[str, Any], typed: Mapping[str, Any], wanted: dict[str, Any]) -> None:
    """--num-layers and --first-k-dense-replace count empty layers, so they follow them."""
    layers = placing.real_layers(given)
    needed = {known.LAYERS: layers + len(placing.empty_layer_numbers(wanted))}
    if known.DENSE_LAYERS in given:
        needed[known.DENSE_LAYERS] = dense_layers_for(given, {**wanted, **needed})
    for name in (known.LAYERS, known.DENSE_LAYERS):
        if name in typed and typed[name] != needed.get(name):
            hint = f" It must be {needed[name]} here." if name in needed else ""
            raise Refusal(f"Cannot model {flag(name)} {typed[name]}: it makes another model.{hint}")
    wanted.update(needed)


def _settle_recomputation(typed: Mapping[str, Any], wanted: dict[str, Any]) -> None:
    details = (known.METHOD, known.RECOMPUTED)
    if wanted.get(known.GRANULARITY) == "full":
        if any(name in typed for name in known.RECOMPUTING) and not all(map(wanted.get, details)):
            raise Refusal(f"{flag(known.GRANULARITY)} full needs {' and '.join(map(flag, details))}.")
        return
    for name in details:
        if name in typed:
            raise Refusal(f"{flag(name)} needs {flag(known.GRANULARITY)} full.")
        if known.GRANULARITY in typed:
            wanted.pop(name, None)


def _replicas(layout: Layout, stages: int, devices: int | None) -> int:
    if devices is None:
        devices = layout.stages * layout.dp_size * layout.tp_size * layout.cp_size
    replica = stages * layout.tp_size * layout.cp_size
    if devices < replica or devices % replica:
        raise Refusal(
            f"The number of devices, {devices}, is not a multiple of the {replica} that one replica needs: "
            f"{flag(known.STAGES)} {stages}, with TP {layout.tp_size} and CP {layout.cp_size}."
        )
    return devices // replica


def _placement(options: LaunchOptions, typed: Mapping[str, Any], wanted: Mapping[str, Any]) -> Placement:
    stages = wanted[known.STAGES]
    try:
        placement = placing.place(options, wanted, stages, placing.chunks_of(wanted, stages))
    except Refusal as refusal:
        kept = [flag(name) for name in (*known.SPLITTING, *_INTERLEAVING) if name in wanted.keys() - typed]
        hint = f" The job's own launch has {' and '.join(kept)}." if kept else ""
        raise Refusal(f"{refusal}{hint}") from None
    _refuse_what_older_stacks_get_wrong(options, wanted, placement)
    return placement


def _refuse_what_older_stacks_get_wrong(
    options: LaunchOptions, wanted: Mapping[str, Any], placement: Placement
) -> None:
    first, last = map(flag, _ENDS)
    if is_before(options, (0, 13)):
        if placement.chunks == 1 and (name := next(filter(wanted.get, _INTERLEAVING), None)):
            raise Refusal(f"Cannot model {flag(name)} {wanted[name]}, which interleaves a single chunk.")
        if placement.stages == 2 and all(name in wanted for name in _ENDS):
            raise Refusal(f"With two stages, this release fails on {first} with {last}. Give only the first.")
    has_last_alone = known.LAST in wanted and known.FIRST not in wanted
    if is_before(options, (0, 14)) and placement.chunks > 1 and has_last_alone:
        raise Refusal(
            f"Cannot model {last} alone: with interleaving, this release gives several layers the same "
            f"number. Use {first} {placement.layers_by_stage[0]}{' too' * (placement.stages > 2)}."
        )
