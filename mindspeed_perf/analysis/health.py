"""Which ranks of the latest launch have stopped, where, and which differ from the rest."""

from __future__ import annotations

import os
import socket
import time
from dataclasses import dataclass, replace

from mindspeed_perf.analysis.numbers import int_or_none, largest
from mindspeed_perf.analysis.sources.rank_log import RankLog
from mindspeed_perf.analysis.sources.records import Event, Heartbeat, OpenSpan
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.schema.spans import COMMUNICATION_KEYS, SpanKind, Trait
from mindspeed_perf.stacks import timer_names

# Many heartbeats, and more than hosts' clocks usually differ.
_SILENT_S = 60
_TROUBLE = ("failed", "stalled", "stopped")
_STATES_WORST_FIRST = (*_TROUBLE, "running", "finished", "unknown")
_COMPUTE_KEYS = tuple(kind.key for kind in SpanKind.having(Trait.COMPUTE))
_STACK_FRAMES = 6


@dataclass(frozen=True)
class Position:
    """Where a rank was last seen."""

    state: str
    #: None before the first step.
    step: int | None
    #: The outermost first.
    open_spans: tuple[OpenSpan, ...]
    error: str | None

    @property
    def waits(self) -> bool:
        return bool(self.open_spans) and self.open_spans[-1].kind in COMMUNICATION_KEYS


@dataclass(frozen=True)
class RankGroup:
    """Ranks in trouble at the same position. `quiet_s` and `stack` are those of the first."""

    position: Position
    ranks: list[int]
    hosts: list[str]
    quiet_s: float | None
    stack: tuple[str, ...]
    #: It stands out from the other ranks, so it is the likeliest cause.
    differs: bool = False


@dataclass(frozen=True)
class OutOfMemory:
    rank: int
    launch: str
    step: int | None
    open_spans: tuple[OpenSpan, ...]
    microbatches_in_flight: int
    memory: dict[str, int | None]


@dataclass(frozen=True)
class Health:
    #: The worst of the ranks' states.
    state: str
    #: The likeliest cause first.
    groups: list[RankGroup]
    out_of_memory: list[OutOfMemory]


def check_health(run: StepTable) -> Health:
    logs = run.launches[-1].logs
    logs_at: dict[Position, list[RankLog]] = {}
    for _, log in sorted(logs.items()):
        logs_at.setdefault(_position(log), []).append(log)
    groups = [_group(position, there) for position, there in logs_at.items() if position.state in _TROUBLE]
    # Ranks in a transfer wait for someone else; of the others, the few stand out from the many.
    groups.sort(key=lambda group: (group.position.state != "failed", group.position.waits, len(group.ranks)))
    if groups and _differs(groups[0], groups[1:], len(logs)):
        groups[0] = replace(groups[0], differs=True)
    state = min((position.state for position in logs_at), key=_STATES_WORST_FIRST.index)
    return Health(state, groups, _out_of_memory(run))


def _group(position: Position, logs: list[RankLog]) -> RankGroup:
    beat = logs[0].heartbeat or Heartbeat()
    ranks = [log.place.rank for log in logs]
    hosts = sorted({log.place.host for log in logs})
    return RankGroup(position, ranks, hosts, beat.quiet_s, beat.stack[-_STACK_FRAMES:])


def _differs(group: RankGroup, others: list[RankGroup], all_ranks: int) -> bool:
    if not others:
        return len(group.ranks) < all_ranks
    if not group.position.waits and all(other.position.waits for other in others):
        return True
    return len(group.ranks) < sum(len(other.ranks) for other in others)


def _position(log: RankLog) -> Position:
    beat = log.heartbeat or Heartbeat()
    state = _state(log, beat)
    error = _fatal_error(log) if state != "finished" else None
    if error is None and state == "failed":
        error = _last_error(log)
    source: Event | Heartbeat = error or beat
    step, spans = source.step, _simplified(source.open_spans)
    last_done = int_or_none(largest(log.column("step")))
    if step is not None and last_done is not None and last_done > step:
        step, spans = last_done, ()  # The heartbeat is older than the step file.
    if error is None:
        return Position(state, step, spans, None)
    return Position("failed", step, spans, str(error.error))


def _state(log: RankLog, beat: Heartbeat) -> str:
    if beat.state in ("finished", "failed"):
        return beat.state
    if beat.state != "running":
        return "unknown"
    if not _is_alive(log, beat):
        return "stopped"
    return "stalled" if beat.stack else "running"


def _last_error(log: RankLog) -> Event | None:
    return next((event for event in reversed(log.events) if event.type in ("oom", "error")), None)


def _fatal_error(log: RankLog) -> Event | None:
    """An error that no step followed. A rank that runs out of memory is often ended before its next beat."""
    error = _last_error(log)
    if error is None or largest(log.column("start_s")) > (error.time_s or 0.0):
        return None
    return error


def _simplified(spans: tuple[OpenSpan, ...]) -> tuple[OpenSpan, ...]:
    """Without what does not tell one position from another."""
    if len(spans) > 1:
        spans = tuple(span for span in spans if span.name != timer_names.SCHEDULE)
    simplified = []
    for span in spans:
        if span.kind in _COMPUTE_KEYS and span.microbatch is not None and span.microbatch >= 0:
            simplified.append(replace(span, chunk=span.chunk or None))
        else:
            simplified.append(replace(span, chunk=None, microbatch=None))
    return tuple(simplified)


def _is_alive(log: RankLog, beat: Heartbeat) -> bool:
    if time.time() - (beat.time_s or 0.0) > _SILENT_S:
        return False
    if log.place.host == socket.gethostname() and os.path.isdir("/proc/self"):
        return os.path.isdir(f"/proc/{log.header.pid}")
    return True


def _out_of_memory(run: StepTable) -> list[OutOfMemory]:
    return [
        OutOfMemory(
            rank, launch.name, event.step, _simplified(event.open_spans), event.in_flight, event.memory
        )
        for launch in run.launches
        for rank, log in sorted(launch.logs.items())
        for event in log.events
        if event.type == "oom"
    ]
