"""Who waits for whom in a collective, from the process groups' sequence numbers and the hosts' calls."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator

from mindspeed_perf.analysis.health.positions import COMPUTE_KEYS, RankStatus
from mindspeed_perf.analysis.sources.records import GroupProgress
from mindspeed_perf.schema.spans import SpanKind

_MICROBATCH_KEYS = (*COMPUTE_KEYS, SpanKind.P2P.key, SpanKind.P2P_WAIT.key)


@dataclass(frozen=True)
class Wait:
    """Ranks that have entered a collective, and the members of its group that have not."""

    ranks: list[int]
    absent: list[int]
    #: None if the host has run on, so that only the sequence numbers show the collective.
    op: str | None
    #: What Megatron uses the group for.
    roles: tuple[str, ...]
    #: None if the members do not count alike.
    sequence: int | None


def find_waits(statuses: dict[int, RankStatus]) -> list[Wait]:
    """A rank is in one wait at most. Like waits in parallel groups are joined. The largest comes first."""
    progress: dict[tuple[str, tuple[range, ...]], dict[int, GroupProgress]] = {}
    for rank, status in statuses.items():
        for group in status.beat.groups:
            progress.setdefault((group.name, group.members), {})[rank] = group
    waits = [wait for group in progress.values() for wait in _host_waits(group, statuses)]
    # A small group says more about who is late than the world does.
    for group_progress in sorted(progress.values(), key=len):
        waits += _sequence_waits(group_progress, statuses)

    joined: dict[tuple[object, ...], Wait] = {}
    placed: set[int] = set()
    for wait in waits:
        if ranks := [rank for rank in wait.ranks if rank not in placed]:
            placed.update(ranks)
            key = (wait.op, wait.roles, wait.sequence)
            whole = joined.setdefault(key, Wait([], [], wait.op, wait.roles, wait.sequence))
            whole.ranks.extend(ranks)
            whole.absent.extend(wait.absent)
    return sorted(
        (
            Wait(sorted(one.ranks), sorted(set(one.absent)), one.op, one.roles, one.sequence)
            for one in joined.values()
        ),
        key=lambda wait: -len(wait.ranks),
    )


def _host_waits(progress: dict[int, GroupProgress], statuses: dict[int, RankStatus]) -> Iterator[Wait]:
    """Hosts that are inside a collective of this group. A transfer does not concern all members."""
    callers: dict[str, set[int]] = {}
    for rank, group in progress.items():
        status = statuses[rank]
        op = status.position.collective or ""
        if status.collective_group == group and not (is_behind(status) or op.endswith(("send", "recv"))):
            callers.setdefault(op, set()).add(rank)
    inside = {rank for ranks in callers.values() for rank in ranks}
    for op, ranks in callers.items():
        group = progress[min(ranks)]
        counts = {progress[rank].enqueued for rank in ranks}
        sequence = counts.pop() if len(counts) == 1 else None
        absent = [
            rank for rank in statuses if rank not in ranks and any(rank in part for part in group.members)
        ]
        if sequence is not None and not _carries_transfers(group, statuses[min(ranks)]):
            # A host that only enqueued the collective has entered it, and has gone on.
            entered = {rank for rank, other in progress.items() if (other.enqueued or 0) >= sequence} - inside
            absent = [rank for rank in absent if rank not in entered]
        if absent:
            yield Wait(sorted(ranks), absent, op, group.roles, sequence)


def _sequence_waits(progress: dict[int, GroupProgress], statuses: dict[int, RankStatus]) -> Iterator[Wait]:
    """Ranks that have come further in this group than another member."""
    first = min(progress)
    by_stage: dict[int, list[int]] = {}
    for rank in progress:
        by_stage.setdefault(statuses[rank].log.place.stage, []).append(rank)
    comparisons = [(ranks, ranks) for ranks in by_stage.values()]
    if len(by_stage) > 1 and not _carries_transfers(progress[first], statuses[first]):
        # A host runs ahead of its device, and so may enqueue what another stage has not reached. That is
        # not what holds up a device which is still in a microbatch or in a transfer.
        comparisons.insert(
            0, (list(progress), [rank for rank in progress if not _in_microbatch(statuses[rank])])
        )
    for members, candidates in comparisons:
        for counter in ("enqueued", "started"):
            counts = {rank: getattr(progress[rank], counter) for rank in members}
            least = min((count for count in counts.values() if count is not None), default=0)
            if ahead := [rank for rank in candidates if (counts[rank] or 0) > least]:
                absent = [rank for rank in members if counts[rank] == least]
                yield Wait(ahead, absent, None, progress[first].roles, least + 1)


def _carries_transfers(group: GroupProgress, status: RankStatus) -> bool:
    """Some backends count sends and receives too, of which stages make different numbers."""
    if "world" in group.roles and status.log.place.stages == 2 and status.log.header.layout.chunks > 1:
        return True  # Megatron sends one direction of overlapped transfers through the default group.
    return any("pipeline" in role for role in group.roles)


def is_behind(status: RankStatus) -> bool:
    return status.position.device is not None and status.position.device.state == "behind"


def oldest_kinds(status: RankStatus) -> list[str]:
    """The kinds of the spans around the rank's oldest unfinished work, the outermost first."""
    device = status.position.device
    spans = device.open_spans if device and is_behind(status) else status.position.open_spans
    return [span.kind for span in spans]


def _in_microbatch(status: RankStatus) -> bool:
    return any(kind in _MICROBATCH_KEYS for kind in oldest_kinds(status))
