"""Where a launch's arguments put the layers, by the stack's own rules."""

from __future__ import annotations

from typing import Any, Mapping

from mindspeed_perf.stacks.configuration import known_flags as known
from mindspeed_perf.stacks.configuration.choices import Placement, Refusal
from mindspeed_perf.stacks.configuration.known_flags import flag
from mindspeed_perf.stacks.configuration.layout_text import read_layout
from mindspeed_perf.stacks.launch_options import LaunchOptions

MOST_LAYERS = 1024
# These place the layers in ways that are not modelled.
_OTHER_PLACEMENTS = (
    *("standalone_embedding_stage", "pipeline_num_transformer_layers", "hybrid_layer_pattern"),
    *("automated_pipeline", "pipeline_model_parallel_split_rank", "encoder_pipeline_model_parallel_size"),
    "layerwise_disaggregated_training",
)
# A loop on megatron.core alone records the config's names.
_CONFIG_NAMES = {
    known.FIRST: "num_layers_in_first_pipeline_stage",
    known.LAST: "num_layers_in_last_pipeline_stage",
}


def other_placement(options: LaunchOptions) -> str | None:
    """The flag that places the layers, if it is one that is not modelled."""
    return next((flag(name) for name in _OTHER_PLACEMENTS if options.arguments.get(name)), None)


def recorded_placing(options: LaunchOptions) -> dict[str, Any]:
    """The arguments in use that place the layers."""
    if other := other_placement(options):
        raise Refusal(f"The job places its layers with {other}, which is not modelled.")
    arguments = options.arguments
    given = {
        name: arguments.get(name) or arguments.get(_CONFIG_NAMES.get(name, name)) for name in known.PLACING
    }
    if not options.is_mindspeed_llm:
        given[known.LAYER_LIST] = given[known.DENSE_LAYERS] = None
    for name in (known.LAYERS, known.DENSE_LAYERS, known.FIRST, known.LAST, known.CHUNKS, known.CHUNK_LAYERS):
        count = given[name]
        if not isinstance(count, int) or not 0 < count <= MOST_LAYERS:
            given[name] = None
    for name in (known.LAYER_LIST, known.EMPTY_LAYERS):
        if given[name]:
            given[name] = as_list_text(name, given[name])
    if given[known.LAYOUT]:
        # A stack may derive these from the layout.
        given.update(dict.fromkeys((known.FIRST, known.LAST, known.CHUNKS, known.CHUNK_LAYERS)))
    if not given[known.LAYERS]:
        raise Refusal(f"The run does not give the model's layers (--num-layers, up to {MOST_LAYERS:,}).")
    return {name: value for name, value in given.items() if value}


def as_list_text(name: str, value: Any) -> str:
    """One spelling for each list. Empty layers are a set."""
    numbers = listed_numbers(name, value)
    return ",".join(map(str, sorted(set(numbers)) if name == known.EMPTY_LAYERS else numbers))


def listed_numbers(name: str, value: Any) -> list[int]:
    entries = value if isinstance(value, (list, tuple)) else str(value).split(",")
    words = [str(entry).strip() for entry in entries]
    if not all(word.isdecimal() and len(word) < 6 for word in words):
        raise Refusal(f"{flag(name)} needs whole numbers with commas between them, not {value!r}.")
    return [int(word) for word in words]


def empty_layer_numbers(given: Mapping[str, Any]) -> set[int]:
    value = given.get(known.EMPTY_LAYERS)
    return set(listed_numbers(known.EMPTY_LAYERS, value)) if value else set()


def real_layers(given: Mapping[str, Any]) -> int:
    return int(given[known.LAYERS]) - len(empty_layer_numbers(given))


