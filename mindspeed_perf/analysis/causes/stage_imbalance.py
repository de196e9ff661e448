"""A stage with more work than the others, and the split of layers that would even them out."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Sequence

import numpy as np

from mindspeed_perf.analysis.causes.advisor import NoAnswer
from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.slow_rank import SlowRank
from mindspeed_perf.analysis.causes.splits import AdvisedSplit, NoSplit, best_split, rows_without_a_slow_stage
from mindspeed_perf.analysis.finding import Evidence, Finding, Remedy
from mindspeed_perf.analysis.gains import Fix
from mindspeed_perf.analysis.noise import step_noise
from mindspeed_perf.analysis.numbers import mean, median, smallest
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.spans import SpanKind

_LEAST_EXCESS = 1.05
_LEAST_NOISE_MULTIPLE = 0.5
# What a stage's extra work must cost to be named although moving layers gains little.
_MUCH_EXTRA_WORK = 0.09
# The planner's gain is used if the replay's is this close to it.
_MOST_GAIN_DIFFERENCE = 0.03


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
    advised: AdvisedSplit | NoSplit | NoAnswer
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
            NoSplit.NONE_BETTER,
            one_replica=bool((context.stage_of_group == heavy).sum() == 1),
            may_be_routing=context.may_be_routing,
        ),
        context.places(columns),
        fix=_scaling(context, compute_ms.mean() / compute_ms),
        lost_ms=compute_ms[heavy] - compute_ms.mean(),
        remedy=Remedy(convert_checkpoint=options.checkpoint_is_tied_to_split),
    )
    if _extra_work_loss(context, even, compute_ms, heavy) >= max(_MUCH_EXTRA_WORK, 3 * context.least_gain):
        return [_with_best_split(context, even)]
    # A split can also gain by working around another fault, but then the stage is not the cause.
    if not context.matters(even):
        return []
    finding = _with_best_split(context, even)
    return (
        [finding] if finding.evidence.advised is not NoSplit.NONE_BETTER and context.matters(finding) else []
    )


def _extra_work_loss(context: Context, even: Finding[StageImbalance], compute_ms: Array, heavy: int) -> float:
    """The share of the step that the heavy stage costs, where moving layers gains little."""
    # Whole layers always leave a remainder. Whoever has chosen a split has done what can be done about it.
    loss = even.best_estimate
    if context.placement is None or len(set(context.placement.layers)) == 1:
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


def _with_best_split(context: Context, even: Finding[StageImbalance]) -> Finding[StageImbalance]:
    """Where no split can be advised, the gain stays that of even stages."""
    advised: AdvisedSplit | NoSplit | NoAnswer = NoSplit.TRACE_WITHOUT_LAYERS
    if not context.is_bare_trace:
        rows = rows_without_a_slow_stage(context)
        advised = context.advisor.ask(best_split, rows=rows) if len(rows) else NoSplit.SLOW_STAGE
    evidence = replace(even.evidence, even_gain_fraction=even.gain_fraction, advised=advised)
    if not isinstance(advised, AdvisedSplit):
        return replace(even, evidence=evidence)
    gain = advised.prediction.gain.value
    finding = context.finding(
        evidence,
        even.places,
        fix=advised.fix(context.stage_of),
        lost_ms=gain * context.step_ms,
        remedy=Remedy.of(advised.prediction),
    )
    if not context.matters(finding):
        return replace(even, evidence=replace(evidence, advised=NoSplit.NONE_BETTER))
    # The replay also sees a slow rank that is not named yet, because the heavy stage hides it.
    return (
        replace(finding, planned_gain=gain)
        if abs(gain - finding.best_estimate) < _MOST_GAIN_DIFFERENCE
        else finding
    )


def _scaling(context: Context, factors: Array) -> Fix:
    """Each stage's work is multiplied by its factor."""

    def saved_ms(graph: StepGraph) -> tuple[Array, Array]:
        events, work_ms = graph.compute
        return events, work_ms * (1 - factors)[context.stage_of[graph.column[events]], None]

    return saved_ms
