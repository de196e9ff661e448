"""Pipeline pairs and data-parallel groups whose transfers are slower than others', or than they were."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator, NamedTuple, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mindspeed_perf.analysis.causes.communication import link_times
from mindspeed_perf.analysis.causes.communication.link_times import LinkTimes
from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.group_view import InsideCompute
from mindspeed_perf.analysis.episodes import Episode
from mindspeed_perf.analysis.finding import Finding, Remedy, hosts_of
from mindspeed_perf.analysis.groups import members_of
from mindspeed_perf.analysis.numbers import dense_ids, largest, mean, median
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.layout import Rank
from mindspeed_perf.schema.spans import SpanKind

# On CPUs a transfer's time is mostly the wait for a free core.
LEAST_FACTOR, LEAST_FACTOR_ON_CPU = 2.0, 4.0
# Stages hold different amounts of parameters, and a trace does not say how many.
_LEAST_FACTOR_ACROSS_STAGES = 3.0
# One host can be at an end of most pairs, but in no more than half of the DP groups.
_HEALTHY_QUANTILE = {"pp": 0.25, "dp": 0.5}
_FEWEST_STEPS, _STEPS_OF_A_LEVEL = 3, 5
_LEAST_AGREEMENT = 0.6
_MOST_FAULTS = 6


@dataclass(frozen=True)
class SlowLink(InsideCompute):
    cause = "slow_link"
    varies_by_step = True
    #: "pp", "dp", "tp", "cp" or "ep".
    axis: str
    slowest: Sequence[Rank]
    #: The slowest path's time, over `normal_ms`.
    factor: float
    normal_ms: float
    slow_paths: int
    #: `normal_ms` is the link's own time in other steps, and not that of other links.
    against_own_past: bool = False
    #: Every slow link has an end on this host, and on no other.
    shared_host: str | None = None
    compute_share: Array | float = 0.0

    @property
    def explains_slow_compute(self) -> bool:
        return self.axis not in ("pp", "dp")


class _Link(NamedTuple):
    axis: str
    columns: Array
    hosts: frozenset[str]
    #: By analysed step. NaN where it was not measured.
    time_ms: Array
    normal_ms: Array
    is_slow: Array
    against_own_past: bool


def find(context: Context) -> list[Finding[SlowLink]]:
    trace, slow = context.run.trace, []
    if context.graph is not None and (pairs := link_times.pipeline_pairs(context, context.graph)):
        slow += _slow_links(context, pairs, LEAST_FACTOR)
    # An overlapped sync shows only its exposed part, which differs by stage for good reasons.
    overlapped = context.options.overlaps_gradient_sync or (
        trace is not None and "separate-grads-all-reduce" in trace.optypes
    )
    if groups := link_times.replica_groups(context, by_stage=overlapped):
        slow += _slow_links(context, groups, LEAST_FACTOR if overlapped else _LEAST_FACTOR_ACROSS_STAGES)
    findings = [
        _finding(context, links, episode)
        for links in _faults(context, slow)
        for episode in context.episodes(_cost(links[0]), least=1e-9)
        if len(episode.rows) >= min(_FEWEST_STEPS, len(context.rows))
    ]
    return [finding for finding in findings if context.matters(finding)]


def _slow_links(context: Context, links: LinkTimes, least_over_peers: float) -> list[_Link]:
    time_ms = np.where(links.time_ms > 0, links.time_ms, np.nan)
    peers_ms = np.full(time_ms.shape, np.nan)
    for family in members_of(dense_ids(links.family)):
        healthy_ms = _low_quantile(time_ms[:, family] / links.size[family], _HEALTHY_QUANTILE[links.axis])
        peers_ms[:, family] = healthy_ms[:, None] * links.size[family]
    own_ms = _own_level(time_ms)
    if links.axis == "dp" or len(links.columns) > 1:
        # What happens to every link is a slowdown of the whole job.
        own_ms = own_ms * np.fmax(_low_quantile(time_ms / own_ms, 0), 1)[:, None]
    beyond_peers = time_ms > least_over_peers * peers_ms
    least = LEAST_FACTOR_ON_CPU if context.on_cpu else LEAST_FACTOR
    is_slow = beyond_peers | (time_ms > least * own_ms)
    # A link that was once quick tells best what it can do.
    was_quick = own_ms < least_over_peers * peers_ms
    normal_ms = np.where(beyond_peers & ~was_quick, peers_ms, own_ms)
    normal_ms = np.where(np.isnan(normal_ms), peers_ms, normal_ms)
    positions = context.positions(links.rows)

    def in_all_steps(values: Array) -> Array:
        spread = np.full(len(context.rows), np.nan)
        spread[positions] = values
        return spread

    return [
        _Link(
            links.axis,
            links.columns[link],
            frozenset(hosts_of(context.places(links.columns[link]))),
            in_all_steps(time_ms[:, link]),
            in_all_steps(normal_ms[:, link]),
            in_all_steps(is_slow[:, link]) > 0,
            against_own_past=bool(2 * beyond_peers[:, link].sum() < is_slow[:, link].sum()),
        )
        for link in np.flatnonzero(is_slow.sum(axis=0) >= min(_FEWEST_STEPS, len(positions)))
    ]


def _low_quantile(values: Array, quantile: float) -> Array:
    """By step: that quantile of the measured links, rounded down to one of them."""
    place = (np.maximum(np.isfinite(values).sum(axis=1) - 1, 0) * quantile).astype(int)
    return np.asarray(np.sort(values, axis=1)[np.arange(len(values)), place])


def _own_level(time_ms: Array) -> Array:
    """As one row: each link's usual time in the steps in which it was quick. NaN in a very short run."""
    if len(time_ms) < 2 * _FEWEST_STEPS:
        return np.full((1, time_ms.shape[1]), np.nan)
    steps = _STEPS_OF_A_LEVEL if len(time_ms) >= 4 * _STEPS_OF_A_LEVEL else _FEWEST_STEPS
    windows = np.sort(sliding_window_view(time_ms, steps, axis=0), axis=2)
    best_ms = np.fmin.reduce(windows[:, :, steps // 2], axis=0)
    return np.asarray(median(np.where(time_ms <= LEAST_FACTOR * best_ms, time_ms, np.nan), axis=0))[None]


def _cost(link: _Link) -> Array:
    """By analysed step: its extra time in the steps in which it was slow."""
    return np.asarray((link.time_ms - link.normal_ms) * link.is_slow)


def _faults(context: Context, slow: list[_Link]) -> Iterator[list[_Link]]:
    """Links that are slow in the same steps, with the one whose times tell most about it in front."""
    microbatches = np.nan_to_num(median(context.figure("microbatches")), nan=1)
    transfers = {"dp": 1, "pp": 2 * microbatches * context.options.chunks}
    slow = sorted(slow, key=lambda link: -mean(_cost(link)) * transfers[link.axis])
    for _ in range(_MOST_FAULTS):
        if not slow:
            return
        together = [_are_one_fault(slow[0], link) for link in slow]
        links = [link for link, belongs in zip(slow, together) if belongs]
        # A DP group is measured in every step, and a pair only in those that are replayed.
        yield sorted(links, key=lambda link: link.axis != "dp")
        slow = [link for link, belongs in zip(slow, together) if not belongs]


def _are_one_fault(one: _Link, other: _Link) -> bool:
    measured = np.isfinite(one.time_ms + other.time_ms)
    both, either = (one.is_slow & other.is_slow).sum(), ((one.is_slow | other.is_slow) & measured).sum()
    is_related = one.axis == other.axis or bool(one.hosts & other.hosts)
    return is_related and bool(both >= _LEAST_AGREEMENT * either)


def _finding(context: Context, links: list[_Link], episode: Episode) -> Finding[SlowLink]:
    active = context.positions(episode.rows)
    time_ms = np.array([mean(link.time_ms[active]) for link in links])
    normal_ms = np.array([mean(link.normal_ms[active]) for link in links])
    worst = int(np.argmax(np.nan_to_num(time_ms / normal_ms)))
    places = context.places(np.unique(np.concatenate([link.columns for link in links])))
    shared = frozenset.intersection(*(link.hosts for link in links))
    shared_host = min(shared) if len(shared) == 1 and len(hosts_of(places)) > 1 else None
    if shared_host is not None:
        places = [place for place in places if place.host == shared_host]
    evidence = SlowLink(
        links[worst].axis,
        context.places(links[worst].columns),
        float(time_ms[worst] / normal_ms[worst]),
        float(normal_ms[worst]),
        len(links),
        links[worst].against_own_past,
        shared_host,
    )
    lost_ms = largest(np.array([_cost(link) for link in links if link.axis == links[0].axis]), axis=0)
    return context.finding(
        evidence,
        places,
        episode,
        fix=lambda graph: _saved_ms(context, graph, links, normal_ms),
        lost_ms=lost_ms,
        remedy=Remedy(hosts_to_check=hosts_of(places)),
    )


def _saved_ms(
    context: Context, graph: StepGraph, links: list[_Link], normal_ms: Array
) -> tuple[Array, Array]:
    """If each link took its normal time."""
    pairs, of_column = {}, np.full((len(context.run.ranks), len(graph.rows)), np.nan)
    positions = context.positions(graph.rows)
    for link, normal in zip(links, normal_ms):
        if link.axis == "pp":
            pairs[int(link_times.pair_keys(context, link.columns[0], link.columns[1]))] = normal
        else:
            of_column[link.columns] = np.fmax(1 - link.normal_ms[positions] / link.time_ms[positions], 0)
    syncs = np.flatnonzero(np.isin(graph.kind, (SpanKind.GRAD_SYNC, SpanKind.PARAM_GATHER)))
    syncs = syncs[np.isfinite(of_column).any(axis=1)[graph.column[syncs]]]
    keys = link_times.pair_keys(context, graph.links.sender, graph.links.receiver)
    slow_keys = np.array(sorted(pairs), dtype=int)
    chosen = np.isin(keys, slow_keys)
    transfers = graph.links.event[chosen]
    usual_ms = np.array([pairs[key] for key in slow_keys])[np.searchsorted(slow_keys, keys[chosen])]
    saved_ms = (
        graph.delays[syncs] * of_column[graph.column[syncs]],
        np.fmax(graph.delays[transfers] - usual_ms[:, None], 0),
    )
    return np.concatenate((syncs, transfers)), np.concatenate(saved_ms)
