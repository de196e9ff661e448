"""When a change in a watched job is worth an alert. docs/monitoring.md gives the rules in words."""

from __future__ import annotations

import enum
import time
from dataclasses import dataclass, field
from typing import Generic, Iterable, NamedTuple, TypeVar

from mindspeed_perf.analysis.gaps import CannotTell
from mindspeed_perf.analysis.live.snapshot import Phase, Snapshot
from mindspeed_perf.analysis.verdict import State
from mindspeed_perf.schema.layout import Rank

_LONG_PHASES = (Phase.STARTUP, Phase.CHECKPOINT, Phase.EVALUATION)
_TOO_EARLY = (CannotTell.NO_STEPS, CannotTell.FEW_STEPS)
_ROUNDING = 1e-9

Key = TypeVar("Key")


class Event(str, enum.Enum):
    """The value is the word in JSON."""

    WORSENED = "worsened"
    RECOVERED = "recovered"
    NEW_CAUSE = "new_cause"
    NEW_SUSPECT = "new_suspect"
    UNREADABLE = "unreadable"
    READABLE = "readable"


class Waits(NamedTuple):
    """How long a state must last."""

    usual_s: float
    #: Where a sound job may look down, and for a directory that cannot be read.
    long_s: float


@dataclass(frozen=True)
class Alert:
    event: Event
    #: None if no state had lasted yet: the watch found the job like this.
    previous: State | None
    snapshot: Snapshot


class Suspect(NamedTuple):
    cause: str
    rank: int
    host: str


@dataclass
class _DebouncedSet(Generic[Key]):
    """A set that a key enters, or leaves, only once that change has lasted."""

    #: If leaving has a wait of its own.
    leaving_s: float | None = None
    held: set[Key] = field(default_factory=set)
    #: The share of its wait that each change has lasted. Shares add up although the wait varies by phase.
    _waited: dict[Key, float] = field(default_factory=dict)
    _seen: set[Key] = field(default_factory=set)
    _seen_s: float | None = None

    def see(self, keys: Iterable[Key], now_s: float, wait_s: float, lasted_s: float = 0.0) -> set[Key]:
        """Returns those that enter. `lasted_s` is how long a change lasted before it was first seen."""
        self._seen = set(keys)
        passed_s = 0.0 if self._seen_s is None else now_s - self._seen_s
        leaving_s = wait_s if self.leaving_s is None else self.leaving_s
        waited = {}
        for key in self._seen ^ self.held:
            seconds = passed_s if key in self._waited else lasted_s
            own_wait_s = leaving_s if key in self.held else wait_s
            waited[key] = self._waited.get(key, 0.0) + (seconds / own_wait_s if own_wait_s else 1.0)
        changed = {key for key, share in waited.items() if share >= 1 - _ROUNDING}
        self.held ^= changed
        self._waited = {key: share for key, share in waited.items() if key not in changed}
        self._seen_s = now_s
        return changed & self.held

    def pause(self) -> None:
        """The time until the next `see` counts neither for a change nor against it."""
        self._seen_s = None

    def start_again(self) -> None:
        self._waited = {}

    def accept(self) -> None:
        """An alert has told what was last seen, so that is no news later."""
        self.held, self._waited = set(self._seen), {}


