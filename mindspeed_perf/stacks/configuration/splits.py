"""Which placements of the layers a stack can spell, and the arguments that spell each."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, Iterator, Mapping, Sequence

from mindspeed_perf.stacks.configuration import known_flags as known
from mindspeed_perf.stacks.configuration import placing
from mindspeed_perf.stacks.configuration.choices import Placement, Recomputation, RecomputeMethod, Refusal
from mindspeed_perf.stacks.configuration.known_flags import megatron_release, stack_has
from mindspeed_perf.stacks.configuration.layout_text import write_layout
from mindspeed_perf.stacks.configuration.numbering import dense_layers_for, kinds_by_number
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
    if stages == 1 or options.is_hybrid:
        return rules
    if _can_size_ends(options, chunks) and layers % (chunks * step) == 0 and layers >= positions * step:
        rules.append(SplitRule(SplitKind.ENDS, stages, chunks, layers, step, step))
    if _can_write_layout(options, given):
        if layers >= (positions - 2) * step:
            rules.append(SplitRule(SplitKind.ANY, stages, chunks, layers, step, 0))
    elif options.is_mindspeed_llm and chunks == 1:
        if layers >= positions * step and not kinds_by_number(options):
            rules.append(SplitRule(SplitKind.ANY, stages, chunks, layers, step, step))
    elif _can_add_empty_layers(options) and layers >= positions * step:
        rules.append(SplitRule(SplitKind.ANY, stages, chunks, layers, step, step, fills_up=True))
    return rules


def layers_together(options: LaunchOptions, recomputation: Recomputation) -> int:
    """Before 0.17 a chunk must hold whole groups of layers. Another count passes the checks, then crashes."""
    needs_whole_groups = options.is_mindspeed or (megatron_release(options) or (0, 0)) < (0, 17)
    is_uniform = recomputation.method is RecomputeMethod.UNIFORM
    return max(recomputation.layers, 1) if is_uniform and needs_whole_groups else 1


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


def _spellings(
    options: LaunchOptions, given: Mapping[str, Any], placement: Placement
) -> Iterator[dict[str, Any]]:
    """Arguments that may give the placement, the simplest first."""
    if any(placement.empty_layers):
        if _can_add_empty_layers(options):
            yield _with_empty_layers(placement)
        return
    yield {}
    if options.is_hybrid:
        return
    by_stage = placement.layers_by_stage
    if options.is_mindspeed_llm and placement.chunks == 1 and min(by_stage) > 0:
        yield {known.LAYER_LIST: ",".join(map(str, by_stage))}
    if _can_size_ends(options, placement.chunks) and min(by_stage) > 0:
        first, last = {known.FIRST: by_stage[0]}, {known.LAST: by_stage[-1]}
        # Given both ends and no stage between them, 0.12 divides by zero.
        yield {**first, **last} if placement.stages > 2 else first
    if stack_has(options, known.EMBEDDING_COUNTS) and not options.is_mindspeed_llm:
        counted = (known.EMBEDDING_COUNTS, known.LOSS_COUNTS)
        yield from (dict.fromkeys(names, True) for names in (counted[:1], counted[1:], counted))
    if _can_write_layout(options, given):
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
    return {known.CHUNK_LAYERS: max(placing.slots_of(wanted) // len(placement.layers), 1)}


def _can_size_ends(options: LaunchOptions, chunks: int) -> bool:
    """MindSpeed-LLM takes the flags, but numbers its layers without them."""
    can_interleave = chunks == 1 or stack_has(options, known.CHUNKS)
    return stack_has(options, known.FIRST) and can_interleave and not options.is_mindspeed_llm


def _can_add_empty_layers(options: LaunchOptions) -> bool:
    return stack_has(options, known.EMPTY_LAYERS) and not kinds_by_number(options)


def _can_write_layout(options: LaunchOptions, given: Mapping[str, Any]) -> bool:
    """MindSpeed's own ways go with more of its features, so there only a launch with a layout gets one."""
    return known.LAYOUT in given or (stack_has(options, known.LAYOUT) and not options.is_mindspeed)
