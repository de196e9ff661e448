"""A pair of pipeline neighbours, or a data-parallel group, whose transfers are slower than others'."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.finding import Evidence, Finding, Remedy, hosts_of
from mindspeed_perf.analysis.groups import by_group, group_ids, members_of
from mindspeed_perf.analysis.job_facts import rank_attribute
from mindspeed_perf.analysis.numbers import plain_median
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.layout import Rank
from mindspeed_perf.schema.spans import SpanKind

_LEAST_FACTOR = 2.0
# Stages hold different amounts of parameters, and a trace does not say how many.
_LEAST_FACTOR_ACROSS_STAGES = 3.0
_FEWEST_TRANSFERS = 4


@dataclass(frozen=True)
class SlowLink(Evidence):
    cause = "slow_link"
    #: "pp", "dp", "tp", "cp" or "ep".
    axis: str
    slowest: Sequence[Rank]
    #: The slowest path's time, over `normal_ms`.
    factor: float
    normal_ms: float
    slow_paths: int
    #: `normal_ms` is the group's own time in an earlier detail step, and not that of others.
    against_own_past: bool = False


class _Path(NamedTuple):
    columns: Array
    events: Array
    #: Transfer times, from the moment that all sides had arrived.
    times_ms: Array
    #: Paths of one family should be equally quick, after dividing by their size.
    family: object
    size: float = 1.0


class _SlowPath(NamedTuple):
    path: _Path
    factor: float
    normal_ms: float


def find(context: Context) -> list[Finding[SlowLink]]:
    graph, trace = context.graph, context.run.trace
    if graph is None:
        return []
    slow_pairs = _slow_paths(list(_pipeline_pairs(context, graph)), _LEAST_FACTOR)
    # An overlapped sync shows only its exposed part, which differs by stage for good reasons.
    overlapped = context.options.overlaps_gradient_sync or (
        trace is not None and "separate-grads-all-reduce" in trace.optypes
    )
    groups = list(_replica_groups(context, graph, by_stage=overlapped))
    slow_groups = _slow_paths(groups, _LEAST_FACTOR if overlapped else _LEAST_FACTOR_ACROSS_STAGES)
    return [
        *_findings(context, graph, "pp", slow_pairs),
        *_findings(context, graph, "dp", slow_groups),
    ]


def _crosses_hosts(context: Context, columns: Array) -> bool:
    """A link between hosts is slower than one inside a host by design."""
    return len(hosts_of(context.places(columns))) > 1


def _pipeline_pairs(context: Context, graph: StepGraph) -> Iterator[_Path]:
    links = graph.links
    low, high = np.minimum(links.sender, links.receiver), np.maximum(links.sender, links.receiver)
    for members in members_of(group_ids(low, high)):
        columns, events = np.array([low[members[0]], high[members[0]]]), links.event[members]
        if links.seen[members].sum() >= _FEWEST_TRANSFERS:
            # Transfers that nobody was seen waiting for still count in a link's favour.
            yield _Path(
                columns, events, graph.delays.take(events, axis=0).ravel(), _crosses_hosts(context, columns)
            )


def _replica_groups(context: Context, graph: StepGraph, by_stage: bool) -> Iterator[_Path]:
    syncs = np.flatnonzero(graph.kind == SpanKind.GRAD_SYNC)
    stage_of = context.stage_of[graph.column[syncs]]
    shard_of = rank_attribute(context.run, "tp_rank")[graph.column[syncs]]
    for members in members_of(group_ids(stage_of, shard_of)):
        events, stage = syncs[members], int(stage_of[members[0]])
        columns, member_of = np.unique(graph.column[events], return_inverse=True)
        if len(columns) > 1:
            # The quickest member's time, since the others may have come early and waited.
            times_ms = by_group(np.add, member_of, graph.delays[events]).min(axis=0)
            family = (_crosses_hosts(context, columns), stage if by_stage else None)
            yield _Path(columns, events, times_ms, family, _parameters(context, stage))


def _parameters(context: Context, stage: int) -> float:
    """Roughly, in layers."""
    if context.layers is None:
        return 1.0
    is_an_end = stage in (0, len(context.layers) - 1)
    return context.layers[stage] + (context.options.embedding_in_layers if is_an_end else 0)


def _slow_paths(paths: list[_Path], least_factor: float) -> list[_SlowPath]:
    families: dict[object, list[_Path]] = {}
    for path in paths:
        if len(path.times_ms) >= _FEWEST_TRANSFERS:
            families.setdefault(path.family, []).append(path)
    slow = []
    for family in families.values():
        if len(family) < 2:
            continue
        usual = np.array([plain_median(path.times_ms) / path.size for path in family])
        for path, own, others in zip(family, usual, _median_of_others(usual)):
            normal_ms = float(others * path.size)
            # Its quicker transfers must be slow too, or it is noise.
            if (
                own > least_factor * others > 0
                and np.percentile(path.times_ms, 25) > least_factor * normal_ms
            ):
                slow.append(_SlowPath(path, float(own / others), normal_ms))
    return slow


def _median_of_others(values: Array) -> Array:
    order = np.argsort(values)
    position = np.argsort(order)
    # The two middle places among the others. Those at or above a value's own place move up by one.
    low, high = (len(values) - 2) // 2, (len(values) - 1) // 2
    middles = [values[order[middle + (position <= middle)]] for middle in (low, high)]
    return np.asarray(np.mean(middles, axis=0))


def _findings(
    context: Context, graph: StepGraph, axis: str, slow: list[_SlowPath]
) -> list[Finding[SlowLink]]:
    if not slow:
        return []
    events = np.concatenate([each.path.events for each in slow])
    saved_ms = np.concatenate([graph.delays[each.path.events] * (1 - 1 / each.factor) for each in slow])
    gain = graph.gain(events, saved_ms)
    if gain < context.least_gain:
        return []
    worst = max(slow, key=lambda each: each.factor)
    places = context.places(np.unique(np.concatenate([each.path.columns for each in slow])))
    evidence = SlowLink(axis, context.places(worst.path.columns), worst.factor, worst.normal_ms, len(slow))
    return [Finding(evidence, places, gain, Remedy(hosts_to_check=hosts_of(places)))]