def chunks_of(given: Mapping[str, Any], stages: int) -> int:
    """As the two flags for interleaving say. A layout has its own count."""
    if not (size := given.get(known.CHUNK_LAYERS)):
        return int(given.get(known.CHUNKS, 1))
    slots = slots_of(given)
    if slots % (stages * size):
        raise Refusal(
            f"{flag(known.CHUNK_LAYERS)} {size} needs a multiple of {stages * size} layers on {stages} "
            f"stages, but there are {_described(given)}."
        )
    return int(slots // (stages * size))


def place(options: LaunchOptions, given: Mapping[str, Any], stages: int, chunks: int) -> Placement:
    total = given[known.LAYERS]
    if layout := given.get(known.LAYOUT):
        return read_layout(layout, stages, total, options.count("mtp_num_layers") or 0)
    empty = empty_layer_numbers(given)
    if known.LAYER_LIST in given and not empty:
        counts = _listed(given, stages)
    elif known.FIRST in given or known.LAST in given:
        counts = _with_ends(given, stages, chunks)
    else:
        counts = _even(given, stages, chunks)
    if not empty:
        return Placement(stages, tuple(counts))
    if max(empty) >= total:
        raise Refusal(f"{flag(known.EMPTY_LAYERS)} counts from 0, so it must be below --num-layers {total}.")
    starts = [sum(counts[:position]) for position in range(len(counts))]
    empties = [len(empty.intersection(range(start, start + n))) for start, n in zip(starts, counts)]
    return Placement(stages, tuple(n - gone for n, gone in zip(counts, empties)), tuple(empties))


def slots_of(given: Mapping[str, Any]) -> int:
    return int(given[known.LAYERS]) + (known.EMBEDDING_COUNTS in given) + (known.LOSS_COUNTS in given)


def _described(given: Mapping[str, Any]) -> str:
    counted = [flag(name) for name in (known.EMBEDDING_COUNTS, known.LOSS_COUNTS) if name in given]
    return f"{slots_of(given)} layers" + (f" (with {' and '.join(counted)})" if counted else "")


def _even(given: Mapping[str, Any], stages: int, chunks: int) -> list[int]:
    each, rest = divmod(slots_of(given), stages * chunks)
    if rest:
        parts = f"{flag(known.STAGES)} {stages}" + (f" with {flag(known.CHUNKS)} {chunks}" * (chunks > 1))
        raise Refusal(f"{parts} cannot divide {_described(given)} evenly.")
    counts = [each] * (stages * chunks)
    counts[0] -= known.EMBEDDING_COUNTS in given
    counts[-1] -= known.LOSS_COUNTS in given
    return counts


def _listed(given: Mapping[str, Any], stages: int) -> list[int]:
    counts = listed_numbers(known.LAYER_LIST, given[known.LAYER_LIST])
    if len(counts) != stages or sum(counts) != given[known.LAYERS]:
        raise Refusal(
            f"{flag(known.LAYER_LIST)} {given[known.LAYER_LIST]} needs one number for each of the {stages} "
            f"stages, and they must add up to {given[known.LAYERS]} layers."
        )
    return counts


def _with_ends(given: Mapping[str, Any], stages: int, chunks: int) -> list[int]:
    first, last = ([given[name]] if name in given else [] for name in (known.FIRST, known.LAST))
    flags = " and ".join(f"{flag(name)} {given[name]}" for name in (known.FIRST, known.LAST) if name in given)
    others, left = stages - len(first + last), given[known.LAYERS] - sum(first + last)
    if others < 0:
        raise Refusal(f"{flags} need a {flag(known.STAGES)} above 1.")
    if left < 0 or (left and not others):
        raise Refusal(f"With {flags}, the layers do not add up to the model's {given[known.LAYERS]}.")
    if others and not left:
        raise Refusal(f"With {flags}, no layer is left for the other stages.")
    if others and left % others:
        raise Refusal(
            f"With {flags}, {left} layers are left, which {others} other stages cannot share evenly."
        )
    by_stage = first + [left // max(others, 1)] * others + last
    if any(count % chunks for count in by_stage):
        counts = ", ".join(map(str, by_stage))
        raise Refusal(f"With {flags}, the stages have {counts} layers, which {chunks} chunks cannot divide.")
    return [count // chunks for count in by_stage] * chunks