class AlertTracker:
    """Turns the snapshots of one watch into alerts, at most one for each."""

    def __init__(self, waits: Waits, single_look: bool = False) -> None:
        self._waits, self._single_look = waits, single_look
        self._verdict: State | None = None
        self._unreadable: _DebouncedSet[bool] = _DebouncedSet()
        #: Each launch that goes down is news, also if none recovered in between.
        self._down_launch: str | None = None
        self._down: _DebouncedSet[bool] = _DebouncedSet()
        self._down_suspects: _DebouncedSet[int] = _DebouncedSet()
        self._alive: _DebouncedSet[bool] = _DebouncedSet()
        self._degraded: _DebouncedSet[bool] = _DebouncedSet()
        self._healthy: _DebouncedSet[bool] = _DebouncedSet()
        # Causes take turns at explaining one slowdown, so one that was told is remembered for long.
        self._causes: _DebouncedSet[str] = _DebouncedSet(leaving_s=waits.long_s)
        self._suspects: _DebouncedSet[Suspect] = _DebouncedSet(leaving_s=waits.long_s)
        #: The launch and the step at which the job was last seen down.
        self._down_at: tuple[str, int | None] | None = None
        self._is_first_look = True
        self._dead_before_the_watch: str | None = None

    def update(self, snapshot: Snapshot, now_s: float) -> Alert | None:
        was_unreadable, previous = bool(self._unreadable.held), self._verdict
        is_unreadable = (
            snapshot.phase is Phase.UNREADABLE
            or (was_unreadable and snapshot.phase is Phase.WAITING)
            or (snapshot.summary is not None and snapshot.summary.cannot_tell is CannotTell.NOT_RECORDING)
        )
        wait_s = self._waits.long_s if is_unreadable else self._waits.usual_s
        self._unreadable.see(_flag(is_unreadable), now_s, wait_s)
        event = self._change(snapshot, now_s)
        self._is_first_look = False
        if event is not None:
            self._unreadable.accept()
        elif was_unreadable != bool(self._unreadable.held):
            event = Event.READABLE if was_unreadable else Event.UNREADABLE
        return None if event is None else Alert(event, previous, snapshot)

    def _change(self, snapshot: Snapshot, now_s: float) -> Event | None:
        if snapshot.verdict.state is State.DOWN:
            self._alive = _DebouncedSet()
            self._pause_faults()
            return self._see_down(snapshot, now_s)
        if not self._shows_life(snapshot):
            for debounced in (self._down, self._down_suspects, self._alive):
                debounced.pause()
            self._pause_faults()
            return None
        self._down.start_again()
        self._down_suspects.start_again()
        if self._verdict is not State.DOWN:
            return self._see_faults(snapshot, now_s)
        if not self._alive.see(_flag(True), now_s, self._waits.usual_s):
            return None
        self._down = _DebouncedSet()
        self._see_faults(snapshot, now_s)
        self._accept_faults(snapshot)
        return Event.RECOVERED

    def _shows_life(self, snapshot: Snapshot) -> bool:
        # In a start-up, the verdict is about the steps of the launch before.
        if snapshot.summary is None or snapshot.phase is Phase.STARTUP:
            return False
        if snapshot.phase is Phase.ENDED:
            return True
        if snapshot.verdict.state is not State.INCONCLUSIVE and snapshot.summary.health.state != "unknown":
            return True
        # Some jobs are never better than inconclusive, and their new steps must end an alarm too.
        return snapshot.verdict.reason not in _TOO_EARLY and _position(snapshot) != self._down_at

    def _see_down(self, snapshot: Snapshot, now_s: float) -> Event | None:
        assert snapshot.summary is not None
        health, position = snapshot.summary.health, _position(snapshot)
        launch = position[0]
        if self._is_first_look and not self._single_look and health.state != "stalled":
            self._dead_before_the_watch = launch
        if self._down_at is not None and self._down_at[0] == launch and self._down_at != position:
            self._down.start_again()  # It still finishes steps, as when only a heartbeat is held up.
        self._down_at = position
        if self._down.held and launch != self._down_launch:
            self._down = _DebouncedSet()
        # A watch that starts beside a requeued job sees the dead launch until the new one has begun to write.
        is_starting = launch == self._dead_before_the_watch
        may_be_sound = snapshot.phase in _LONG_PHASES and health.state != "failed"
        wait_s = self._waits.long_s if is_starting or may_be_sound else self._waits.usual_s
        lasted_s = _down_for_s(snapshot) if self._single_look else 0.0
        went_down = self._down.see(_flag(True), now_s, wait_s, lasted_s)
        # Suspects shift while a hung job is torn down, and one that was named stays named.
        named = set() if went_down else self._down_suspects.held
        suspects = {place.rank for place in suspects_of(snapshot)} | named
        new_suspects = self._down_suspects.see(suspects, now_s, self._waits.usual_s)
        if went_down:
            self._verdict, self._down_launch = State.DOWN, launch
            self._down_suspects.accept()
            return Event.WORSENED
        return Event.NEW_SUSPECT if new_suspects and self._down.held else None

    def _see_faults(self, snapshot: Snapshot, now_s: float) -> Event | None:
        state, wait_s = snapshot.verdict.state, self._waits.usual_s
        # Nothing can be done about the faults of a job that has finished.
        is_over = snapshot.phase is Phase.ENDED and state is State.DEGRADED and not self._single_look
        if state is State.INCONCLUSIVE or is_over:
            self._pause_faults()
            return None
        assert snapshot.diagnosis is not None
        faults = snapshot.diagnosis.continuing_faults
        suspects = [
            Suspect(fault.cause, place.rank, place.host) for fault in faults for place in fault.places
        ]
        lasted_s = _degraded_for_s(snapshot) if self._single_look else 0.0
        self._degraded.see(_flag(state is State.DEGRADED), now_s, wait_s, lasted_s)
        self._healthy.see(_flag(state is State.HEALTHY), now_s, wait_s)
        new_causes = self._causes.see((fault.cause for fault in faults), now_s, wait_s)
        new_suspects = self._suspects.see(suspects, now_s, wait_s)
        previous = self._verdict
        if state is not previous and (self._degraded if state is State.DEGRADED else self._healthy).held:
            self._accept_faults(snapshot)
            if state is State.DEGRADED:
                return Event.WORSENED
            return None if previous is None else Event.RECOVERED
        if previous is State.DEGRADED and (new_causes or new_suspects):
            self._causes.held |= {fault.cause for fault in faults}
            self._suspects.held |= set(suspects)
            return Event.NEW_CAUSE if new_causes else Event.NEW_SUSPECT
        return None

    def _pause_faults(self) -> None:
        for debounced in (self._degraded, self._healthy, self._causes, self._suspects):
            debounced.pause()

    def _accept_faults(self, snapshot: Snapshot) -> None:
        self._verdict = snapshot.verdict.state
        if self._verdict is State.INCONCLUSIVE:
            self._degraded, self._healthy = _DebouncedSet(), _DebouncedSet()
            return
        for debounced in (self._degraded, self._healthy, self._causes, self._suspects):
            debounced.accept()


