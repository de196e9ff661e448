"""A stage with more work than the others, and the split of layers that would even them out."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace
from typing import Sequence

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.slow_rank import SlowRank
from mindspeed_perf.analysis.finding import Evidence, Finding, Remedy
from mindspeed_perf.analysis.gains import Fix
from mindspeed_perf.analysis.groups import group_ids, over_groups
from mindspeed_perf.analysis.noise import step_noise
from mindspeed_perf.analysis.numbers import largest, mean, median, smallest
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.spans import SpanKind
from mindspeed_perf.stacks import layer_splits
from mindspeed_perf.stacks.launch_options import EMPTY_LAYERS_FLAG

_LEAST_EXCESS = 1.05
_LEAST_NOISE_MULTIPLE = 0.5
# What a stage's extra work must cost to be named although moving layers gains little.
_MUCH_EXTRA_WORK = 0.09
_REPLAYED_SPLITS = 6
_USABLE_MEMORY = 0.95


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
    some_did_not_fit: bool


@dataclass(frozen=True)
class StageImbalance(Evidence):
    cause = "stage_imbalance"
    explains_slow_compute = True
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
    work_ms = _work_ms(context)
    by_step = np.stack([_stage_ms(context, work_ms, stage) for stage in range(options.stages)], 1)
    # Stages may be healthy in different steps, so each is measured against the job's pace in those.
    pace = median(by_step / median(by_step, axis=0), axis=1)
    compute_ms = np.asarray(median(by_step / pace[:, None], axis=0))
    is_judged = np.isfinite(compute_ms)
    if is_judged.sum() < 2:
        return []
    compute_ms[~is_judged] = median(compute_ms)
    heavy = int(np.argmax(compute_ms))
    factor = float(compute_ms[heavy] / np.delete(compute_ms, heavy).mean())
    noise = step_noise(np.log(by_step[:, heavy] / mean(np.delete(by_step, heavy, 1), axis=1)))
    # The noise of single steps matters less, the more of them there are.
    noise *= max(_LEAST_NOISE_MULTIPLE, min(2, 8 / np.sqrt(np.isfinite(by_step[:, heavy]).sum())))
    columns = np.flatnonzero(context.stage_of == heavy)
    if not np.log(factor) >= max(np.log(_LEAST_EXCESS), noise) or context.retries_often(columns).all():
        return []

    even = context.finding(
        StageImbalance(
            compute_ms.tolist(),
            factor,
            None,
            context.layers,
            layer_splits.layers_are_alike(options),
            NoSplit.NONE_BETTER,
            layer_splits.other_placement(options),
            one_replica=bool((context.stage_of_group == heavy).sum() == 1),
            may_be_routing=context.may_be_routing,
        ),
        context.places(columns),
        fix=_scaling(context, compute_ms.mean() / compute_ms),
        lost_ms=compute_ms[heavy] - compute_ms.mean(),
        remedy=Remedy(convert_checkpoint=options.checkpoint_is_tied_to_split),
    )
    finding = _with_best_split(context, even, compute_ms)
    if finding.evidence.advised is not NoSplit.NONE_BETTER and context.matters(finding):
        return [finding]
    loss = _extra_work_loss(context, even, compute_ms, heavy)
    return [finding] if loss >= max(_MUCH_EXTRA_WORK, 3 * context.least_gain) else []


def _extra_work_loss(context: Context, even: Finding[StageImbalance], compute_ms: Array, heavy: int) -> float:
    """The share of the step that the heavy stage costs, where moving layers gains little."""
    # Whole layers always leave a remainder. Whoever has chosen a split has done what can be done about it.
    loss = even.best_estimate
    if context.layers is None or len(set(context.layers)) == 1:
        lightened_ms = np.minimum(compute_ms, np.delete(compute_ms, heavy).max())
        fix = _scaling(context, lightened_ms / compute_ms)
        lost_ms = compute_ms[heavy] - lightened_ms[heavy]
        loss = max(loss, context.finding(even.evidence, [], fix=fix, lost_ms=lost_ms).best_estimate)
    return loss


def _work_ms(context: Context) -> Array:
    """By step and group. NaN while it has a slow device. Waits for links and experts cannot be moved."""
    work_ms = context.group_compute_ms * (1 - context.explained_share)
    work_ms[:, list(context.unexplained)] = np.nan
    for finding in context.findings:
        if isinstance(finding.evidence, SlowRank):
            steps = context.positions(finding.episode.rows)
            work_ms[np.ix_(steps, np.unique(context.group_of[context.columns(finding.places)]))] = np.nan
    return np.asarray(work_ms)


def _stage_ms(context: Context, work_ms: Array, stage: int) -> Array:
    """By step. Of the quicker half of the replicas, so that an unnamed slow one does not weigh on it."""
    groups_ms = work_ms[:, context.stage_of_group == stage]
    usual_ms = median(groups_ms, axis=0)
    quicker = np.argsort(usual_ms)[: (np.isfinite(usual_ms).sum() + 1) // 2]
    return np.asarray(mean(groups_ms[:, quicker], axis=1) + _loss_work_ms(context, stage))


def _loss_work_ms(context: Context, stage: int) -> float:
    """A step's time in the loss function, without the wait for other replicas."""
    graph, on_stage = context.graph, context.stage_of == stage
    if graph is not None and (graph.kind == SpanKind.LOSS).any():
        events = (graph.kind == SpanKind.LOSS) & on_stage[graph.column]
        return float(median(graph.delays[events].sum(axis=0)) / on_stage.sum())
    # The replica that comes last waits least.
    least_ms = smallest(context.figure("loss_function_ms")[:, on_stage], axis=1)
    return float(np.nan_to_num(median(least_ms)))


