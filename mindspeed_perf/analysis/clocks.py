"""Puts hosts on one clock, from what a step itself shows. Done anew for each step, it follows drift."""

from __future__ import annotations

import statistics

import numpy as np

from mindspeed_perf.analysis.groups import medians_by_group
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.layout import Rank

# Ranks leave a step at about the same time; that settles only what nothing better does.
_STEP_END_WEIGHT = 1e-6
_MOST_PASSES = 200


def shifts_ms(
    ranks: list[Rank],
    step_ends_ms: Array,
    flights: tuple[Array, Array, Array],
    sync_ends: tuple[Array, Array],
) -> Array:
    """What to add to each rank's times. The first rank with any keeps its own clock.

    flights: for each message its sender, its receiver, and the time from posting to arrival as recorded.
    sync_ends: for each gradient sync its rank and its end.
    """
    names, node_of = np.unique([place.node for place in ranks], return_inverse=True)
    nodes = len(names)
    if nodes == 1:
        return np.zeros(len(ranks))
    ends_ms = medians_by_group(node_of, step_ends_ms, nodes)
    rough_ms = -np.nan_to_num(ends_ms)

    quickest = _quickest(node_of[flights[0]], node_of[flights[1]], flights[2])
    # Each says: the second node's shift, less the first's, is this much.
    gaps = [
        (a, b, (quickest[b, a] - ms) / 2) for (a, b), ms in quickest.items() if a < b and (b, a) in quickest
    ]
    gaps += _sync_gaps(ranks, node_of, *sync_ends)
    normal, target = np.diag(np.full(nodes, _STEP_END_WEIGHT)), np.zeros(nodes)
    for a, b, gap_ms in gaps:
        rest_ms = gap_ms - rough_ms[b] + rough_ms[a]
        for own, other, sign in ((a, b, -1), (b, a, 1)):
            normal[own, own] += 1
            normal[own, other] -= 1
            target[own] += sign * rest_ms
    shift_ms = rough_ms + np.linalg.solve(normal, target)

    # Whatever the estimate, nothing arrives before it is sent.
    for _ in range(_MOST_PASSES):
        early = [(a, b, ms) for (a, b), ms in quickest.items() if ms + shift_ms[b] - shift_ms[a] < -1e-6]
        if not early:
            break
        for a, b, ms in early:
            shift_ms[b] = max(shift_ms[b], shift_ms[a] - ms)
    reference = node_of[np.argmax(np.isfinite(step_ends_ms))]
    return np.asarray(shift_ms[node_of] - shift_ms[reference])


def _quickest(senders: Array, receivers: Array, flight_ms: Array) -> dict[tuple[int, int], float]:
    """The quickest message each way is assumed to take equally long, as NTP assumes."""
    crossing = np.flatnonzero(senders != receivers)
    if not len(crossing):
        return {}
    nodes = int(receivers.max()) + 1
    routes = senders[crossing] * nodes + receivers[crossing]
    order = np.argsort(routes, kind="stable")  # Quick, since a rank's messages come together.
    routes = routes[order]
    firsts = np.flatnonzero(np.diff(routes, prepend=-1))
    least_ms = np.minimum.reduceat(flight_ms[crossing[order]], firsts)
    return {divmod(route, nodes): ms for route, ms in zip(routes[firsts].tolist(), least_ms.tolist())}


def _sync_gaps(
    ranks: list[Rank], node_of: Array, columns: Array, ends_ms: Array
) -> list[tuple[int, int, float]]:
    """The replicas of one shard finish summing their gradients together."""
    leaders: dict[tuple[int, int], tuple[int, float]] = {}
    gaps: dict[tuple[int, int], list[float]] = {}
    for column, end_ms in dict(zip(columns.tolist(), ends_ms.tolist())).items():
        place, node = ranks[column], int(node_of[column])
        leader, leader_end_ms = leaders.setdefault((place.stage, place.tp_rank), (node, end_ms))
        if leader != node:
            gaps.setdefault((leader, node), []).append(leader_end_ms - end_ms)
    return [(a, b, statistics.median(values)) for (a, b), values in gaps.items()]
