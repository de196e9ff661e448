"""The share of each step that waits for one kind of communication, less what earlier findings explain."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

import numpy as np

from mindspeed_perf.analysis.causes.communication import link_times
from mindspeed_perf.analysis.causes.communication.slow_link import LEAST_FACTOR, SlowLink
from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.group_view import GroupView
from mindspeed_perf.analysis.finding import Evidence, Finding
from mindspeed_perf.analysis.gains import Fix, fixed_delays
from mindspeed_perf.analysis.groups import by_group
from mindspeed_perf.analysis.job_facts import axes_inside_compute
from mindspeed_perf.analysis.noise import step_noises
from mindspeed_perf.analysis.numbers import largest, median, smallest
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.figures import Figure
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.spans import SpanKind

_MOST_COMPUTE_NOISE = 0.02


class Exposure(NamedTuple):
    #: "dp", "pp", "tp", "cp" or "ep".
    axis: str
    #: The steps that were measured, and the share of each that it takes.
    rows: Array
    share: Array
    #: All of it taken away. None if it cannot be replayed.
    removed: Fix | None = None
    #: The ranks of the few links that take most of it, if there are such.
    columns: Sequence[int] = ()


def measure_exposures(context: Context, least_share: float) -> Iterator[Exposure]:
    """It may leave out one that never reaches `least_share`."""
    yield from _replicas(context, least_share)
    if context.options.stages > 1:
        yield from _pipeline(context, least_share)
    # On CPUs these measure little but the wait for a free core.
    if context.group_view is not None and not context.on_cpu:
        for axis in axes_inside_compute(context.run):
            yield from _inside_groups(context, context.group_view, axis, least_share)


def _transfer_findings(context: Context) -> list[Finding[Evidence]]:
    """The earlier findings that can explain slow transfers."""
    return [each for each in context.findings if each.cause in ("slow_link", "job_slowdown")]


def _left_ms(context: Context, graph: StepGraph) -> Array:
    """The delays once slow links and slowdowns of the whole job are fixed."""
    fixes = context.fixes_of(_transfer_findings(context))
    return fixed_delays(graph, fixes) if fixes else graph.baseline


def _replayed(context: Context, graph: StepGraph, axis: str, removed: Fix) -> Exposure:
    left_ms = _left_ms(context, graph)
    without_ms, (events, saved_ms) = left_ms.copy(), removed(graph)
    without_ms[events] = np.maximum(left_ms[events] - saved_ms, 0)
    before_ms = graph.baseline_ms if left_ms is graph.baseline else graph.step_ms(left_ms)
    share = (before_ms - graph.step_ms(without_ms)) / np.maximum(graph.measured_ms, graph.baseline_ms)
    return Exposure(axis, graph.rows, share, removed)


def _from_sums(context: Context, axis: str, exposed_ms: Array) -> Exposure:
    share = exposed_ms / context.step_times_ms
    for finding in _transfer_findings(context):
        episode = finding.episode
        share[context.positions(episode.rows)] -= max(
            finding.best_estimate / episode.time_share, finding.latest_gain
        )
    return Exposure(axis, context.rows, np.maximum(share, 0))


def _replicas(context: Context, least_share: float) -> Iterator[Exposure]:
    sync_ms, gather_ms, wait_ms = (
        link_times.least_in_group(context, figure)
        for figure in ("grad_sync_ms", "param_gather_ms", "param_wait_ms")
    )
    by_group_ms = sync_ms + np.nan_to_num(gather_ms) + np.nan_to_num(wait_ms)
    if not (largest(by_group_ms, axis=1) >= least_share * context.step_times_ms).any():
        return
    group_of = link_times.replica_group_of(context)
    if context.graph is None:
        # The first stage ends last. The others sync while it still computes.
        stage = by_group(np.minimum, group_of, context.stage_of)
        yield _from_sums(context, "dp", median(by_group_ms[:, stage == stage.min()], axis=1))
        return

    def removed(graph: StepGraph) -> tuple[slice, Array]:
        """The sums cap it, as the replay may count a wait in."""
        steps, left_ms = context.positions(graph.rows), _left_ms(context, graph)
        saved = np.zeros_like(left_ms)
        # A gather inside the optimizer has no event of its own.
        gather = SpanKind.PARAM_GATHER if (graph.kind == SpanKind.PARAM_GATHER).any() else SpanKind.OPTIMIZER
        for kind, own_ms in ((SpanKind.GRAD_SYNC, sync_ms), (gather, gather_ms)):
            events = graph.kind == kind
            most_ms = np.nan_to_num(own_ms[steps]).T[group_of]
            column, total_ms = graph.column[events], np.zeros(most_ms.shape)
            np.add.at(total_ms, column, left_ms[events])
            saved[events] = left_ms[events] * np.fmin(most_ms / total_ms, 1)[column]
        return slice(None), saved + graph.pauses.get(SpanKind.PARAM_WAIT, 0)

    yield _replayed(context, context.graph, "dp", removed)


def _pipeline(context: Context, least_share: float) -> Iterator[Exposure]:
    def removed(graph: StepGraph) -> tuple[Array, Array]:
        return graph.links.event, _left_ms(context, graph)[graph.links.event]

    if context.graph is not None:
        exposure = _replayed(context, context.graph, "pp", removed)
        if largest(exposure.share) >= least_share:
            yield exposure._replace(columns=_slowest_pairs(context, context.graph))
    elif context.schedule is not None and not context.run.missing_ranks and _waits_for_nothing_else(context):
        # The first stage begins and ends the schedule. What that takes beyond the formula is transfers.
        figures: tuple[Figure, ...] = ("forward_ms", "backward_ms", "p2p_ms", "p2p_wait_ms")
        taken_ms = smallest(sum(context.figure(name)[:, context.stage_of == 0] for name in figures), axis=1)
        passes = context.options.chunks * median(context.figure("microbatches"), axis=1)
        busiest_ms = largest(context.figure("forward_ms") + context.figure("backward_ms"), axis=1)
        yield _from_sums(context, "pp", taken_ms - busiest_ms * (1 + (context.options.stages - 1) / passes))


def _slowest_pairs(context: Context, graph: StepGraph) -> list[int]:
    """Such as the job's only pair, or its only one between hosts."""
    pairs = link_times.pipeline_pairs(context, graph)
    if pairs is None or _transfer_findings(context):
        return []
    usual_ms = pairs.time_ms.mean(axis=0)
    slowest = np.flatnonzero(LEAST_FACTOR * usual_ms >= usual_ms.max())
    are_few = len(slowest) <= max(1, len(usual_ms) / 2)
    return sorted({int(column) for pair in slowest for column in pairs.columns[pair]}) if are_few else []


