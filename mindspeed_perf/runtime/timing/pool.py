"""A bounded pool of device events, and the spans that wait to be read."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from typing import Any

from mindspeed_perf.runtime import device, notices, settings
from mindspeed_perf.runtime.device import errors as device_errors
from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.runtime.timing.span import EventPair, KnownStream, Span, TimerTotals

EVENTS = settings.number("MINDSPEED_PERF_EVENTS", 16384, int, 4, 32768, "events")
_NO_STREAM = KnownStream(None, None, [])
# How many to read before asking again whether the device still has work.
_SPANS_AT_A_TIME = 32


class EventPool:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Drop every event, and choose the device again at the next use."""
        #: Counts for the pool, and is turned off if events fail. The patch puts its timers feature here.
        self.guard = Guard("timers")
        self._bound = False
        self.api: Any = None
        # The device's own functions, which every span calls.
        self.is_capturing: Any = bool
        self._event_class: Any = None
        self.device_index: Any = None
        self.stream_key: Any = None
        self._reading_drains = False
        self.pair_limit = 0
        self._warned = False
        self.broken = False
        self.latest_stream = _NO_STREAM
        self._streams: dict[object, KnownStream] = {}
        # An event stays tied to the device on which it was first recorded.
        self._free: dict[int, list[EventPair]] = {}
        # Weak, so that a timer dropped while it runs gives its place back.
        self._pairs: weakref.WeakSet[EventPair] = weakref.WeakSet()
        #: In the order in which they ended.
        self.unread: dict[Span, None] = {}
        self._lock = threading.RLock()

    def bind(self, essential: bool) -> bool:
        """For a span that finds no events: choose the device, if that is still to do.

        Returns whether this call made events available. If they have failed, it synchronises instead.
        """
        if self._bound:
            if self.broken:
                self.synchronize_instead(essential)
            return False
        chosen = device.current()
        if chosen.api is not None and not chosen.is_inherited():
            if "LOCAL_RANK" in os.environ and not chosen.is_initialized():
                return False  # This rank has yet to choose its device; an event would open the first.
            limit = EVENTS.read()
            self.pair_limit = min(limit, chosen.event_limit() or limit) // 2
            self._event_class, self.is_capturing, self.device_index, self.stream_key = chosen.span_calls()
            self._reading_drains = chosen.reading_drains
            self.api = chosen.api
        self._bound = True
        return self.api is not None

    def switch_stream(self, key: object) -> KnownStream:
        """The current stream, whose key is not that of the latest one."""
        current = self._streams.get(key)
        if current is None:  # torch hands out streams from a pool of its own, so there are few.
            stream = self.api.current_stream()
            current = KnownStream(key, stream, self._free.setdefault(stream.device_index, []))
            current = self._streams.setdefault(key, current)
        self.latest_stream = current
        return current

    def find_pair(self, free: list[EventPair], essential: bool) -> EventPair | None:
        """For a device that has no spare pair."""
        if len(self._pairs) >= self.pair_limit:
            self._make_room(may_wait=essential)
        with self._lock:
            with contextlib.suppress(IndexError):  # Other threads take pairs without the lock.
                return free.pop()
            if self.api is None:  # Reading has just failed.
                return None
            if len(self._pairs) < self.pair_limit or self._drop_spare_pair():
                pair = EventPair(self._event_class)
                self._pairs.add(pair)
                return pair
        self.guard.count("spans_without_events")
        if not self._warned:
            self._warned = True
            notices.warn(
                f"all {2 * self.pair_limit} device events are in use, so some spans get no device time; "
                f"raise {EVENTS.variable}"
            )
        return None

    def release(self, span: Span) -> None:
        pair, span.pair = span.pair, None
        if pair is not None:
            span.stream.free.append(pair)

    def is_pending(self, span: Span) -> bool:
        """Whether the device has yet to reach the end of a span that has ended."""
        pair = span.pair
        try:
            return pair is not None and not pair.end.query()
        except Exception as error:
            self.give_up(error)
            return False

    def read_finished(self, through: Span | None = None, while_busy_with: Span | None = None) -> int:
        """Read what the device has finished, oldest first and without waiting. Returns how many.

        On NPU each read drains the launch queue.
        """
        busy = while_busy_with
        if not self.unread or (self._is_capturing_now() if busy is None else not self.is_pending(busy)):
            return 0
        spans = list(self.unread)
        count = len(spans)
        if through is not None:
            del spans[spans.index(through) + 1 if through in spans else 0 :]
        at_a_time = count if busy is None else _SPANS_AT_A_TIME
        for first in range(0, len(spans), at_a_time):
            complete = self._read(spans[first : first + at_a_time], wait=False)
            if not complete or (busy is not None and not self.is_pending(busy)):
                break
        return count - len(self.unread)

    def wait_for(self, watch: TimerTotals) -> None:
        """Read one timer's spans, waiting for their events and no others."""
        if self.unread and not self._is_capturing_now():
            self._read([span for span in list(self.unread) if span.watch is watch], wait=True)

    def wait_for_span(self, span: Span) -> None:
        self._read([span], wait=True)

    def give_up(self, error: Exception) -> None:
        """After an error in a call about events. One that is the job's own is raised again."""
        device_errors.mark_job_error(error)
        self.guard.fail(error)
        self._bound, self.broken, self.api = True, True, None

    @staticmethod
    def synchronize_instead(essential: bool) -> bool:
        """Without events, a timer that someone reads falls back on Megatron's own method."""
        waits = essential and not device.current().is_capturing()
        if waits:
            device.current().synchronize()
        return waits

    @device_errors.device_call
    def _is_capturing_now(self) -> bool:
        return bool(self.is_capturing())

    def _read(self, spans: list[Span], wait: bool) -> bool:
        """Returns whether it got to the end."""
        try:
            for span in spans if wait else ():
                pair = span.pair
                if pair is not None and not pair.end.query():
                    # Outside the lock, or a waiting thread would hold up the training thread.
                    pair.end.synchronize()
            with self._lock:
                return self._read_in_order(spans)
        except Exception as error:
            self.give_up(error)
        with self._lock:
            for span in spans:
                if span in self.unread:
                    del self.unread[span]
                    span.watch.add(span, span.elapsed_ms)
                    self.release(span)
        return True

    def _read_in_order(self, spans: list[Span]) -> bool:
        """Stops at the first unfinished span: a step's start event is needed until its spans are read."""
        unread = self.unread
        reads, complete = 0, False
        step = step_stream = since_step_began = None
        step_finished = False
        for span in spans:
            pair = span.pair
            if pair is None:
                continue
            if span.anchor is not step:
                step, step_stream = span.anchor, None
                if step is not None and step.pair is not None:
                    step_stream, since_step_began = step.stream, step.pair.start.elapsed_time
                    # A stream runs in order, so this one query answers for all of the step's spans on it.
                    step_finished = step in unread and step.pair.end.query()
            end, stream = pair.end, span.stream
            if stream is step_stream:
                if not (step_finished or end.query()):
                    break
                span.device_end_ms = since_step_began(end)  # type: ignore[misc]
                reads += 1
            elif not end.query():
                break
            span.device_ms = elapsed_ms = pair.start.elapsed_time(end)
            if span.watch.essential:
                span.watch.add(span, elapsed_ms)
            del unread[span]
            span.pair = None
            stream.free.append(pair)
            reads += 1
        else:
            complete = True
        if self._reading_drains and reads:
            self.guard.count("launch_queue_drains", reads)
        return complete

    def _make_room(self, may_wait: bool) -> None:
        try:
            oldest = next(iter(self.unread), None)
        except RuntimeError:  # Another thread has just added a span.
            return
        if oldest is None or any(list(self._free.values())):
            return
        if self.is_pending(oldest):
            if not may_wait:
                return
            self.guard.count("pool_waits")
            self.wait_for_span(oldest)
        self.read_finished()

    def _drop_spare_pair(self) -> bool:
        """Give up a pair that another device is not using."""
        for free in self._free.values():
            with contextlib.suppress(IndexError):
                self._pairs.discard(free.pop())
                return True
        return False

    def _after_fork(self) -> None:
        """A forked child cannot use its parent's device, so it keeps to the host clock."""
        # Destroying an inherited event would call the driver.
        self._inherited = (self._free, self.unread)
        was_bound = self._bound
        self.forget()
        self._bound = was_bound


POOL = EventPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL._after_fork)
