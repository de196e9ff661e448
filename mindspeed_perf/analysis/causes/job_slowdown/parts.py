"""By how much each part of the step has grown on all ranks, against the quickest that the job had been."""

from __future__ import annotations

from typing import Callable, Iterator, NamedTuple

import numpy as np

from mindspeed_perf.analysis.accounting.parts import Part
from mindspeed_perf.analysis.causes.communication.slow_link import SlowLink
from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.expert_imbalance import ExpertImbalance
from mindspeed_perf.analysis.causes.jitter import Jitter
from mindspeed_perf.analysis.causes.sequence_imbalance import SequenceImbalance
from mindspeed_perf.analysis.episodes import Pattern
from mindspeed_perf.analysis.groups import by_group, group_ids
from mindspeed_perf.analysis.job_facts import microbatch_counts
from mindspeed_perf.analysis.levels import FEWEST_STEPS, levels, lowest_so_far, noise_of, without_spikes
from mindspeed_perf.analysis.numbers import largest, mean, median, smallest
from mindspeed_perf.analysis.simulation.replay import has_every_rank
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.summary import step_samples, step_tokens
from mindspeed_perf.schema.spans import SpanKind

_FINEST_CHANGE = 0.02
_SPIKE_DEVIATIONS, _LEAST_SPIKE = 5, 0.1
# A shorter quick stretch is an exception, and its end no slowdown.
_STEPS_OF_A_NEW_LOW = 24
_SYNCS = (SpanKind.GRAD_SYNC, SpanKind.PARAM_GATHER)


class PartGrowth(NamedTuple):
    #: None for the whole step.
    part: Part | None
    rows: Array
    #: By row: the part's time over what it was, and the milliseconds that this adds.
    factor: Array
    added_ms: Array
    #: Picks the part's events in a graph.
    events: Callable[[StepGraph], Array] | None = None


def growths(context: Context) -> list[PartGrowth]:
    """Of each part, and last of the whole step."""
    history = context
    if len(context.earlier_rows):
        history = Context(context.run, np.union1d(context.earlier_rows, context.rows), None, None)
    data_noise = np.interp(history.rows, context.rows, context.data_noise)
    # In an EP group, a pass takes as long as the longest of its replicas' microbatches.
    lengthen_compute = (Jitter, SequenceImbalance) if context.run.layout.ep_size > 1 else (Jitter,)
    is_uneven = np.zeros(len(history.rows), dtype=bool)
    for finding in context.findings:
        if isinstance(finding.evidence, lengthen_compute):
            is_uneven |= np.isin(history.rows, finding.episode.between)
    every = [
        _compute(history, _explained_groups(context, history.rows), is_uneven, data_noise),
        # The wait for a rank without records would pass for a transfer.
        *([] if context.run.missing_ranks else [*_other_parts(history), *_transfers(context)]),
        _step(history),
    ]
    return [_since(growth, context.rows[0]) for growth in every]


def _since(growth: PartGrowth, first_row: int) -> PartGrowth:
    kept = growth.rows >= first_row
    return growth._replace(rows=growth.rows[kept], factor=growth.factor[kept], added_ms=growth.added_ms[kept])


def _other_parts(context: Context) -> Iterator[PartGrowth]:
    """Each measure leaves out waiting, so that a fault of some ranks does not show in it."""
    stage_of = group_ids(context.stage_of)
    if context.run.layout.dp_size > 1:
        sync_ms = context.figure("grad_sync_ms") + context.figure("param_gather_ms")
        # The last rank to come waits for no other.
        sync_ms = smallest(by_group(np.fmin, stage_of, sync_ms.T), axis=0)
        sync_ms = np.where(has_every_rank(context.run, context.rows), sync_ms, np.nan)
        yield _of_time(Part.COMMUNICATION_DP, context.rows, sync_ms, lambda graph: _of_kinds(graph, *_SYNCS))
    optimizer_ms = smallest(context.figure("optimizer_ms"), axis=1)
    yield _of_time(
        Part.OPTIMIZER, context.rows, optimizer_ms, lambda graph: _of_kinds(graph, SpanKind.OPTIMIZER)
    )


