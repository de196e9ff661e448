"""Where members of a group have called different collectives, finds the few that differ from the rest.

Being absent from a collective is not enough, since a rank may be held up on its way there. It must be
somewhere that it could not have reached without passing the collective.
"""

from __future__ import annotations

from collections import Counter
from typing import Iterator

from mindspeed_perf.analysis.health.collectives import Wait
from mindspeed_perf.analysis.health.positions import RankStatus
from mindspeed_perf.schema.spans import SpanKind


def outvoted(statuses: dict[int, RankStatus], waits: list[Wait]) -> list[RankStatus]:
    sequences = _SequenceCensus(statuses)
    few: set[int] = set()
    for wait, inside, elsewhere in (*_mutual_waits(waits), *_passed_waits(statuses, waits)):
        if len(inside) != len(elsewhere):
            few |= min(inside, elsewhere, key=len)
        elif sequences.is_usual(wait):
            few |= elsewhere
    found = [statuses[rank] for rank in sorted(few)]
    return found if 2 * len(found) <= len(statuses) and all(one.stuck for one in found) else []


def _mutual_waits(waits: list[Wait]) -> Iterator[tuple[Wait, set[int], set[int]]]:
    """Two sets of ranks that wait for each other, with the wait in the smaller group."""
    sides = [(set(wait.ranks), set(wait.absent)) for wait in waits]
    waits_of_rank: dict[int, list[int]] = {}
    for index, wait in enumerate(waits):
        for rank in wait.ranks:
            waits_of_rank.setdefault(rank, []).append(index)
    for wait, (ranks, absent) in zip(waits, sides):
        for other in {index for rank in absent for index in waits_of_rank.get(rank, ())}:
            other_ranks, other_absent = sides[other]
            is_smaller = len(ranks) + len(absent) <= len(other_ranks) + len(other_absent)
            if is_smaller and (inside := ranks & other_absent):
                yield wait, inside, absent & other_ranks


def _passed_waits(
    statuses: dict[int, RankStatus], waits: list[Wait]
) -> Iterator[tuple[Wait, set[int], set[int]]]:
    """Absent ranks that have gone on to a later step, or to an evaluation's next transfer."""
    for wait in waits:
        inside = set(wait.ranks)
        step = max(statuses[rank].position.step or 0 for rank in inside)
        past = {rank for rank in wait.absent if statuses[rank].oldest_step > step}
        if all(SpanKind.EVALUATE.key in statuses[rank].oldest_kinds for rank in inside):
            past |= {rank for rank in wait.absent if _transfers_with(statuses[rank], inside)}
        if past:
            # All the absent ones count, or one rank that is a step ahead would outvote many.
            yield wait, inside, past if len(wait.absent) <= len(inside) else set(wait.absent)


def _transfers_with(status: RankStatus, ranks: set[int]) -> bool:
    place = status.log.place
    in_transfer = status.position.waits and SpanKind.EVALUATE.key in status.oldest_kinds
    return in_transfer and {place.prev_rank, place.next_rank} <= ranks


class _SequenceCensus:
    """Breaks a tie, as in a group of two, by what the same stage's other groups of that kind have done."""

    def __init__(self, statuses: dict[int, RankStatus]) -> None:
        self._statuses = statuses
        self._counts: dict[tuple[int, tuple[str, ...]], Counter[int | None]] = {}

    def is_usual(self, wait: Wait) -> bool:
        """Whether other groups have run this very collective, and none after it."""
        stage = self._statuses[wait.ranks[0]].log.place.stage
        if (stage, wait.roles) not in self._counts:
            self._counts[stage, wait.roles] = Counter(
                group.enqueued
                for one in self._statuses.values()
                if one.log.place.stage == stage
                for group in one.beat.groups
                if group.roles == wait.roles
            )
        counts = self._counts[stage, wait.roles]
        if not wait.roles or wait.sequence is None:
            return False
        return counts[wait.sequence] > len(wait.ranks) and 2 * counts[wait.sequence] > sum(counts.values())
