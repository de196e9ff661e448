"""Which placements of the layers a stack can spell, and the arguments that spell each."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, Iterator, Mapping, Sequence

from mindspeed_perf.stacks.configuration import known_flags as known
from mindspeed_perf.stacks.configuration import placing
from mindspeed_perf.stacks.configuration.choices import Placement, Recomputation, RecomputeMethod, Refusal
from mindspeed_perf.stacks.configuration.known_flags import is_before, stack_has
from mindspeed_perf.stacks.configuration.layout_text import write_layout
from mindspeed_perf.stacks.launch_options import LaunchOptions


class SplitKind(enum.Enum):
    #: Every position has as many layers.
    EVEN = enum.auto()
    #: The first and the last stage are free, the others are equal, and so are a stage's chunks.
    ENDS = enum.auto()
    #: Each position is free.
    ANY = enum.auto()


@dataclass(frozen=True)
class SplitRule:
    kind: SplitKind
    stages: int
    chunks: int
    #: The model's layers, without empty ones.
    layers: int
    #: Each position's number of layers is a multiple of this.
    multiple: int = 1
    #: The fewest layers in the first and in the last position. Any other has at least `multiple`.
    fewest_at_ends: int = 1
    #: Whether empty layers fill every position up to the fullest.
    fills_up: bool = False

    def placement(self, layers: Sequence[int]) -> Placement:
        """From the layers by position, which must follow this rule."""
        empty = tuple(max(layers) - count for count in layers) if self.fills_up else ()
        return Placement(self.stages, tuple(layers), empty if any(empty) else ())

    def placements(self) -> Iterator[Placement]:
        """All of them. Under `ANY` there are too many to list, unless the model is small."""
        if self.kind is SplitKind.EVEN:
            positions = self.stages * self.chunks
            return iter([self.placement([self.layers // positions] * positions)])
        return map(
            self.placement, self._ends() if self.kind is SplitKind.ENDS else self._any((), self.layers)
        )

    def _ends(self) -> Iterator[list[int]]:
        total, step, middle = self.layers // self.chunks, self.multiple, self.stages - 2
        for first in range(step, total, step):
            for each in range(step, (total - first - step) // middle + 1, step) if middle else (0,):
                yield [first, *[each] * middle, total - first - each * middle] * self.chunks

    def _any(self, start: tuple[int, ...], left: int) -> Iterator[tuple[int, ...]]:
        later = self.stages * self.chunks - len(start) - 1
        if not later:
            yield (*start, left)
            return
        most = left - (later - 1) * self.multiple - self.fewest_at_ends
        for count in range(self.multiple if start else self.fewest_at_ends, most + 1, self.multiple):
            yield from self._any((*start, count), left - count)


def split_rules(
    options: LaunchOptions, stages: int, chunks: int, recomputation: Recomputation
) -> list[SplitRule]:
    """The simplest first. Empty if the stack cannot cut this model so."""
    given = placing.recorded_placing(options)
    layers, step = placing.real_layers(given), layers_together(options, recomputation)
    if layers % step or (stages == 1 and chunks > 1):
        return []
    positions, rules = stages * chunks, []
    if layers % (positions * step) == 0:
        rules.append(SplitRule(SplitKind.EVEN, stages, chunks, layers, step, step))
    if stages == 1 or _is_hybrid(options):
        return rules
    if _can_size_ends(options, chunks) and layers % (chunks * step) == 0 and layers >= positions * step:
        rules.append(SplitRule(SplitKind.ENDS, stages, chunks, layers, step, step))
    if stack_has(options, known.LAYOUT) and layers >= (positions - 2) * step:
        rules.append(SplitRule(SplitKind.ANY, stages, chunks, layers, step, 0))
    elif options.is_mindspeed_llm and chunks == 1 and layers >= positions * step:
        if _keeps_layer_kinds(options, given):
            rules.append(SplitRule(SplitKind.ANY, stages, chunks, layers, step, step))
    elif _can_add_empty_layers(options) and layers >= positions * step:
        rules.append(SplitRule(SplitKind.ANY, stages, chunks, layers, step, step, fills_up=True))
    return rules


def default_placement(options: LaunchOptions, stages: int, chunks: int) -> Placement:
    """The even one."""
    layers = placing.real_layers(placing.recorded_placing(options))
    return placing.place(options, {known.LAYERS: layers}, stages, chunks)


def layers_together(options: LaunchOptions, recomputation: Recomputation) -> int:
    """A chunk must hold whole groups of this many layers. Another count passes the checks, then crashes."""
    return max(recomputation.layers, 1) if recomputation.method is RecomputeMethod.UNIFORM else 1


def placing_arguments(
    options: LaunchOptions, given: Mapping[str, Any], placement: Placement
) -> dict[str, Any]:
    """The simplest arguments that give the placement. `given` are the launch's."""
    layers = placing.real_layers(given)
    if sum(placement.layers) != layers or min(placement.layers) < 0:
        raise Refusal(f"The model has {layers} layers, but the split has {sum(placement.layers)}.")
    for spelling in _spellings(options, given, placement):
        wanted = {known.LAYERS: layers, **spelling}
        if known.LAYOUT not in wanted:
            wanted.update(_interleaving(options, given, wanted, placement))
        if known.DENSE_LAYERS in given:
            wanted[known.DENSE_LAYERS] = dense_layers_for(given, wanted)
        try:
            chunks = placing.chunks_of(wanted, placement.stages)
            if placing.place(options, wanted, placement.stages, chunks) == placement:
                return wanted
        except Refusal:
            continue
    counts = ", ".join(map(str, placement.layers))
    raise Refusal(f"This stack has no flags that split the layers as {counts} on {placement.stages} stages.")


