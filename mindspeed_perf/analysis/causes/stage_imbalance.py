"""A stage with more work than the others, and the split of layers that would even them out."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Sequence

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.slow_rank import SlowRank
from mindspeed_perf.analysis.finding import Evidence, Finding, Remedy
from mindspeed_perf.analysis.noise import step_noise
from mindspeed_perf.analysis.numbers import largest, median, smallest
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.spans import SpanKind
from mindspeed_perf.stacks import layer_splits
from mindspeed_perf.stacks.launch_options import EMPTY_LAYERS_FLAG, FlagChange

_LEAST_EXCESS = 1.05
_MUCH_EXTRA_WORK = 3
_REPLAYED_SPLITS = 6
_USABLE_MEMORY = 0.95
_LEAST_SPLIT_GAIN = 0.01


class NoSplit(enum.Enum):
    """Why none is advised."""

    TRACE_WITHOUT_LAYERS = enum.auto()
    LAYERS_UNKNOWN = enum.auto()
    NO_FLAG_SUITS = enum.auto()
    NONE_FITS = enum.auto()
    NONE_BETTER = enum.auto()


@dataclass(frozen=True)
class AdvisedSplit:
    split: layer_splits.Split
    gain_fraction: float | None
    some_did_not_fit: bool


@dataclass(frozen=True)
class StageImbalance(Evidence):
    cause = "stage_imbalance"
    #: By stage, in a step.
    compute_ms: Sequence[float]
    #: The heavy stage's compute over the mean of the others.
    factor: float
    #: What perfectly even stages would save.
    even_gain_fraction: float | None
    layers: tuple[int, ...] | None
    layers_are_alike: bool
    advised: AdvisedSplit | NoSplit
    #: The flag that places the layers or could do so, where we cannot say its value.
    placement_flag: str | None
    one_replica: bool
    may_be_routing: bool


def find(context: Context) -> list[Finding[StageImbalance]]:
    options = context.options
    if options.stages < 2 or set(context.stage_of_group) != set(range(options.stages)):
        return []
    by_step = np.stack([_compute_ms(context, stage) for stage in range(options.stages)], 1)
    compute_ms = np.asarray(median(by_step, axis=0))
    heavy = int(np.argmax(compute_ms))
    excess = np.log(by_step[:, heavy] / np.delete(by_step, heavy, 1).mean(axis=1))
    columns = np.flatnonzero(context.stage_of == heavy)
    # Waiting for a slow link or a busy expert is no work that could move to another stage.
    explained = [
        median(context.explained_share[context.stage_of_group == stage]) for stage in range(options.stages)
    ]
    work_ms = by_step * (1 - np.array(explained))
    in_work = np.log(work_ms[:, heavy] / np.delete(work_ms, heavy, 1).mean(axis=1))
    if not min(median(excess), median(in_work)) >= max(np.log(_LEAST_EXCESS), 2 * step_noise(excess)):
        return []
    is_slow = context.in_named_group(SlowRank) | np.isin(context.group_of, list(context.unexplained))
    if is_slow[columns].all() or context.allocator_retries_often[columns].all():
        return []
    even_gain = _gain_by_scaling(context, compute_ms.mean() / compute_ms)
    rough = (compute_ms[heavy] - compute_ms.mean()) / context.step_ms if even_gain is None else even_gain
    if not rough >= context.least_gain:
        # With few microbatches, moving work gains little, yet much extra work is still worth naming.
        lightened_ms = np.minimum(compute_ms, np.delete(compute_ms, heavy).max())
        lightened_gain = _gain_by_scaling(context, lightened_ms / compute_ms) or 0
        if not lightened_gain >= _MUCH_EXTRA_WORK * context.least_gain:
            return []

    advised, alike = _best_split(context, compute_ms), layer_splits.layers_are_alike(options)
    gain, flags, placement_flag = None, FlagChange(), layer_splits.other_placement(options)
    if isinstance(advised, AdvisedSplit):
        gain, flags = advised.gain_fraction if alike else None, advised.split.flags
    elif advised is NoSplit.TRACE_WITHOUT_LAYERS:
        gain = even_gain
    elif advised is NoSplit.NO_FLAG_SUITS and options.is_mindspeed_llm:
        placement_flag = EMPTY_LAYERS_FLAG
    evidence = StageImbalance(
        compute_ms.tolist(),
        float(np.exp(median(excess))),
        even_gain,
        context.layers,
        alike,
        advised,
        placement_flag,
        one_replica=bool((context.stage_of_group == heavy).sum() == 1),
        may_be_routing=context.may_be_routing,
    )
    remedy = Remedy(flags, convert_checkpoint=options.checkpoint_is_tied_to_split)
    return [Finding(evidence, context.places(columns), gain, remedy, rough)]


def _compute_ms(context: Context, stage: int) -> Array:
    """By step. The replicas' lower median, so that a slow rank does not weigh on its stage."""
    groups_ms = context.group_compute_ms[:, context.stage_of_group == stage]
    count = groups_ms.shape[1]
    typical = np.argsort(median(groups_ms, axis=0))[(count - 1) // 2]
    own_ms = groups_ms[:, typical] if count < 4 else median(groups_ms, axis=1)
    return np.asarray(own_ms + _loss_work_ms(context, stage))


def _loss_work_ms(context: Context, stage: int) -> float:
    """A step's time in the loss function, without the wait for other replicas."""
    graph, on_stage = context.graph, context.stage_of == stage
    if graph is not None and (graph.kind == SpanKind.LOSS).any():
        events = (graph.kind == SpanKind.LOSS) & on_stage[graph.column]
        return float(median(graph.delays[events].sum(axis=0)) / on_stage.sum())
    # The replica that comes last waits least.
    least_ms = smallest(context.figure("loss_function_ms")[:, on_stage], axis=1)
    return float(np.nan_to_num(median(least_ms)))


def _best_split(context: Context, compute_ms: Array) -> AdvisedSplit | NoSplit:
    layers = context.layers
    if layers is None:
        return NoSplit.TRACE_WITHOUT_LAYERS if context.is_bare_trace else NoSplit.LAYERS_UNKNOWN
    per_layer = compute_ms / np.array(layers)
    layer_ms = float(np.median(per_layer[1:-1]) if len(layers) > 2 else per_layer.min())
    extra_ms = compute_ms - layer_ms * np.array(layers)
    room = _room(context, layers)
    splits = layer_splits.accepted_splits(context.options, layers, (extra_ms / layer_ms).tolist(), room)
    if not splits or context.schedule is None:
        return NoSplit.NO_FLAG_SUITS

    def loads_ms(split: layer_splits.Split) -> Array:
        return np.asarray(extra_ms + layer_ms * np.array(split.layers))

    better = [split for split in splits if loads_ms(split).max() < compute_ms.max() - 1e-6 * layer_ms]
    fitting = [split for split in better if np.all(np.array(split.layers) <= room)]
    fitting.sort(key=lambda split: sorted(loads_ms(split), reverse=True))
    some_did_not_fit, lightest = len(better) > len(fitting), int(np.argmin(per_layer))
    candidates = [
        AdvisedSplit(
            split, _gain_by_moving(context, compute_ms - loads_ms(split), lightest), some_did_not_fit
        )
        for split in fitting[:_REPLAYED_SPLITS]
    ]
    best = max(candidates, key=lambda candidate: candidate.gain_fraction or 0.0, default=None)
    if best is None or (best.gain_fraction is not None and best.gain_fraction < _LEAST_SPLIT_GAIN):
        return NoSplit.NONE_FITS if some_did_not_fit else NoSplit.NONE_BETTER
    return best


def _room(context: Context, layers: tuple[int, ...]) -> list[int]:
    """The most layers that each stage can hold, as if all its memory grew with them, which errs safely."""
    room = [sum(layers)] * len(layers)
    for place, peak in zip(context.run.ranks, largest(context.figure("peak_allocated_bytes"), axis=0)):
        if place.total_bytes and peak > 0:
            fitting = int(layers[place.stage] * max(1, _USABLE_MEMORY * place.total_bytes / peak))
            room[place.stage] = min(room[place.stage], fitting)
    return room


def _gain_by_scaling(context: Context, factors: Array) -> float | None:
    """If each stage's work were multiplied by its factor."""
    graph = context.graph
    if graph is None:
        return None
    events, work_ms = graph.compute
    return graph.gain(events, work_ms * (1 - factors)[context.stage_of[graph.column[events]], None])


def _gain_by_moving(context: Context, saved_ms: Array, lightest: int) -> float | None:
    """If layers moved so that each stage saved that much in a step."""
    graph = context.graph
    if graph is None:
        return None
    events, work_ms = graph.compute
    kind, column = graph.kind[events], graph.column[events]
    stage = context.stage_of[column]
    # A layer's forward and backward share its cost as they do on the stage with the least other work.
    weight = np.zeros(len(events))
    for each in np.unique(kind):
        weight[kind == each] = work_ms[(stage == lightest) & (kind == each)].mean()
    share_of_rank = weight / np.bincount(column, weight)[column]
    return graph.gain(events, (saved_ms[stage] * share_of_rank)[:, None])