def _transfers(context: Context) -> Iterator[PartGrowth]:
    if (graph := context.graph) is not None and len(graph.links.event):
        named = context.is_named(SlowLink)
        is_usable = graph.links.seen & ~(named[graph.links.sender] & named[graph.links.receiver])[:, None]
        seen_ms = np.where(is_usable, graph.delays[graph.links.event], np.nan)
        # At most, every transfer of a rank holds up the step.
        per_step = len(graph.links.event) / len(context.run.ranks)
        transfer_ms = median(seen_ms[:: 1 + len(seen_ms) // 1024], axis=0) * per_step
        yield _of_time(Part.COMMUNICATION_PP, graph.rows, transfer_ms, lambda graph: graph.links.event)


def _step(context: Context) -> PartGrowth:
    """Steps are compared only with those of the same batch size."""
    batch_size = np.nan_to_num(step_samples(context.run, context.rows))
    log_ms = np.log(context.step_times_ms)
    log_tokens = np.log(step_tokens(context.run, context.rows))
    rise = _rise_among_similar_steps(log_ms, log_tokens, batch_size)
    # The hooks lengthen a detail step.
    rise[(context.figure("detail_step") > 0).any(axis=1)] = np.nan
    return PartGrowth(None, context.rows, np.exp(rise), context.step_times_ms * (1 - np.exp(-rise)))


def _explained_groups(context: Context, rows: Array) -> Array:
    """By row and group: an earlier finding explains why its compute changed."""
    is_named = np.zeros((len(rows), len(context.stage_of_group)), dtype=bool)
    for finding in context.findings:
        evidence, episode = finding.evidence, finding.episode
        if evidence.explains_slow_compute:
            may_drift = isinstance(evidence, ExpertImbalance)
            if len(context.earlier_rows) or may_drift or episode.pattern is not Pattern.THROUGHOUT:
                groups = context.group_of[context.columns(finding.places)]
                is_named[np.ix_(np.isin(rows, episode.between), groups)] = True
    return is_named


def _compute(context: Context, is_named: Array, is_uneven: Array, data_noise: Array) -> PartGrowth:
    """Of the groups that were never named. If there are none, of the steps in which none was."""
    groups = np.asarray(~is_named.any(axis=0))
    compute_ms = context.microbatch_ms[:, groups]
    if not groups.any():
        groups = ~groups
        compute_ms = np.where(np.any(is_named, axis=1, keepdims=True), np.nan, context.microbatch_ms)
    relative = compute_ms / median(compute_ms, axis=0)
    microbatches = microbatch_counts(context.run, context.rows)
    log_tokens = np.log(step_tokens(context.run, context.rows) / microbatches)
    # Uneven data moves the quick groups, and late groups move the mean. A slowdown of all moves both.
    typical = np.sort(relative, axis=1)[:, (compute_ms.shape[1] - 1) // 2]
    rise = np.minimum(
        _rise_among_similar_steps(np.log(mean(relative, axis=1)), log_tokens, is_uneven),
        _rise_among_similar_steps(np.log(typical), log_tokens, is_uneven),
    )
    # Where a step has few microbatches in all, uneven ones make some whole steps long.
    smooth = without_spikes(rise)
    by_chance = _SPIKE_DEVIATIONS * data_noise / np.sqrt(context.run.layout.dp_size)
    rise = np.where((rise > smooth) & (rise < by_chance), smooth, rise)
    added_ms = largest(context.group_compute_ms[:, groups], axis=1) * (1 - np.exp(-rise))
    return PartGrowth(Part.COMPUTE, context.rows, np.exp(rise), added_ms, lambda graph: graph.compute[0])


def _of_time(part: Part, rows: Array, part_ms: Array, events: Callable[[StepGraph], Array]) -> PartGrowth:
    rise = _rise(np.log(np.where(part_ms > 0, part_ms, np.nan)))
    return PartGrowth(part, rows, np.exp(rise), part_ms * (1 - np.exp(-rise)), events)


def _of_kinds(graph: StepGraph, *kinds: SpanKind) -> Array:
    return np.flatnonzero(np.isin(graph.kind, kinds))


def _rise_among_similar_steps(log_ms: Array, log_tokens: Array, kind_of_step: Array) -> Array:
    rise = np.zeros(len(log_ms))
    for kind in dict.fromkeys(kind_of_step.tolist()):
        alike = kind_of_step == kind
        own = _rise_for_the_same_work(log_ms[alike], log_tokens[alike])
        before = 0.0 if alike[0] else median(rise[: np.argmax(alike)][-2 * FEWEST_STEPS :])
        if before >= _LEAST_SPIKE:  # A job that was slow when its steps changed stays so until it speeds up.
            level = levels(log_ms[alike], _FINEST_CHANGE)
            own += before * np.logical_and.accumulate(~(level < median(level[:FEWEST_STEPS]) - before / 3))
        rise[alike] = own
    return rise


def _rise_for_the_same_work(log_ms: Array, log_tokens: Array) -> Array:
    """More tokens are no slowdown, and nor are fewer in the same time."""
    rise = _rise(log_ms)
    if np.isfinite(log_tokens).all() and np.ptp(log_tokens) > _FINEST_CHANGE:
        return np.asarray(np.minimum(rise, _rise(log_ms - log_tokens)))
    return rise


def _rise(log_values: Array) -> Array:
    """By step: its level over the lowest earlier one, or its own value if that is far from its level."""
    level, lowest = lowest_so_far(log_values, _FINEST_CHANGE, _STEPS_OF_A_NEW_LOW)
    far = max(_LEAST_SPIKE, _SPIKE_DEVIATIONS * noise_of(log_values).deviation)
    return np.asarray(np.maximum(np.where(np.abs(log_values - level) >= far, log_values, level) - lowest, 0))
