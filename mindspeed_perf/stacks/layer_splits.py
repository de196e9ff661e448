"""How a job's layers lie on its stages, and which other splits and chunk counts its stack accepts."""

from __future__ import annotations

from typing import Iterator, NamedTuple

from mindspeed_perf.stacks.launch_options import FlagChange, LaunchOptions, flag_of

_FIRST, _LAST = "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"
_LIST = "num_layer_list"
_CHUNKS, _LAYERS_IN_A_CHUNK = "num_virtual_stages_per_pipeline_rank", "num_layers_per_virtual_pipeline_stage"
# These place layers in ways that neither kind of flag can be combined with.
_OTHER_PLACEMENTS = (
    "pipeline_model_parallel_layout",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
    "standalone_embedding_stage",
    "noop_layers",
    "pipeline_num_transformer_layers",
    "hybrid_layer_pattern",
)
# In these, interleaving needs more than two stages; later, only where transfers do not overlap.
_CANNOT_INTERLEAVE_TWO_STAGES = ("0.4.", "0.5.", "0.6.", "0.7.")
_MOST_LAYERS = 1024


class Split(NamedTuple):
    layers: tuple[int, ...]
    flags: FlagChange


def other_placement(options: LaunchOptions) -> str | None:
    """The flag that places the layers, if it is one that we cannot vary."""
    return next((flag_of(name) for name in _OTHER_PLACEMENTS if options.arguments.get(name)), None)


def layers_per_stage(options: LaunchOptions) -> tuple[int, ...] | None:
    total = options.count("num_layers")
    if total is None or total > _MOST_LAYERS or other_placement(options):
        return None
    if listed := options.arguments.get(_LIST):
        entries = listed if isinstance(listed, (list, tuple)) else str(listed).split(",")
        words = [str(entry).strip() for entry in entries]
        layers = [int(word) for word in words if word.isdecimal() and len(word) < 5]
    else:
        first, last = ([count] if count else [] for count in (options.count(_FIRST), options.count(_LAST)))
        other_stages = options.stages - len(first) - len(last)
        each = (total - sum(first + last)) // max(other_stages, 1)
        layers = first + [each] * other_stages + last
    adds_up = len(layers) == options.stages and sum(layers) == total and min(layers) > 0
    return tuple(layers) if adds_up else None


def layers_are_alike(options: LaunchOptions) -> bool:
    arguments = options.arguments
    mixed_experts = options.has_experts and (
        arguments.get("first_k_dense_replace") or arguments.get("moe_layer_freq") not in (None, 1, -1, "1")
    )
    recomputes_some = arguments.get("recompute_method") == "block"
    hybrid = arguments.get("is_hybrid_model") or arguments.get("hybrid_override_pattern")
    return not (mixed_experts or recomputes_some or hybrid)


def interleaving_flags(options: LaunchOptions, chunks: int, microbatches: int) -> FlagChange | None:
    """None if the stack would refuse that many chunks."""
    layers = layers_per_stage(options)
    if layers is None or layers[0] % chunks or microbatches % options.stages:
        return None
    if any(options.arguments.get(name) for name in (_LIST, _FIRST, _LAST)):
        return None
    megatron = str(options.versions.get("megatron"))
    if options.stages == 2 and megatron.startswith(_CANNOT_INTERLEAVE_TWO_STAGES):
        return None
    if options.count(_CHUNKS):
        return FlagChange((flag_of(_CHUNKS), str(chunks)))
    return FlagChange((flag_of(_LAYERS_IN_A_CHUNK), str(layers[0] // chunks)))


def accepted_splits(
    options: LaunchOptions, layers: tuple[int, ...], extra_layers: list[float], room: list[int]
) -> list[Split]:
    """`extra_layers` is each stage's other work, counted in layers. `room` guides a split that is free."""
    group = options.chunks * _recomputed_together(options)
    if any(count % group for count in layers):
        return []
    if options.is_mindspeed_llm:
        if options.chunks > 1:
            return []
        return list(_listed_splits(options, sum(layers), group, extra_layers, room))
    if _FIRST in options.accepts and (options.chunks == 1 or _CHUNKS in options.accepts):
        return list(_end_splits(options, sum(layers), group))
    return []


def _recomputed_together(options: LaunchOptions) -> int:
    """A chunk must hold whole groups of this many layers. Another count passes the checks, then crashes."""
    uniform = options.arguments.get("recompute_method") == "uniform"
    return (options.count("recompute_num_layers") or 1) if uniform else 1


def _end_splits(options: LaunchOptions, total: int, group: int) -> Iterator[Split]:
    """Megatron's flags size the two end stages, and the others share the rest."""
    middle_stages = options.stages - 2
    interleaving = (flag_of(_CHUNKS), str(options.chunks)) if options.chunks > 1 else ()
    remove = options.given_flags(_LAYERS_IN_A_CHUNK)
    if not middle_stages:
        # Given both ends and no stage between them, 0.12 divides by zero.
        remove += options.given_flags(_LAST)
    for first in range(group, total, group):
        for each in range(group, total // middle_stages + 1, group) if middle_stages else (0,):
            last = total - first - each * middle_stages
            if last > 0:
                last_flag = (flag_of(_LAST), str(last)) if middle_stages else ()
                add = (flag_of(_FIRST), str(first), *last_flag, *interleaving)
                yield Split((first, *[each] * middle_stages, last), FlagChange(add, remove))


def _listed_splits(
    options: LaunchOptions, total: int, group: int, extra_layers: list[float], room: list[int]
) -> Iterator[Split]:
    """Each group of layers goes to the lightest stage. Near ties go once early, once late."""
    for bias in (0.02, -0.02):
        layers = [group] * options.stages
        for _ in range(total // group - len(layers)):
            with_room = [stage for stage, count in enumerate(layers) if count + group <= room[stage]]
            loads = {stage: layers[stage] + extra_layers[stage] + bias * stage for stage in with_room}
            layers[min(loads, key=loads.__getitem__)] += group
        add = (flag_of(_LIST), ",".join(map(str, layers)))
        yield Split(tuple(layers), FlagChange(add, options.given_flags(_FIRST, _LAST)))
