"""Where each rank's host and device were last seen, and how the rank ended."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property

from mindspeed_perf.analysis.health.liveness import LifeSigns
from mindspeed_perf.analysis.numbers import largest
from mindspeed_perf.analysis.sources.rank_log import RankLog
from mindspeed_perf.analysis.sources.records import (
    Collective,
    DevicePosition,
    Ended,
    Ending,
    Event,
    Heartbeat,
    OpenSpan,
)
from mindspeed_perf.schema.spans import COMMUNICATION_KEYS, SpanKind, Trait
from mindspeed_perf.stacks import timer_names

COMPUTE_KEYS = tuple(kind.key for kind in SpanKind.having(Trait.COMPUTE))
_EVENT_ROUNDING_S = 0.001
_COLLECTIVE_FRAME = re.compile(
    r'distributed_c10d\.py", line \d+, in _?((?:all_|reduce|broadcast|gather|scatter|barrier|monitored_)\w*)'
)


@dataclass(frozen=True)
class Position:
    """What ranks must share to be shown together."""

    state: str
    #: None before the first step.
    step: int | None
    #: The host's, the outermost first.
    open_spans: tuple[OpenSpan, ...]
    stack: tuple[str, ...] = ()
    #: Such as "all_reduce".
    collective: str | None = None
    device: DevicePosition | None = None
    #: Native code holds Python's lock.
    holds_lock: bool = False
    ending: Ending | None = None

    @property
    def waits(self) -> bool:
        return bool(self.open_spans) and self.open_spans[-1].kind in COMMUNICATION_KEYS

    @property
    def error(self) -> str | None:
        return self.ending.error if self.ending else None


@dataclass(frozen=True)
class RankStatus:
    log: RankLog
    beat: Heartbeat
    position: Position
    #: It has stalled, or had when it ended.
    stuck: bool
    #: When it ended, on its own clock. None if it left no word of that.
    ended_s: float | None
    #: When SIGTERM came, on the file system's clock.
    sigterm_s: float | None

    @property
    def rank(self) -> int:
        return self.log.place.rank

    @property
    def lost_peer(self) -> bool:
        return bool(self.position.ending and self.position.ending.peer_lost)

    @cached_property
    def device_is_behind(self) -> bool:
        return self.position.device is not None and self.position.device.state == "behind"

    @cached_property
    def oldest_kinds(self) -> frozenset[str]:
        """The kinds of the spans around the rank's oldest unfinished work, on its device or its host."""
        return frozenset(span.kind for span in self._oldest.open_spans)

    @property
    def oldest_step(self) -> int:
        return self._oldest.step or 0

    @property
    def _oldest(self) -> Position | DevicePosition:
        return self.position.device if self.position.device and self.device_is_behind else self.position


def rank_status(log: RankLog, signs: LifeSigns) -> RankStatus:
    beat, dumps = signs.beat, signs.dumps
    ended = _ended(log, beat)
    # A lock that was taken after the stall began is not its cause. Our own query of the device can hold it.
    holds_lock = dumps.held_lock is not None and not beat.stack
    state = _state(signs, ended)
    source = ended or beat
    step, spans = source.step, simplified(source.open_spans)
    last_done = max((int(one) for one in log.column("step").tolist() if math.isfinite(one)), default=None)
    beats_no_more = ended is None and (state == "stopped" or holds_lock)
    if holds_lock:
        spans = ()  # Those of its last beat, from before the native call.
    if last_done is not None and beats_no_more and last_done >= (step or 0):
        step, spans = last_done + 1, ()  # A step is written once the next has begun, and the beat is older.
    elif step is not None and last_done is not None and last_done > step:
        step, spans = last_done, ()
    ending = ended.ending if ended else None
    if ending is None and dumps.sigterm is not None:
        ending = Ending("signal", signal="SIGTERM")
    elif ending is None and state == "stopped" and dumps.held_lock is None:
        ending = Ending("vanished")
    stack = (ended and ended.stack) or beat.stack or dumps.held_lock or dumps.sigterm or ()
    call = beat.collective or _collective_in(stack)
    device = beat.device and replace(beat.device, open_spans=simplified(beat.device.open_spans))
    position = Position(state, step, spans, stack, call.op if call else None, device, holds_lock, ending)
    stuck = holds_lock or (bool(beat.stack) and (ending is None or ending.how not in ("return", "exit")))
    return RankStatus(log, beat, position, stuck, ended.time_s if ended else None, signs.sigterm_s)


def _state(signs: LifeSigns, ended: Ended | None) -> str:
    if signs.beat.state == "finished":
        return "finished"
    if signs.beat.state == "failed" or (ended and ended.ending.how == "exception"):
        return "failed"
    if signs.beat.state != "running":
        return "unknown"
    if not signs.alive:
        return "stopped"
    return "stalled" if signs.beat.stack or signs.dumps.held_lock is not None else "running"


def _ended(log: RankLog, beat: Heartbeat) -> Ended | None:
    if beat.ended is not None:
        return beat.ended
    if beat.state == "finished":
        return Ended(Ending("return"), beat.time_s, beat.step, beat.open_spans)
    error = next((event for event in reversed(log.events) if event.type in ("oom", "error")), None)
    if error is not None and (beat.state == "failed" or is_fatal(error, log)):
        ending = Ending("exception", error=str(error.error), peer_lost=error.peer_lost)
        return Ended(ending, error.time_s, error.step, error.open_spans)
    if beat.state == "failed":
        return Ended(Ending("exception"), beat.time_s, beat.step, beat.open_spans)
    return None


def is_fatal(error: Event, log: RankLog) -> bool:
    """No step followed. A rank that runs out of memory is often ended before its next beat."""
    return not largest(log.column("start_s")) > (error.time_s or 0.0) + _EVENT_ROUNDING_S


def _collective_in(stack: tuple[str, ...]) -> Collective | None:
    """For format 1, and for a rank whose heartbeat has stopped."""
    match = _COLLECTIVE_FRAME.search("".join(stack))
    return Collective(match[1]) if match else None


def simplified(spans: tuple[OpenSpan, ...]) -> tuple[OpenSpan, ...]:
    """Without what does not tell one position from another."""
    spans = tuple(span for span in spans if span.kind != "step")
    if len(spans) > 1:
        spans = tuple(span for span in spans if span.name != timer_names.SCHEDULE)
    kept = []
    for span in spans:
        if span.kind in COMPUTE_KEYS and span.microbatch is not None and span.microbatch >= 0:
            kept.append(replace(span, chunk=span.chunk or None))
        else:
            kept.append(replace(span, chunk=None, microbatch=None))
    return tuple(kept)