def dense_layers_for(given: Mapping[str, Any], wanted: Mapping[str, Any]) -> int:
    """--first-k-dense-replace counts empty layers too. The value that keeps as many real layers dense."""
    before, after = placing.empty_layer_numbers(given), placing.empty_layer_numbers(wanted)
    dense = len(set(range(given[known.DENSE_LAYERS])) - before)
    real = [number for number in range(wanted[known.LAYERS]) if number not in after]
    if before == after or not 0 < dense <= len(real):
        return int(given[known.DENSE_LAYERS])
    return real[dense - 1] + 1


def _spellings(
    options: LaunchOptions, given: Mapping[str, Any], placement: Placement
) -> Iterator[dict[str, Any]]:
    """Arguments that may give the placement, the simplest first."""
    if any(placement.empty_layers):
        if _can_add_empty_layers(options):
            yield _with_empty_layers(placement)
        return
    if not _keeps_layer_kinds(options, given):
        return
    yield {}
    if _is_hybrid(options):
        return
    by_stage = placement.layers_by_stage
    counted = [name for name in (known.EMBEDDING_COUNTS, known.LOSS_COUNTS) if stack_has(options, name)]
    if options.is_mindspeed_llm:
        if placement.chunks == 1 and min(by_stage) > 0:
            yield {known.LAYER_LIST: ",".join(map(str, by_stage))}
        return
    if _can_size_ends(options, placement.chunks) and min(by_stage) > 0:
        first, last = {known.FIRST: by_stage[0]}, {known.LAST: by_stage[-1]}
        # Given both ends and no stage between them, 0.12 divides by zero.
        yield {**first, **last} if placement.stages > 2 else first
    if len(counted) == 2:
        yield from (dict.fromkeys(names, True) for names in (counted[:1], counted[1:], counted))
    if stack_has(options, known.LAYOUT):
        yield {known.LAYOUT: write_layout(placement, options.count("mtp_num_layers") or 0)}


def _with_empty_layers(placement: Placement) -> dict[str, Any]:
    """They end each chunk, so that `block` recomputes real layers."""
    numbers: list[int] = []
    end = 0
    for real, empty in zip(placement.layers, placement.empty_layers):
        end += real + empty
        numbers += range(end - empty, end)
    return {known.LAYERS: end, known.EMPTY_LAYERS: ",".join(map(str, numbers))}


def _interleaving(
    options: LaunchOptions, given: Mapping[str, Any], wanted: Mapping[str, Any], placement: Placement
) -> dict[str, int]:
    if placement.chunks == 1:
        return {}
    if known.FIRST in wanted or (known.CHUNKS in given and not options.is_mindspeed_llm):
        return {known.CHUNKS: placement.chunks}
    slots = wanted[known.LAYERS] + (known.EMBEDDING_COUNTS in wanted) + (known.LOSS_COUNTS in wanted)
    return {known.CHUNK_LAYERS: max(slots // len(placement.layers), 1)}


def _can_size_ends(options: LaunchOptions, chunks: int) -> bool:
    """MindSpeed-LLM takes the flags, but numbers its layers without them."""
    can_interleave = chunks == 1 or stack_has(options, known.CHUNKS)
    return stack_has(options, known.FIRST) and can_interleave and not options.is_mindspeed_llm


def _is_hybrid(options: LaunchOptions) -> bool:
    return any(map(options.arguments.get, ("is_hybrid_model", "hybrid_override_pattern")))


def _numbers_decide_kinds(options: LaunchOptions) -> bool:
    """Whether a layer's number decides what it is, other than by --first-k-dense-replace."""
    by_number = ("no_rope_freq", "interleave_sliding_window", "full_attention_interval", "cla_share_factor")
    mixes_experts = options.has_experts and options.arguments.get("moe_layer_freq") not in (None, 1, -1, "1")
    return mixes_experts or _is_hybrid(options) or any((options.count(name) or 0) > 1 for name in by_number)


def _can_add_empty_layers(options: LaunchOptions) -> bool:
    is_new_enough = options.is_mindspeed_llm or not is_before(options, (0, 8))
    return stack_has(options, known.EMPTY_LAYERS) and is_new_enough and not _numbers_decide_kinds(options)


def _keeps_layer_kinds(options: LaunchOptions, given: Mapping[str, Any]) -> bool:
    """Taking empty layers away gives the real ones other numbers."""
    return known.EMPTY_LAYERS not in given or not _numbers_decide_kinds(options)
