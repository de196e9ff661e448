"""Who waits for whom in a collective, from the process groups' sequence numbers and the hosts' calls."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Dict, Iterator

from mindspeed_perf.analysis.health.positions import COMPUTE_KEYS, RankStatus
from mindspeed_perf.analysis.sources.records import GroupProgress
from mindspeed_perf.schema.spans import SpanKind

_MICROBATCH_KEYS = frozenset((*COMPUTE_KEYS, SpanKind.P2P.key, SpanKind.P2P_WAIT.key))
#: One process group, as each of its members has recorded it.
_Group = Dict[int, GroupProgress]


@dataclass(frozen=True)
class Wait:
    """Ranks that have entered a collective, and the members of its group that have not."""

    ranks: list[int]
    absent: list[int]
    #: None if the host has run on, so that only the counters show the collective.
    op: str | None
    #: What Megatron uses the group for.
    roles: tuple[str, ...]
    #: None if the members do not count alike.
    sequence: int | None


def find_waits(statuses: dict[int, RankStatus]) -> list[Wait]:
    """Each is within one process group, and a rank can be in several. Those that say most come first."""
    by_identity: dict[tuple[str, tuple[range, ...]], _Group] = {}
    for rank, status in statuses.items():
        for progress in status.beat.groups:
            if sum(map(len, progress.members)) > 1:
                by_identity.setdefault((progress.name, progress.members), {})[rank] = progress
    # A small group says more about who is late than the world does.
    groups = sorted(by_identity.values(), key=len)
    return [
        *(wait for group in groups for wait in _host_waits(group, statuses)),
        *(wait for group in groups for wait in _counter_waits(group, statuses)),
    ]


def join_waits(waits: list[Wait]) -> list[Wait]:
    """A rank keeps only its first wait. Equal waits in parallel groups become one. The largest is first."""
    joined: dict[tuple[object, ...], Wait] = {}
    placed: set[int] = set()
    for wait in waits:
        if ranks := [rank for rank in wait.ranks if rank not in placed]:
            placed.update(ranks)
            key = (wait.op, wait.roles, wait.sequence)
            merged = joined.setdefault(key, Wait([], [], wait.op, wait.roles, wait.sequence))
            merged.ranks.extend(ranks)
            merged.absent.extend(wait.absent)
    return sorted(
        (
            Wait(sorted(one.ranks), sorted(set(one.absent)), one.op, one.roles, one.sequence)
            for one in joined.values()
        ),
        key=lambda wait: -len(wait.ranks),
    )


def _host_waits(group: _Group, statuses: dict[int, RankStatus]) -> Iterator[Wait]:
    """Hosts that are inside a collective of this group. A transfer does not concern all members."""
    callers: dict[str, set[int]] = {}
    for rank, progress in group.items():
        call = statuses[rank].beat.collective
        if call is None or call.group != progress.name:
            continue
        if not (statuses[rank].device_is_behind or call.op.endswith(("send", "recv"))):
            callers.setdefault(call.op, set()).add(rank)
    inside = {rank for ranks in callers.values() for rank in ranks}
    for op, ranks in callers.items():
        progress = group[min(ranks)]
        counts = {group[rank].enqueued for rank in ranks}
        sequence = counts.pop() if len(counts) == 1 else None
        absent = {rank for part in progress.members for rank in part if rank in statuses} - ranks
        if sequence is not None and not _carries_transfers(progress, statuses[min(ranks)]):
            # A host that only enqueued the collective has entered it, and has gone on.
            absent -= {rank for rank, other in group.items() if (other.enqueued or 0) >= sequence} - inside
        if absent:
            yield Wait(sorted(ranks), sorted(absent), op, progress.roles, sequence)


def _counter_waits(group: _Group, statuses: dict[int, RankStatus]) -> Iterator[Wait]:
    """Ranks that have come further in this group than another member."""
    first = min(group)
    by_stage: dict[int, list[int]] = {}
    for rank in group:
        by_stage.setdefault(statuses[rank].log.place.stage, []).append(rank)
    if len(by_stage) > 1:
        # A host runs ahead of its device, and so may enqueue what another stage has not reached. That is
        # not what holds up a device which is still in a microbatch or in a transfer.
        outside = [rank for rank in group if _MICROBATCH_KEYS.isdisjoint(statuses[rank].oldest_kinds)]
        if not _carries_transfers(group[first], statuses[first]):
            yield from _ahead_of_others(group, list(group), outside)
        elif 0 < len(waiting := [rank for rank in outside if group[rank].unfinished]) < len(group):
            yield Wait(waiting, sorted(set(group) - set(waiting)), None, group[first].roles, None)
    for ranks in by_stage.values():
        if len(ranks) > 1:
            yield from _ahead_of_others(group, ranks, ranks)


def _ahead_of_others(group: _Group, members: list[int], candidates: list[int]) -> Iterator[Wait]:
    for counter in ("enqueued", "started"):
        counts = {rank: getattr(group[rank], counter) for rank in members}
        least = min((count for count in counts.values() if count is not None), default=0)
        if ahead := [rank for rank in candidates if (counts[rank] or 0) > least]:
            absent = [rank for rank in members if counts[rank] == least]
            yield Wait(ahead, absent, None, group[members[0]].roles, least + 1)


def _carries_transfers(progress: GroupProgress, status: RankStatus) -> bool:
    """Some backends count sends and receives too, of which stages make different numbers."""
    if "world" in progress.roles and status.log.place.stages == 2 and status.log.header.layout.chunks > 1:
        return True  # Megatron sends one direction of overlapped transfers through the default group.
    return any("pipeline" in role for role in progress.roles)
