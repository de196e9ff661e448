"""Megatron's flags as a user types them, read into arguments."""

from __future__ import annotations

import difflib
from typing import Any, Sequence

from mindspeed_perf.stacks.configuration import known_flags as known
from mindspeed_perf.stacks.configuration import placing
from mindspeed_perf.stacks.configuration.choices import Refusal
from mindspeed_perf.stacks.configuration.known_flags import flag, stack_has
from mindspeed_perf.stacks.launch_options import LaunchOptions

_COUNTS = (
    *(known.STAGES, known.LAYERS, known.DENSE_LAYERS, known.FIRST, known.LAST, known.CHUNKS),
    *(known.CHUNK_LAYERS, known.GROUP, known.RECOMPUTED, known.MICRO_BATCH, known.GLOBAL_BATCH),
)
_LISTS = (known.LAYER_LIST, known.EMPTY_LAYERS)
_CHOICES = {known.GRANULARITY: ("full", "selective"), known.METHOD: ("uniform", "block")}
_SWITCHES = (
    *(known.EMBEDDING_COUNTS, known.LOSS_COUNTS, known.SELECTIVE, known.SHARDED_OPTIMIZER),
    *(known.GRADIENT_OVERLAP, known.PARAMETER_OVERLAP, known.NO_TRANSFER_OVERLAP),
    *(*known.TENSOR_OVERLAPS, *known.EXPERT_OVERLAPS),
)
_MODELLED = {flag(name): name for name in (*_COUNTS, *_LISTS, *_CHOICES, *_SWITCHES, known.LAYOUT)}
# What Megatron works out from those flags and the number of devices.
_DERIVED = (
    *("virtual_pipeline_model_parallel_size", "transformer_pipeline_model_parallel_size", "overlap_p2p_comm"),
    *("align_param_gather", "data_parallel_size", "world_size", "inprocess_active_world_size"),
)
# Megatron prints these among its arguments, but has no such flags.
_NO_SUCH_FLAG = {
    "--data-parallel-size": f"the number of devices and {flag(known.STAGES)}",
    "--virtual-pipeline-model-parallel-size": flag(known.CHUNK_LAYERS),
}


def belongs_to_a_configuration(argument: str) -> bool:
    return argument in _DERIVED or argument in _MODELLED.values()


def read_words(options: LaunchOptions, sizes: dict[str, int], words: Sequence[str]) -> dict[str, Any]:
    """The last of a repeated flag wins. Another flag is accepted if it says what the run recorded."""
    typed, others = {}, {}
    for word, values in _grouped(words):
        if word in _NO_SUCH_FLAG:
            raise Refusal(f"Megatron has no {word}. It follows from {_NO_SUCH_FLAG[word]}.")
        if word in _MODELLED:
            name = modelled_argument(options, word)
            typed[name] = _value(name, values)
        else:
            others[word] = values
    for word, values in others.items():
        if not _is_as_recorded({**options.arguments, **sizes}, word, values):
            raise _not_modelled(options, word)
    return typed


def modelled_argument(options: LaunchOptions, word: str) -> str:
    if word not in _MODELLED:
        raise _not_modelled(options, word)
    if not stack_has(options, _MODELLED[word]):
        release = options.versions.get("mindspeed_llm") or options.versions.get("megatron")
        stack = "MindSpeed-LLM" if options.is_mindspeed_llm else "Megatron"
        raise Refusal(f"The job's stack{f' ({stack} {release})' if release else ''} has no {word}.")
    return _MODELLED[word]


def _grouped(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    groups: list[tuple[str, list[str]]] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            if len(name.split()) > 1:
                raise Refusal(f"{word!r} is a single word. Give the flags without quotes around them.")
            groups.append((name, [value] if equals else []))
        elif groups:
            groups[-1][1].append(word)
        else:
            raise Refusal(
                f"{word!r} is not a flag. Give only Megatron's flags, without the launcher and the script."
            )
    return groups


def _value(name: str, values: list[str]) -> Any:
    if name in _SWITCHES:
        if values:
            raise Refusal(f"{flag(name)} takes no value, but {values[0]!r} follows it.")
        return True
    if len(values) != 1 or not values[0]:
        raise Refusal(f"{flag(name)} needs one value" + (f", not {' '.join(values)!r}." if values else "."))
    value = values[0]
    if name in _LISTS:
        return placing.as_list_text(name, value)
    if name in _CHOICES and value not in _CHOICES[name]:
        raise Refusal(f"{flag(name)} must be {' or '.join(_CHOICES[name])}, not {value!r}.")
    if name not in _COUNTS:
        return value
    most = 10**8 if name in (known.MICRO_BATCH, known.GLOBAL_BATCH, known.GROUP) else placing.MOST_LAYERS
    if not (value.isdecimal() and len(value) < 10 and 0 < int(value) <= most):
        raise Refusal(f"{flag(name)} needs a whole number from 1 to {most:,}, not {value!r}.")
    return int(value)


def _argument_of(word: str) -> str:
    return word[2:].replace("-", "_")


def _is_as_recorded(recorded: dict[str, Any], word: str, values: list[str]) -> bool:
    name = _argument_of(word)
    value = recorded.get(name)
    if "_" in word:
        return False
    if not values:
        return value is True or (name.startswith("no_") and recorded.get(name[3:]) is False)
    if value is None or isinstance(value, bool):
        return False
    entries = value if isinstance(value, list) else [value]
    return len(entries) == len(values) and all(map(_is_same, entries, values))


def _is_same(recorded: Any, word: str) -> bool:
    try:
        return float(recorded) == float(word)
    except (TypeError, ValueError):
        return str(recorded) == word


def _not_modelled(options: LaunchOptions, word: str) -> Refusal:
    name = _argument_of(word)
    is_real = "_" not in word and (name in options.arguments or name in options.accepts)
    if name.endswith("_parallel_size") and name.startswith(("tensor_model", "context", "expert")):
        return Refusal(f"Cannot model a change of {word}: TP, CP and EP stay as recorded.")
    similar = [] if is_real else difflib.get_close_matches(word.replace("_", "-"), _MODELLED, 1, 0.85)
    return Refusal(f"Cannot model a change of {word}." + (f" Did you mean {similar[0]}?" if similar else ""))
