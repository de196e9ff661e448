"""Which ranks of the latest launch are in trouble, where, and which of them began it."""

from __future__ import annotations

from dataclasses import dataclass

from mindspeed_perf.analysis.health.collectives import Wait, find_waits, join_waits
from mindspeed_perf.analysis.health.deaths import Deaths
from mindspeed_perf.analysis.health.hangs import hang_suspects
from mindspeed_perf.analysis.health.liveness import life_signs
from mindspeed_perf.analysis.health.out_of_memory import OutOfMemory as OutOfMemory
from mindspeed_perf.analysis.health.out_of_memory import out_of_memory_in
from mindspeed_perf.analysis.health.positions import Position, RankStatus, rank_status
from mindspeed_perf.analysis.health.profile_pause import without_profile_pause
from mindspeed_perf.analysis.health.suspects import Reason, Suspects
from mindspeed_perf.analysis.sources.launches import RecordedLaunch

_TROUBLE = ("failed", "stalled", "stopped")
_STATES_WORST_FIRST = (*_TROUBLE, "running", "finished", "unknown")


@dataclass(frozen=True)
class RankGroup:
    """Ranks at the same position. `quiet_s` is that of the first."""

    position: Position
    ranks: list[int]
    hosts: list[str]
    quiet_s: float | None
    #: They are the suspects, or some of them.
    differs: bool


@dataclass(frozen=True)
class Health:
    #: The worst of the ranks' states.
    state: str
    #: None where the evidence singles nobody out.
    suspects: Suspects | None
    #: The suspects, also if they are not in trouble themselves.
    suspect_groups: list[RankGroup]
    #: The ranks in trouble, the likeliest cause first.
    groups: list[RankGroup]
    #: Those for a suspect first.
    waits: list[Wait]
    #: The latest of any rank, on that rank's clock.
    last_progress_s: float | None
    #: Some rank has stalled, or had when it ended.
    hung: bool
    #: How many ranks of the launch left no records.
    unrecorded_ranks: int
    out_of_memory: list[OutOfMemory]


def check_health(launches: list[RecordedLaunch]) -> Health:
    launch = launches[-1]
    signs = without_profile_pause(life_signs(launch.logs), launch.logs)
    statuses = {rank: rank_status(log, signs[rank]) for rank, log in sorted(launch.logs.items())}
    state = min((one.position.state for one in statuses.values()), key=_STATES_WORST_FIRST.index)
    waits = find_waits(statuses) if state in _TROUBLE else []
    suspects = _suspects(statuses, waits) if state in _TROUBLE else None
    suspect_ranks = set(suspects.ranks if suspects else ())
    groups = _groups(statuses, suspect_ranks)
    progress_s = [one.beat.progress_s for one in statuses.values() if one.beat.progress_s is not None]
    return Health(
        state=state,
        suspects=suspects,
        suspect_groups=[group for group in groups if group.differs],
        groups=[group for group in groups if group.position.state in _TROUBLE],
        waits=sorted(join_waits(waits), key=lambda wait: suspect_ranks.isdisjoint(wait.absent)),
        last_progress_s=max(progress_s, default=None),
        hung=any(one.stuck for one in statuses.values()),
        unrecorded_ranks=max(0, launch.first.place.world_size - len(statuses)),
        out_of_memory=[event for each in launches for event in out_of_memory_in(each)],
    )


def _suspects(statuses: dict[int, RankStatus], waits: list[Wait]) -> Suspects | None:
    deaths = Deaths(statuses)
    if crashed := deaths.crashed_first():
        return Suspects(crashed, Reason.ENDED_FIRST)
    hung, left = hang_suspects(statuses, waits), deaths.left_early()
    # Ranks may also finish in good order while one hangs in its last piece of work.
    return hung or (Suspects(left, Reason.ENDED_FIRST) if left else None)


def _groups(statuses: dict[int, RankStatus], suspects: set[int]) -> list[RankGroup]:
    by_position: dict[tuple[Position, bool], list[RankStatus]] = {}
    for rank, status in statuses.items():
        by_position.setdefault((status.position, rank in suspects), []).append(status)
    groups = [
        RankGroup(
            position,
            [one.rank for one in members],
            sorted({one.log.place.host for one in members}),
            members[0].beat.quiet_s,
            differs,
        )
        for (position, differs), members in by_position.items()
    ]
    # Ranks in a transfer wait for someone else; of the others, the few stand out from the many.
    return sorted(
        groups,
        key=lambda group: (
            not group.differs,
            group.position.state != "failed",
            group.position.waits,
            len(group.ranks),
        ),
    )
