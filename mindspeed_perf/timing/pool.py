"""A bounded pool of device events, and the spans that wait to be read."""

from __future__ import annotations

import os
import threading
import time
import weakref
from typing import TYPE_CHECKING, Any

from mindspeed_perf import device, settings
from mindspeed_perf.features import TIMERS

if TYPE_CHECKING:
    from mindspeed_perf.timing.stopwatch import Span, Stopwatch


class EventPair:
    """Both events are taken when a span starts, so that stopping it never waits."""

    __slots__ = ("__weakref__", "end", "home", "start", "stream")

    def __init__(self, api: Any, home: list[EventPair]) -> None:
        self.start = api.Event(enable_timing=True)
        self.end = api.Event(enable_timing=True)
        self.home = home
        self.stream: Any = None


def _same_stream(first: EventPair, second: EventPair) -> bool:
    # By number: comparing or hashing NPU streams themselves may drain the launch queue.
    return bool(first.stream.stream_id == second.stream.stream_id)


class EventPool:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Drop every event, and choose the device again at the next use."""
        self._bound = False
        self._api: Any = None
        self._is_capturing: Any = bool
        self._pair_limit = 0
        self._broken = False
        # An event stays tied to the device on which it was first recorded.
        self._free: dict[int, list[EventPair]] = {}
        # Weak, so that a timer dropped while it runs gives its place back.
        self._pairs: weakref.WeakSet[EventPair] = weakref.WeakSet()
        self._unread: dict[Span, None] = {}
        self._lock = threading.RLock()

    def mark_start(self, span: Span) -> None:
        """Record the span's first event. Without one, the span is timed by the host clock."""
        try:
            if not self._bound:
                self._bind()
            api = self._api
            if api is None:
                if self._broken:
                    self._synchronize_instead(span)
            elif self._is_capturing():
                span.captured = True
            else:
                stream = api.current_stream()
                try:
                    pair: EventPair | None = self._free[stream.device_index].pop()
                except LookupError:
                    pair = self._find_pair(stream.device_index, span.watch.essential)
                if pair is not None:
                    pair.stream = stream
                    pair.start.record(stream)
                    span.pair = pair
        except Exception as error:
            self._break(error)

    def mark_end(self, span: Span) -> bool:
        """Record the span's last event. False if the span has no device time to wait for."""
        pair = span.pair
        try:
            if self._broken:
                self._synchronize_instead(span)
                span.host_end_s = time.perf_counter()
            elif pair is not None:
                if not self._is_capturing():
                    # On the stream where it began: NPU refuses a pair that spans two.
                    pair.end.record(pair.stream)
                    self._unread[span] = None
                    return True
                span.captured = True
        except Exception as error:
            self._break(error)
        self.release(span)
        return False

    def release(self, span: Span) -> None:
        pair, span.pair = span.pair, None
        if pair is not None:
            pair.home.append(pair)

    def read_finished(self) -> None:
        """Read what the device has finished, without waiting for it.

        On NPU a read drains the launch queue, so call this where the host has just waited.
        """
        if self._unread and not self._is_capturing():
            self._read(list(self._unread), wait=False)

    def wait_for(self, watch: Stopwatch) -> None:
        """Read one timer's spans, waiting for their events and no others."""
        if self._unread and not self._is_capturing():
            self._read([span for span in list(self._unread) if span.watch is watch], wait=True)

    def wait_for_span(self, span: Span) -> None:
        self._read([span], wait=True)

    def _read(self, spans: list[Span], wait: bool) -> None:
        for span in spans:
            pair = span.pair
            if pair is None:
                continue
            try:
                if not pair.end.query():
                    if not wait:
                        return  # In order, or a step's events could be reused before its spans are placed.
                    # Outside the lock, or a waiting thread would hold up the training thread.
                    pair.end.synchronize()
                with self._lock:
                    if span.pair is pair:
                        anchor = None if span.anchor is None else span.anchor.pair
                        if anchor is not None and anchor.home is pair.home and _same_stream(anchor, pair):
                            span.device_end_ms = anchor.start.elapsed_time(pair.end)
                        self._settle(span, pair.start.elapsed_time(pair.end))
            except Exception as error:
                self._break(error)
                with self._lock:
                    if span.pair is pair:
                        self._settle(span, None)

    def _settle(self, span: Span, elapsed_ms: float | None) -> None:
        self._unread.pop(span, None)
        span.device_ms = elapsed_ms
        span.watch.add(span)
        self.release(span)

    def _bind(self) -> None:
        chosen = device.current()
        if chosen.api is not None and not chosen.is_inherited():
            if "LOCAL_RANK" in os.environ and not chosen.is_initialized():
                return  # This rank has yet to choose its device; an event would open the first.
            limit = settings.EVENTS.read()
            self._pair_limit = min(limit, chosen.event_limit() or limit) // 2
            self._is_capturing = getattr(chosen.api, "is_current_stream_capturing", bool)
            self._api = chosen.api
        self._bound = True

    def _find_pair(self, device_index: int, essential: bool) -> EventPair | None:
        with self._lock:
            home = self._free.setdefault(device_index, [])
            if len(self._pairs) >= self._pair_limit and essential:
                self._make_room()
            if home:
                return home.pop()
            if len(self._pairs) < self._pair_limit or self._drop_spare_pair():
                pair = EventPair(self._api, home)
                self._pairs.add(pair)
                return pair
        TIMERS.count("spans_without_events")
        return None

    def _make_room(self) -> None:
        oldest = next(iter(list(self._unread)), None)
        if oldest is None or oldest.pair is None or any(self._free.values()):
            return
        if not oldest.pair.end.query():
            TIMERS.count("pool_waits")
            self.wait_for_span(oldest)
        self.read_finished()

    def _drop_spare_pair(self) -> bool:
        """Give up a pair that another device is not using."""
        for home in self._free.values():
            if home:
                self._pairs.discard(home.pop())
                return True
        return False

    def _break(self, error: Exception) -> None:
        self._bound, self._broken, self._api = True, True, None
        TIMERS.fail(error)

    @staticmethod
    def _synchronize_instead(span: Span) -> None:
        """Without events, a timer that someone reads falls back on Megatron's own method."""
        if span.watch.essential and not device.current().is_capturing():
            device.current().synchronize()

    def _after_fork(self) -> None:
        """A forked child cannot use its parent's device, so it keeps to the host clock."""
        # Destroying an inherited event would call the driver.
        self._inherited = (self._free, self._unread)
        was_bound = self._bound
        self.forget()
        self._bound = was_bound


POOL = EventPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL._after_fork)
