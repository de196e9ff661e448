"""Follows a hang to the ranks that wait for nobody."""

from __future__ import annotations

from collections import Counter
from typing import Iterator

from mindspeed_perf.analysis.health.collectives import Wait, join_waits
from mindspeed_perf.analysis.health.deadlocks import outvoted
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
    not_ahead = [one for one in stuck if one.rank not in ahead]
    not_waiting = [one for one in not_ahead if not _communicates(one)]
    computing = [one for one in not_waiting if _computes(one) and not one.position.holds_lock]
    hung_devices = [one for one in computing if one.device_is_behind]
    layout = stuck[0].log.header.layout
    # A rank that holds the lock reports no sequence numbers, so its peers inside a layer seem to compute.
    if max(layout.tp_size, layout.cp_size, layout.ep_size) == 1:
        yield Reason.DEVICE_STUCK, hung_devices
    yield Reason.HOLDS_LOCK, [one for one in not_waiting if one.position.holds_lock]
    yield Reason.WAITS_FOR_NOBODY, [one for one in computing if _waits_for_data(one)]
    yield Reason.DEVICE_STUCK if len(hung_devices) == len(computing) else Reason.WAITS_FOR_NOBODY, computing

    # What follows concludes from where all the others are, so all must have settled.
    running = [one for one in statuses.values() if one.position.state == "running"]
    least_quiet_s = min(one.beat.quiet_s or 0.0 for one in stuck)
    if any(2 * (one.beat.quiet_s or 0.0) > least_quiet_s for one in running):
        return
    awaited = {rank for wait in join_waits(waits) for rank in wait.absent}
    all_recorded = len(statuses) >= layout.world_size
    late = _late_outside_microbatches(not_waiting, not_ahead, awaited, len(statuses))
    if all_recorded or any(one.rank in awaited for one in late):
        on_device = all(one.device_is_behind for one in late)
        yield Reason.DEVICE_STUCK if on_device else Reason.WAITS_FOR_NOBODY, late
    if all_recorded and not not_waiting:
        yield Reason.STILL_RUNNING, running
        yield Reason.SKIPPED_COLLECTIVE, outvoted(statuses, waits)


def _communicates(status: RankStatus) -> bool:
    if status.lost_peer or (status.position.collective is not None and not status.device_is_behind):
        return True
    return not status.oldest_kinds.isdisjoint(COMMUNICATION_KEYS)


def _waits_for_data(status: RankStatus) -> bool:
    return SpanKind.DATA.key in status.oldest_kinds and not status.device_is_behind


def _computes(status: RankStatus) -> bool:
    if _waits_for_data(status):
        return True
    # Loss functions often hold a collective.
    if SpanKind.LOSS.key in status.oldest_kinds or status.oldest_kinds.isdisjoint(COMPUTE_KEYS):
        return False
    # Without interleaving, Megatron waits for the device after each transfer, so the host is not far ahead.
    return _device_is_known(status) or status.log.header.layout.chunks == 1


def _device_is_known(status: RankStatus) -> bool:
    device = status.position.device
    return status.log.header.device_kind == "cpu" or (
        device is not None and device.state in ("behind", "caught_up")
    )


def _late_outside_microbatches(
    ranks: list[RankStatus], not_ahead: list[RankStatus], awaited: set[int], job_size: int
) -> list[RankStatus]:
    """Of ranks in the set-up, the optimizer, logging or a checkpoint, where any call may be a collective."""
    if not all(_device_is_known(one) or one.position.step is None for one in ranks):
        return []
    # The optimizer's collectives, once enqueued everywhere, wait unseen for any device that is further back.
    steps_behind = [one.oldest_step for one in not_ahead if one.device_is_behind and _communicates(one)]
    if steps_behind:
        earliest = min(steps_behind)
        ranks = [
            one
            for one in ranks
            if one.oldest_step < earliest or not (one.device_is_behind or _optimizes(one))
        ]
    awaited_ranks = [one for one in ranks if one.rank in awaited]
    ranks = awaited_ranks or ranks
    ranks = [one for one in ranks if one.device_is_behind and _optimizes(one)] or ranks
    if job_size == 1 or not ranks:
        return ranks
    usual, count = Counter(one.position for one in ranks).most_common(1)[0]
    if not awaited_ranks and 2 * count > job_size:
        ranks = [one for one in ranks if one.position != usual]
    # Where most ranks seem to wait for nobody, they are rather in a collective that no counter shows.
    return ranks if 2 * len(ranks) <= job_size else []


def _optimizes(status: RankStatus) -> bool:
    return SpanKind.OPTIMIZER.key in status.oldest_kinds