def suspects_of(snapshot: Snapshot) -> list[Rank]:
    """The ranks that a hang or a death leads back to, or else those of the continuing faults."""
    if snapshot.run is None or snapshot.summary is None or snapshot.diagnosis is None:
        return []
    if snapshot.verdict.state is State.DOWN:
        suspects, logs = snapshot.summary.health.suspects, snapshot.run.launches[-1].logs
        return [logs[rank].place for rank in (suspects.ranks if suspects else ()) if rank in logs]
    places = {place.rank: place for fault in snapshot.diagnosis.continuing_faults for place in fault.places}
    return [places[rank] for rank in sorted(places)]


def _flag(is_set: bool) -> set[bool]:
    return {True} if is_set else set()


def _position(snapshot: Snapshot) -> tuple[str, int | None]:
    assert snapshot.run is not None
    return snapshot.run.launches[-1].name, snapshot.last_step.number if snapshot.last_step else None


def _down_for_s(snapshot: Snapshot) -> float:
    assert snapshot.summary is not None
    health = snapshot.summary.health
    if health.state == "stalled":
        return min(group.quiet_s or 0.0 for group in health.groups)
    return 0.0 if health.last_progress_s is None else max(0.0, time.time() - health.last_progress_s)


def _degraded_for_s(snapshot: Snapshot) -> float:
    assert snapshot.diagnosis is not None and snapshot.summary is not None
    began = [fault.episode.first_step for fault in snapshot.diagnosis.continuing_faults if fault.episode]
    if not began or snapshot.last_step is None:
        return 0.0
    return (snapshot.last_step.number - min(began) + 1) * (snapshot.summary.median_step_ms or 0.0) / 1e3
