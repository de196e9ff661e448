"""A rank, a TP, CP or EP group, or a whole host that computes more slowly than its peers."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Sequence

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.slow_rank.detail_check import check_against_details, check_past_episode
from mindspeed_perf.analysis.causes.slow_rank.peer import RanksToTrace, ranks_to_trace
from mindspeed_perf.analysis.causes.slow_rank.suspects import (
    Reference,
    Suspect,
    find_suspects,
    slow_in_update,
)
from mindspeed_perf.analysis.finding import Evidence, Finding, Remedy, hosts_of
from mindspeed_perf.analysis.numbers import largest
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.layout import Rank

# Suspects share a finding if they are about as slow in the same steps. Fixing only one would gain nothing.
_SAME_STEPS, _SAME_STEPS_ON_A_HOST = 0.85, 0.5
_SAME_FACTOR, _SAME_FACTOR_ON_A_HOST = 1.06, 1.25
_MOST_FINDINGS = 6


@dataclass(frozen=True)
class SlowRank(Evidence):
    cause = "slow_rank"
    explains_slow_compute = True
    #: Of the slowest group, or the slowest member of one.
    factor: float
    reference: Reference
    slow_groups: int
    #: The ranks whose compute is slow. The finding names fewer if one is also slow in the optimizer's update.
    group_members: Sequence[Rank]
    #: It names whole groups, and cannot tell their members apart.
    names_groups: bool
    #: It names every rank of its hosts, and more than one.
    names_hosts: bool
    #: The last detail step, if the finding rests on that.
    detail_step: int | None
    from_trace: bool
    may_be_routing: bool
    to_trace: RanksToTrace | None


def find(context: Context) -> list[Finding[SlowRank]]:
    suspects = find_suspects(context)
    is_current = [each.episode.continues and each.episode.is_lasting for each in suspects]
    current = [each for each, chosen in zip(suspects, is_current) if chosen]
    if context.group_view is not None:
        current = check_against_details(context, context.group_view, current)
    others = [each for each, chosen in zip(suspects, is_current) if not chosen]
    clusters = [
        *_clusters(context, current),
        *(check_past_episode(context, cluster) for cluster in _clusters(context, others)),
    ]
    findings: list[Finding[SlowRank]] = []
    for cluster in filter(None, clusters):
        finding = _finding(context, cluster)
        if context.matters(finding, after=findings):
            findings.append(finding)
    return findings


def _clusters(context: Context, suspects: list[Suspect]) -> list[list[Suspect]]:
    """Each begins with its slowest suspect."""
    host_of = [context.run.ranks[column].host for column in np.unique(context.group_of, return_index=True)[1]]

    def likeness(one: Suspect, other: Suspect) -> float:
        """At least 1 if they belong together."""
        on_a_host = host_of[one.group] == host_of[other.group]
        shared = len(np.intersect1d(one.episode.rows, other.episode.rows, assume_unique=True))
        overlap = shared / (len(one.episode.rows) + len(other.episode.rows) - shared)
        in_time = overlap / (_SAME_STEPS_ON_A_HOST if on_a_host else _SAME_STEPS)
        in_size = (_SAME_FACTOR_ON_A_HOST if on_a_host else _SAME_FACTOR) * other.factor / one.factor
        return min(in_time, in_size) * (one.episode.continues == other.episode.continues)

    clusters: list[list[Suspect]] = []
    for suspect in sorted(suspects, key=lambda each: (not each.episode.continues, -each.factor)):
        scores = [likeness(cluster[0], suspect) for cluster in clusters]
        if max(scores, default=0) >= 1 or (len(clusters) >= _MOST_FINDINGS and max(scores) > 0):
            clusters[int(np.argmax(scores))].append(suspect)
        elif len(clusters) < 2 * _MOST_FINDINGS:
            clusters.append([suspect])
    return clusters


def _finding(context: Context, suspects: list[Suspect]) -> Finding[SlowRank]:
    worst, view = suspects[0], context.group_view
    if len(suspects) == 1 and not (worst.is_confirmed or worst.slow_in_update):
        worst = worst._replace(slow_in_update=slow_in_update(context, worst.group, worst.episode))
        suspects = [worst]
    groups = [suspect.group for suspect in suspects]
    saved_share = np.zeros(context.group_compute_ms.shape)
    for suspect in suspects:
        saved_share[:, suspect.group] = 1 - 1 / (
            suspect.factor if suspect.factors is None else suspect.factors
        )

    def fix(graph: StepGraph) -> tuple[Array, Array]:
        events, work_ms = graph.compute
        group = context.group_of[graph.column[events]]
        own = np.isin(group, groups)
        return events[own], work_ms[own] * saved_share[context.positions(graph.rows)].T[group[own]]

    slow: list[int] = []
    named: list[int] = []
    for suspect in suspects:
        columns = suspect.members.columns if suspect.members else context.columns_of(suspect.group).tolist()
        slow += columns
        named += suspect.slow_in_update or columns
    places = context.places(set(named))
    names_members = any(suspect.members or suspect.slow_in_update for suspect in suspects)
    on_host = Counter(place.host for place in context.run.ranks)
    hosts = hosts_of(places)
    rests_on_details = view is not None and worst.is_confirmed and worst.episode.continues
    members, names_groups = context.places(set(slow)), len(slow) > len(suspects) and not names_members
    evidence = SlowRank(
        worst.members.factor if worst.members else worst.factor,
        worst.reference,
        slow_groups=len(suspects),
        group_members=members,
        names_groups=names_groups,
        names_hosts=0 < len(hosts) < len(places) == sum(on_host[host] for host in hosts),
        detail_step=int(view.details.rank_steps.steps[-1]) if view and rests_on_details else None,
        from_trace=context.run.trace is not None,
        may_be_routing=context.may_be_routing or (context.has_experts and not worst.episode.is_lasting),
        to_trace=ranks_to_trace(context, places, members, names_groups),
    )
    lost_ms = largest((saved_share * context.group_compute_ms)[:, groups], axis=1)
    remedy = Remedy(hosts_to_check=hosts)
    return context.finding(evidence, places, worst.episode, fix=fix, lost_ms=lost_ms, remedy=remedy)
