"""Follows a hang to the ranks that wait for nobody."""

from __future__ import annotations

from collections import Counter
from typing import Iterator

from mindspeed_perf.analysis.health.collectives import Wait, is_behind, oldest_kinds
from mindspeed_perf.analysis.health.positions import COMPUTE_KEYS, RankStatus
from mindspeed_perf.analysis.health.suspects import Reason, Suspects
from mindspeed_perf.schema.spans import COMMUNICATION_KEYS, SpanKind


def hang_suspects(statuses: dict[int, RankStatus], waits: list[Wait]) -> Suspects | None:
    for reason, found in _candidates(statuses, waits):
        if found:
            singled_out = len(found) < len(statuses) or found[0].log.place.world_size == 1
            return Suspects([one.rank for one in found], reason) if singled_out else None
    return None


def _candidates(
    statuses: dict[int, RankStatus], waits: list[Wait]
) -> Iterator[tuple[Reason, list[RankStatus]]]:
    """The strongest evidence first."""
    stuck = [one for one in statuses.values() if one.stuck]
    if not stuck:
        return
    yield Reason.DEVICE_ERROR, [one for one in stuck if one.position.device and one.position.device.error]

    ahead = {rank for wait in waits for rank in wait.ranks}
    free = [one for one in stuck if one.rank not in ahead and not _communicates(one)]
    computing = [one for one in free if _computes(one) and not one.position.holds_lock]
    hung_devices = [one for one in computing if is_behind(one)]
    layout = stuck[0].log.header.layout
    # A rank that holds the lock reports no sequence numbers, so its peers inside a layer seem to compute.
    if max(layout.tp_size, layout.cp_size, layout.ep_size) == 1:
        yield Reason.DEVICE_STUCK, hung_devices
    yield Reason.HOLDS_LOCK, [one for one in free if one.position.holds_lock]
    yield (
        Reason.WAITS_FOR_NOBODY,
        [one for one in computing if SpanKind.DATA.key in oldest_kinds(one) and not is_behind(one)],
    )
    yield Reason.DEVICE_STUCK if len(hung_devices) == len(computing) else Reason.WAITS_FOR_NOBODY, computing

    # What follows concludes from where all the others are, so all must have settled.
    running = [one for one in statuses.values() if one.position.state == "running"]
    least_quiet_s = min(one.beat.quiet_s or 0.0 for one in stuck)
    if any(2 * (one.beat.quiet_s or 0.0) > least_quiet_s for one in running):
        return
    awaited = {rank for wait in waits for rank in wait.absent}
    is_whole = len(statuses) >= layout.world_size
    held_up = [one for one in stuck if one.rank not in ahead and _communicates(one)]
    idle = _outside_microbatches(free, held_up, awaited, len(statuses))
    if is_whole or any(one.rank in awaited for one in idle):
        yield Reason.DEVICE_STUCK if all(map(is_behind, idle)) else Reason.WAITS_FOR_NOBODY, idle
    if is_whole and not free:
        yield Reason.STILL_RUNNING, running
        yield Reason.SKIPPED_COLLECTIVE, _outvoted(statuses, waits)


def _outvoted(statuses: dict[int, RankStatus], waits: list[Wait]) -> list[RankStatus]:
    """In a deadlock, the few that most ranks wait for, and then the few that most of those wait for."""
    left, is_minority, waiters_step = set(statuses), False, 0
    for wait in waits:
        inside, absent = left.intersection(wait.ranks), left.intersection(wait.absent)
        if absent and 2 * len(inside) >= len(left):
            left, is_minority = absent, 2 * len(inside) > len(left)
            waiters_step = _step(statuses[min(inside)])
    few = [statuses[rank] for rank in sorted(left)]
    # Ranks that are stuck in a transfer on their way to the collective have not skipped it.
    on_their_way = any(_in_communication_span(one) and _step(one) <= waiters_step for one in few)
    return few if is_minority and not on_their_way and all(one.stuck for one in few) else []


def _communicates(status: RankStatus) -> bool:
    in_collective = status.position.collective is not None and not is_behind(status)
    return status.lost_peer or in_collective or _in_communication_span(status)


def _in_communication_span(status: RankStatus) -> bool:
    return any(kind in COMMUNICATION_KEYS for kind in oldest_kinds(status))


def _computes(status: RankStatus) -> bool:
    kinds = oldest_kinds(status)
    if SpanKind.DATA.key in kinds and not is_behind(status):
        return True
    # Loss functions often hold a collective.
    if SpanKind.LOSS.key in kinds or not any(kind in COMPUTE_KEYS for kind in kinds):
        return False
    # Without interleaving, Megatron waits for the device after each transfer, so the host is not far ahead.
    return _device_is_known(status) or status.log.header.layout.chunks == 1


def _device_is_known(status: RankStatus) -> bool:
    device = status.position.device
    return status.log.header.device_kind == "cpu" or (
        device is not None and device.state in ("behind", "caught_up")
    )


def _step(status: RankStatus) -> int:
    device = status.position.device
    return (device.step if device and is_behind(status) else status.position.step) or 0


def _outside_microbatches(
    free: list[RankStatus], held_up: list[RankStatus], awaited: set[int], all_ranks: int
) -> list[RankStatus]:
    """Of ranks in the set-up, the optimizer, logging or a checkpoint, where any call may be a collective."""
    if not all(_device_is_known(one) or one.position.step is None for one in free):
        return []
    # The optimizer's collectives, once enqueued everywhere, wait unseen for any device that is further back.
    earliest = min((_step(one) for one in held_up if is_behind(one)), default=None)
    if earliest is not None:
        free = [one for one in free if _step(one) < earliest or not (is_behind(one) or _in_optimizer(one))]
    is_awaited = any(one.rank in awaited for one in free)
    if is_awaited:
        free = [one for one in free if one.rank in awaited]
    free = [one for one in free if is_behind(one) and _in_optimizer(one)] or free
    if is_awaited or all_ranks == 1 or not free:
        return free
    usual, count = Counter(one.position for one in free).most_common(1)[0]
    if 2 * count > all_ranks:
        free = [one for one in free if one.position != usual]
    return free if 2 * len(free) <= all_ranks else []


def _in_optimizer(status: RankStatus) -> bool:
    return SpanKind.OPTIMIZER.key in oldest_kinds(status)
