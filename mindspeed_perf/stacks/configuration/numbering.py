"""Layers' numbers, which MindSpeed's empty layers shift, and on which the kind of a layer can depend."""

from __future__ import annotations

from typing import Any, Mapping

from mindspeed_perf.stacks.configuration import known_flags as known
from mindspeed_perf.stacks.configuration.choices import Configuration, RecomputeMethod, Refusal
from mindspeed_perf.stacks.configuration.known_flags import flag
from mindspeed_perf.stacks.configuration.placing import empty_layer_numbers
from mindspeed_perf.stacks.launch_options import LaunchOptions

_BY_NUMBER = (
    *("is_hybrid_model", "hybrid_override_pattern", "no_rope_freq", "window_attn_skip_freq"),
    *("linear_attention_freq", "interleave_sliding_window", "full_attention_interval", "n_hash_layers"),
    "index_topk_pattern",
)
_UNEVEN = (known.LAYER_LIST, known.LAYOUT, known.FIRST, known.LAST, known.EMBEDDING_COUNTS, known.LOSS_COUNTS)


def kinds_by_number(options: LaunchOptions) -> str | None:
    """The argument by which a layer's number decides its kind, other than --first-k-dense-replace."""
    if options.alternates_experts:
        return "moe_layer_freq"
    return next((name for name in _BY_NUMBER if options.arguments.get(name) not in (None, 0, -1)), None)


def dense_layers_for(given: Mapping[str, Any], wanted: Mapping[str, Any]) -> int:
    """--first-k-dense-replace counts empty layers too. The value that keeps as many real layers dense."""
    before, after = empty_layer_numbers(given), empty_layer_numbers(wanted)
    dense = len(set(range(given[known.DENSE_LAYERS])) - before)
    real = [number for number in range(wanted[known.LAYERS]) if number not in after]
    if before == after or not 0 < dense <= len(real):
        return int(given[known.DENSE_LAYERS])
    return real[dense - 1] + 1


def check_numbering(
    options: LaunchOptions, given: Mapping[str, Any], wanted: Mapping[str, Any], target: Configuration
) -> None:
    """Refuses arguments that would build another model than `given` did, or recompute other layers."""
    changed = {name for name in (*given, *wanted) if (given.get(name) or None) != (wanted.get(name) or None)}
    moves = changed.intersection((*known.PLACING, known.STAGES))
    if known.EMPTY_LAYERS in changed and (by_number := kinds_by_number(options)):
        raise Refusal(
            f"Cannot model other {flag(known.EMPTY_LAYERS)}. They renumber the layers, and with "
            f"{flag(by_number)} that makes another model."
        )
    if moves and options.is_mindspeed_llm:
        _check_mindspeed_llm(options, wanted, target)
    if moves or changed.intersection(known.RECOMPUTING):
        _check_block(options, wanted, target)


def _check_mindspeed_llm(options: LaunchOptions, wanted: Mapping[str, Any], target: Configuration) -> None:
    dense, layers = wanted.get(known.DENSE_LAYERS) or 0, wanted[known.LAYERS]
    if target.stages > 1 and dense >= layers // target.stages > 0:
        raise Refusal(f"{flag(known.DENSE_LAYERS)} {dense} must be below an even stage's number of layers.")
    if not (uneven := next(filter(wanted.get, _UNEVEN), None)):
        return
    if uneven == known.LAYER_LIST and target.stages == 1:
        raise Refusal(f"{flag(uneven)} needs a {flag(known.STAGES)} above 1.")
    # It chooses each layer's kind by the number that the layer would have in an even split.
    leaves_first_chunk = dense > min(target.placement.layers[0], layers // len(target.placement.layers))
    if name := kinds_by_number(options) or (leaves_first_chunk and known.DENSE_LAYERS):
        raise Refusal(
            f"Cannot model this {flag(uneven)}: the stack would apply {flag(name)} to other layers."
        )


def _check_block(options: LaunchOptions, wanted: Mapping[str, Any], target: Configuration) -> None:
    if target.recomputation.method is not RecomputeMethod.BLOCK:
        return
    if options.recomputes_by_stage and wanted[known.RECOMPUTED] % target.chunks:
        raise Refusal(
            f"With --enable-recompute-layers-per-pp-rank, only a {flag(known.RECOMPUTED)} that is a "
            f"multiple of the {target.chunks} chunks is modelled."
        )
    empty, start = empty_layer_numbers(wanted), 0
    for real, others in zip(target.placement.layers, target.placement.empty_layers):
        if empty.intersection(range(start, start + target.recomputation.whole_layers(real))):
            raise Refusal(
                f"Cannot model {flag(known.METHOD)} block where it counts an empty layer in place of a real "
                f"one. Put the {flag(known.EMPTY_LAYERS)} at the ends of their chunks."
            )
        start += real + others
