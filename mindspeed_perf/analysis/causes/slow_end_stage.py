"""The part of `slow_rank` that interleaving adds: a first or last stage that is slow in every chunk.

An end stage may take longer for its embedding or its output layer, but those are in one chunk each.
"""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.slow_rank import SlowRank
from mindspeed_perf.analysis.causes.slow_rank.peer import ranks_to_trace
from mindspeed_perf.analysis.causes.slow_rank.suspects import Reference
from mindspeed_perf.analysis.finding import Finding, Remedy, hosts_of
from mindspeed_perf.analysis.gains import work_after
from mindspeed_perf.analysis.groups import by_group, group_ids
from mindspeed_perf.analysis.numbers import largest, median
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array

_LEAST_FACTOR, _LEAST_FACTOR_ON_CPU = 1.08, 1.3


def find(context: Context) -> list[Finding[SlowRank]]:
    graph, options = context.graph, context.options
    if graph is None or options.chunks < 2 or context.layers is None or not options.layers_are_alike:
        return []
    events, work_ms = graph.compute[0], work_after(graph, context.fixes_of(context.findings))
    column = graph.column[events]
    rank_chunk = group_ids(column, graph.chunk[events])
    stage = by_group(np.minimum, rank_chunk, context.stage_of[column])
    if len(np.unique(stage)) < options.stages:
        return []
    # Of each stage's quickest chunk on its quickest rank.
    chunk_ms = by_group(np.minimum, stage, by_group(np.add, rank_chunk, work_ms))
    layer_ms = chunk_ms / np.array(context.layers)[:, None]
    findings = []
    for end in (0, options.stages - 1):
        factor = float(median(layer_ms[end] / median(np.delete(layer_ms, end, axis=0), axis=0)))
        columns = np.flatnonzero(context.stage_of == end)
        # Several devices are slow together only because their host is.
        is_one_suspect = len(hosts_of(context.places(columns))) == 1 or np.ptp(context.group_of[columns]) == 0
        is_slow = factor >= (_LEAST_FACTOR_ON_CPU if context.on_cpu else _LEAST_FACTOR)
        if is_slow and is_one_suspect and not context.retries_often(columns).any():
            findings.append(_finding(context, columns, factor))
    return [finding for finding in findings if context.matters(finding)]


def _finding(context: Context, columns: Array, factor: float) -> Finding[SlowRank]:
    def fix(graph: StepGraph) -> tuple[Array, Array]:
        events, work_ms = graph.compute
        own = np.isin(graph.column[events], columns)
        return events[own], work_ms[own] * (1 - 1 / factor)

    places, groups = context.places(columns), np.unique(context.group_of[columns])
    hosts = hosts_of(places)
    evidence = SlowRank(
        factor,
        Reference.OTHER_STAGES,
        slow_groups=len(groups),
        group_members=places,
        names_groups=len(places) > len(groups),
        names_hosts=1 < len(places) == sum(place.host in hosts for place in context.run.ranks),
        detail_step=None,
        from_trace=context.run.trace is not None,
        may_be_routing=context.may_be_routing,
        to_trace=ranks_to_trace(context, places, places, len(places) > len(groups)),
    )
    lost_ms = largest(context.group_compute_ms[:, groups], axis=1) * (1 - 1 / factor)
    return context.finding(evidence, places, fix=fix, lost_ms=lost_ms, remedy=Remedy(hosts_to_check=hosts))