def _with_best_split(
    context: Context, even: Finding[StageImbalance], compute_ms: Array
) -> Finding[StageImbalance]:
    """Where no split can be advised, the gain stays that of even stages."""
    layers, evidence = context.layers, replace(even.evidence, even_gain_fraction=even.gain_fraction)

    def without_split(reason: NoSplit) -> Finding[StageImbalance]:
        can_pad = reason is NoSplit.NO_FLAG_SUITS and context.options.is_mindspeed_llm
        flag = EMPTY_LAYERS_FLAG if can_pad else evidence.placement_flag
        return replace(even, evidence=replace(evidence, advised=reason, placement_flag=flag))

    if layers is None:
        return without_split(
            NoSplit.TRACE_WITHOUT_LAYERS if context.is_bare_trace else NoSplit.LAYERS_UNKNOWN
        )
    per_layer = compute_ms / np.array(layers)
    layer_ms = float(np.median(per_layer[1:-1]) if len(layers) > 2 else per_layer.min())
    extra_ms = compute_ms - layer_ms * np.array(layers)
    room = _room(context, layers)
    splits = layer_splits.accepted_splits(context.options, layers, (extra_ms / layer_ms).tolist(), room)
    if not splits or context.schedule is None:
        return without_split(NoSplit.NO_FLAG_SUITS)

    def loads_ms(split: layer_splits.Split) -> Array:
        return np.asarray(extra_ms + layer_ms * np.array(split.layers))

    better = [split for split in splits if loads_ms(split).max() < compute_ms.max() - 1e-6 * layer_ms]
    fitting = [split for split in better if np.all(np.array(split.layers) <= room)]
    fitting.sort(key=lambda split: sorted(loads_ms(split), reverse=True))
    some_did_not_fit, lightest = len(better) > len(fitting), int(np.argmin(per_layer))
    candidates = [
        context.finding(
            replace(evidence, advised=AdvisedSplit(split, some_did_not_fit)),
            even.places,
            fix=_moving(context, compute_ms, compute_ms - loads_ms(split), lightest),
            lost_ms=compute_ms.max() - loads_ms(split).max(),
            remedy=replace(even.remedy, flags=split.flags),
        )
        for split in fitting[:_REPLAYED_SPLITS]
    ]
    best = max(candidates, key=lambda candidate: candidate.best_estimate, default=None)
    if best is not None and best.best_estimate < context.least_gain:
        # Behind another fault every split gains little, and the evenest is the one to keep.
        best = candidates[0] if context.matters(candidates[0]) else None
    if best is None:
        return without_split(NoSplit.NONE_FITS if some_did_not_fit else NoSplit.NONE_BETTER)
    if not evidence.layers_are_alike:
        return replace(best, gain_fraction=None, rough_gain=best.best_estimate, latest_gain=0.0)
    return best


def _room(context: Context, layers: tuple[int, ...]) -> list[int]:
    """The most layers that each stage can hold, as if all its memory grew with them, which errs safely."""
    room = [sum(layers)] * len(layers)
    for place, peak in zip(context.run.ranks, largest(context.figure("peak_allocated_bytes"), axis=0)):
        if place.total_bytes and peak > 0:
            fitting = int(layers[place.stage] * max(1, _USABLE_MEMORY * place.total_bytes / peak))
            room[place.stage] = min(room[place.stage], fitting)
    return room


def _scaling(context: Context, factors: Array) -> Fix:
    """Each stage's work is multiplied by its factor."""

    def saved_ms(graph: StepGraph) -> tuple[Array, Array]:
        events, work_ms = graph.compute
        return events, work_ms * (1 - factors)[context.stage_of[graph.column[events]], None]

    return saved_ms


def _moving(context: Context, compute_ms: Array, moved_ms: Array, lightest: int) -> Fix:
    """Layers move, so that each stage saves that much in a step: more on a slow device or a long sequence."""

    def saved_ms(graph: StepGraph) -> tuple[Array, Array]:
        events, work_ms = graph.compute
        kind, stage, own_ms = graph.kind[events], context.stage_of[graph.column[events]], work_ms.sum(axis=1)
        # A layer's forward and backward share its cost as they do on the stage with the least other work.
        of_kind = np.bincount(kind, own_ms * (stage == lightest))
        from_chunk_ms = moved_ms[stage] * (of_kind / of_kind.sum())[kind] / context.options.chunks
        alike = group_ids(stage, kind, graph.chunk[events])
        in_chunk_ms = (
            compute_ms[stage] * over_groups(np.add, alike, own_ms) / np.bincount(stage, own_ms)[stage]
        )
        return events, work_ms * (from_chunk_ms / in_chunk_ms)[:, None]

    return saved_ms
