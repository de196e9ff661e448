"""Which ranks ended first, and of their own accord."""

from __future__ import annotations

from typing import NamedTuple

from mindspeed_perf.analysis.health.liveness import BEAT_GAP_S
from mindspeed_perf.analysis.health.positions import RankStatus
from mindspeed_perf.analysis.numbers import smallest
from mindspeed_perf.analysis.sources.records import Ending

# What is left of the difference between two hosts' clocks, and how long a rank may take to note its end.
_SLACK_S = 1.0
# A rank that was quiet for so long was probably ended because of that.
_LONG_QUIET_S = 30
# A launcher takes longer than this to see that a rank has died, and less to signal all the others.
_LAUNCHER_DELAY_S = 0.08
# What torch raises when a peer has gone. Format 1 records only the class.
_MAY_BE_A_LOST_PEER = (
    None,
    "RuntimeError",
    "DistError",
    "DistBackendError",
    "DistNetworkError",
    "DistStoreError",
)


class _End(NamedTuple):
    status: RankStatus
    ending: Ending
    #: A rank that left no word ended at some moment before its next beat was due.
    earliest_s: float
    latest_s: float

    @property
    def is_clean(self) -> bool:
        return self.ending.how in ("return", "exit") and self.status.position.state != "failed"

    @property
    def is_crash(self) -> bool:
        return self.ending.how in ("exception", "exit") and not (self.ending.peer_lost or self.is_clean)


class Deaths:
    def __init__(self, statuses: dict[int, RankStatus]) -> None:
        self._statuses = statuses
        self._ends = _ends(list(statuses.values()))
        first_s = min((end.latest_s for end in self._ends), default=0.0)
        #: Those of which no other is known to have ended earlier.
        self._early = [end for end in self._ends if end.earliest_s <= first_s]

    def crashed_first(self) -> list[int]:
        """Ranks that raised, exited with an error or were killed while the others went on."""
        crashes = {end.ending for end in self._early if end.is_crash}
        if crashes:
            ends = [end for end in self._ends if end.ending in crashes]
            if len(ends) < len(self._early) and all(_may_have_lost_peer(end.ending) for end in ends):
                return []
            alone = ends[0].status.log.place.world_size == 1
            return _ranks(ends) if alone or len(ends) < len(self._statuses) else []
        vanished = self._while_working("vanished")
        if vanished or any(end.is_clean for end in self._early):
            return self._if_few(vanished)
        signalled = self._while_working("signal")
        signalled = _signalled_first(signalled) or signalled
        # Else the launcher's own signals hide who had one first, unless a whole node was ended.
        nodes = {end.status.log.place.node for end in signalled}
        on_those_nodes = sum(one.log.place.node in nodes for one in self._statuses.values())
        return self._if_few(signalled) if len(signalled) in (1, on_those_nodes) else []

    def left_early(self) -> list[int]:
        """Ranks that ended without an error, while others still needed them."""
        if not any(one.stuck or one.lost_peer for one in self._statuses.values()):
            return []
        clean = [end for end in self._ends if end.is_clean]
        return self._if_few(clean) if any(end.is_clean for end in self._early) else []

    def _while_working(self, how: str) -> list[_End]:
        # A rank that was killed just before it would have counted as stalled did not cause the stall.
        stalls_s = [one.beat.quiet_s or 0.0 for one in self._statuses.values() if one.stuck]
        longest_quiet_s = min(_LONG_QUIET_S, max(stalls_s, default=2 * _LONG_QUIET_S) / 2)
        return [
            end
            for end in self._early
            if end.ending.how == how
            and not end.status.stuck
            and (end.status.beat.quiet_s or 0.0) <= longest_quiet_s
        ]

    def _if_few(self, ends: list[_End]) -> list[int]:
        return _ranks(ends) if 2 * len(ends) <= len(self._statuses) else []


def _ranks(ends: list[_End]) -> list[int]:
    return [end.status.rank for end in ends]


def _signalled_first(ends: list[_End]) -> list[_End]:
    """One rank that had SIGTERM well before its launcher sent it to the rest of the node in one sweep."""
    times_s = sorted((end.status.sigterm_s or 0.0, index) for index, end in enumerate(ends))
    if len(ends) < 2 or not times_s[0][0]:
        return []
    (first_s, first), *later = ((time_s, ends[index]) for time_s, index in times_s)
    sweep_s = [time_s for time_s, end in later if end.status.log.place.node == first.status.log.place.node]
    lead_s = later[0][0] - first_s
    return [first] if sweep_s and lead_s > _LAUNCHER_DELAY_S + 4 * (sweep_s[-1] - sweep_s[0]) else []


def _may_have_lost_peer(ending: Ending) -> bool:
    return ending.how == "exception" and ending.peer_lost is None and ending.error in _MAY_BE_A_LOST_PEER


def _ends(statuses: list[RankStatus]) -> list[_End]:
    origins_s = _clock_origins_s(statuses)
    slack_s = _SLACK_S if len(origins_s) > 1 else 0.0
    ends = []
    for status in statuses:
        if (ending := status.position.ending) is not None:
            if status.ended_s is None:
                time_s, doubt_s = status.beat.time_s or 0.0, BEAT_GAP_S
            else:
                time_s, doubt_s = status.ended_s, _SLACK_S if ending.peer_lost else 0.0
            time_s -= origins_s[status.log.place.node]
            ends.append(_End(status, ending, time_s, time_s + doubt_s + slack_s))
    return ends


def _clock_origins_s(statuses: list[RankStatus]) -> dict[str, float]:
    """One moment on each node's clock: all ranks begin their first step together, and their recording."""
    trained = all(one.log.step_count for one in statuses)
    origins_s: dict[str, float] = {}
    for one in statuses:
        start_s = float(smallest(one.log.column("start_s"))) if trained else one.log.header.start_s
        origins_s.setdefault(one.log.place.node, start_s)
    return origins_s