def _waits_for_nothing_else(context: Context) -> bool:
    """Uneven microbatches and pauses also make stages wait for each other."""
    noise = median(step_noises(np.log(context.figure("forward_ms") / context.figure("microbatches"))))
    return bool(noise <= _MOST_COMPUTE_NOISE) and not any(each.continues for each in context.findings)


def _inside_groups(context: Context, view: GroupView, axis: str, least_share: float) -> Iterator[Exposure]:
    share = view.for_every_group(view.transfer_share([axis]))
    if not largest(share) >= least_share:
        return
    # What a link or the whole job has lost since its best detail step, or to its peers, is theirs.
    earlier = _transfer_findings(context)
    is_slow_link = any(isinstance(each.evidence, SlowLink) and each.evidence.axis == axis for each in earlier)
    if is_slow_link or any(each.cause == "job_slowdown" for each in earlier):
        usual = smallest(share, axis=None if is_slow_link else 0)
        share = np.minimum(share, usual / (1 - usual) * (1 - share))
    if context.graph is not None:
        yield _replayed(context, context.graph, axis, view.fix(share))
    else:
        exposed_ms = median(view.in_rows(share, context.rows) * context.group_compute_ms, axis=1)
        yield Exposure(axis, context.rows, exposed_ms / context.step_times_ms)
