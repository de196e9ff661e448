"""Microbatches that differ in cost. Noise also makes times differ, so the evidence must be about the data."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Iterator, NamedTuple

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.expert_imbalance import ExpertImbalance
from mindspeed_perf.analysis.episodes import Episode
from mindspeed_perf.analysis.finding import Evidence, Finding
from mindspeed_perf.analysis.gains import Fixes, work_after
from mindspeed_perf.analysis.groups import by_group, group_ids, group_means
from mindspeed_perf.analysis.job_facts import rank_attribute
from mindspeed_perf.analysis.levels import levels
from mindspeed_perf.analysis.numbers import largest, mean, median, robust_std
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.timeline import look_up
from mindspeed_perf.schema.spans import SpanKind

_LEAST_CORRELATION = 0.7
_LEAST_VARIATION = 0.04
_FEWEST_PAIRS = 16


class Sign(enum.Enum):
    """What shows that the data is the cause."""

    #: A microbatch that is long on one stage is long on the next, which has other devices.
    ACROSS_STAGES = enum.auto()
    #: Within one step of one rank, a long forward comes with a long backward.
    ACROSS_PASSES = enum.auto()
    TOKENS = enum.auto()


@dataclass(frozen=True)
class SequenceImbalance(Evidence):
    cause = "sequence_imbalance"
    varies_by_step = True
    #: The standard deviation of a microbatch's cost, over its mean. With Sign.TOKENS, that of a replica's.
    variation: float
    sign: Sign
    correlation: float
    has_experts: bool


class _Pairs(NamedTuple):
    """Two measures of the same data, each by pair and step, as logarithms around zero."""

    sign: Sign
    one: Array
    other: Array
    rows: Array


def find(context: Context) -> list[Finding[SequenceImbalance]]:
    earlier = context.fixes_of(context.findings)

    def fix(graph: StepGraph) -> tuple[Array, Array]:
        events, work_ms = graph.compute
        relative = _relative_costs(context, graph, earlier)
        return events, work_ms * (1 - 1 / relative / _longest_over_mean(context, relative))

    by_replica = _replica_compute_ms(context)
    lost_ms = largest(by_replica, axis=1) - mean(by_replica, axis=1)
    for pairs in _pairs(context):
        findings = []
        for episode in _episodes(context, pairs):
            during = np.isin(pairs.rows, episode.rows)
            one, other = pairs.one[:, during], pairs.other[:, during]
            correlation = _correlation(one, other)
            evidence = SequenceImbalance(
                float(np.exp(one).std()), pairs.sign, correlation, context.has_experts
            )
            if correlation >= _LEAST_CORRELATION:
                findings.append(context.finding(evidence, [], episode, fix=fix, lost_ms=lost_ms))
        if findings:
            return [finding for finding in findings if context.matters(finding)]
    return []


def _relative_costs(context: Context, graph: StepGraph, earlier: Fixes) -> Array:
    """For each forward and backward: its time over the stage's mean in that step."""
    events, work_ms = graph.compute[0], work_after(graph, earlier)
    kind, column, chunk = graph.kind[events], graph.column[events], graph.chunk[events]
    return np.asarray(work_ms / group_means(group_ids(context.stage_of[column], kind, chunk), work_ms))


def _longest_over_mean(context: Context, relative: Array) -> Array:
    """By step. An EP group's pass is as long as its longest member's, which raises the stage's mean too.

    The largest of n normal values lies about 0.78 log2(n) - 0.1 of its own deviations above their mean.
    """
    layout = context.run.layout
    replicas = len(context.columns_of(0)) / (layout.tp_size * layout.cp_size)
    return np.asarray(np.exp(max(0.0, 0.78 * np.log2(replicas) - 0.1) * np.log(relative).std(axis=0)))


def _pairs(context: Context) -> Iterator[_Pairs]:
    """The surest first."""
    if context.graph is not None:
        yield from _pairs_of_passes(context, context.graph)
    tokens = np.log(by_group(np.fmax, context.replica_of, context.figure("tokens").T))
    compute = np.log(_replica_compute_ms(context).T)
    if np.isfinite(tokens).all() and np.isfinite(compute).all():
        compute, tokens = compute - median(compute, axis=1)[:, None], tokens - median(tokens, axis=1)[:, None]
        yield _Pairs(Sign.TOKENS, compute - compute.mean(axis=0), tokens - tokens.mean(axis=0), context.rows)


def _pairs_of_passes(context: Context, graph: StepGraph) -> Iterator[_Pairs]:
    """Each forward with its microbatch's backward, on the next stage if there is one."""
    events = graph.compute[0]
    kind, column, chunk = graph.kind[events], graph.column[events], graph.chunk[events]
    # Routing that changes from one microbatch to the next also lengthens a forward and its backward.
    usable = ~context.in_named_group(ExpertImbalance)[column]
    forwards = np.flatnonzero((kind == SpanKind.FORWARD) & usable)
    backwards = np.flatnonzero((kind == SpanKind.BACKWARD) & usable)
    stage, stages = group_ids(context.stage_of)[column], len(np.unique(context.stage_of))
    replica = rank_attribute(context.run, "dp_rank")[column]
    microbatch = group_ids(replica, chunk, graph.microbatch[events]) * stages
    partner = look_up(
        (microbatch + stage)[backwards], backwards, (microbatch + (stage + 1) % stages)[forwards]
    )
    forwards, backwards = forwards[partner >= 0], partner[partner >= 0]

    deviation = np.log(_relative_costs(context, graph, context.fixes_of(context.findings)))
    of_step = group_means(group_ids(column, kind, chunk), deviation)
    # A slow moment lengthens all of a rank's step, so the differences within a step say most.
    within = deviation - of_step
    sign = Sign.ACROSS_PASSES if stages == 1 else Sign.ACROSS_STAGES
    yield _Pairs(sign, within[forwards], within[backwards], graph.rows)
    if stages > 1:
        of_step -= np.median(of_step, axis=1, keepdims=True)
        yield _Pairs(sign, of_step[forwards], of_step[backwards], graph.rows)


def _replica_compute_ms(context: Context) -> Array:
    """By step and replica, on its busiest stage."""
    return np.asarray(by_group(np.fmax, context.replica_of, context.group_compute_ms.T[context.group_of]).T)


def _episodes(context: Context, pairs: _Pairs) -> list[Episode]:
    """Where the two measures vary together."""
    if pairs.one.size < _FEWEST_PAIRS:
        return []
    shared = (pairs.one * pairs.other).mean(axis=0)
    if len(pairs.one) < _FEWEST_PAIRS:  # One step alone says too little.
        shared = np.fmax(shared, levels(np.sqrt(np.maximum(shared, 0)), _LEAST_VARIATION) ** 2)
    return context.episodes(np.sqrt(np.maximum(shared, 0)), _LEAST_VARIATION, pairs.rows)


def _correlation(one: Array, other: Array) -> float:
    """With outliers cut back, since a few stalls would otherwise decide it."""
    if one.size < _FEWEST_PAIRS:
        return 0.0
    return float(np.nan_to_num(np.corrcoef(np.stack([_clipped(one), _clipped(other)]))[0, 1]))


def _clipped(values: Array) -> Array:
    limit = 3 * robust_std(values)
    return np.asarray(np.clip(values.ravel(), -limit, limit))
