"""A bounded pool of device events, and the spans that wait to be read."""

from __future__ import annotations

import os
import threading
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


class EventPool:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Drop every event, and choose the device again at the next use."""
        self._bound = False
        self.api: Any = None
        self.is_capturing: Any = bool
        self._pair_limit = 0
        self.broken = False
        # An event stays tied to the device on which it was first recorded.
        self.free: dict[int, list[EventPair]] = {}
        # Weak, so that a timer dropped while it runs gives its place back.
        self._pairs: weakref.WeakSet[EventPair] = weakref.WeakSet()
        self.unread: dict[Span, None] = {}
        self._lock = threading.RLock()

    def release(self, span: Span) -> None:
        pair, span.pair = span.pair, None
        if pair is not None:
            pair.home.append(pair)

    def read_finished(self) -> None:
        """Read what the device has finished, without waiting for it.

        On NPU a read drains the launch queue, so call this where the host has just waited.
        """
        if self.unread and not self.is_capturing():
            self._read(list(self.unread), wait=False)

    def wait_for(self, watch: Stopwatch) -> None:
        """Read one timer's spans, waiting for their events and no others."""
        if self.unread and not self.is_capturing():
            self._read([span for span in list(self.unread) if span.watch is watch], wait=True)

    def wait_for_span(self, span: Span) -> None:
        self._read([span], wait=True)

    def _read(self, spans: list[Span], wait: bool) -> None:
        try:
            for span in spans if wait else ():
                pair = span.pair
                if pair is not None and not pair.end.query():
                    # Outside the lock, or a waiting thread would hold up the training thread.
                    pair.end.synchronize()
            with self._lock:
                self._read_in_order(spans)
        except Exception as error:
            self.give_up(error)
            with self._lock:
                for span in spans:
                    if span in self.unread:
                        del self.unread[span]
                        span.watch.add(span, span.elapsed_ms)
                        self.release(span)

    def _read_in_order(self, spans: list[Span]) -> None:
        """Stops at the first unfinished span, lest a step's events be reused before its spans are placed."""
        unread = self.unread
        for span in spans:
            pair = span.pair
            if pair is None:
                continue
            end = pair.end
            if not end.query():
                return
            anchor = None if span.anchor is None else span.anchor.pair
            # By number: comparing or hashing NPU streams themselves may drain the launch queue.
            if (
                anchor is not None
                and anchor.home is pair.home
                and anchor.stream.stream_id == pair.stream.stream_id
            ):
                span.device_end_ms = anchor.start.elapsed_time(end)
            span.device_ms = elapsed_ms = pair.start.elapsed_time(end)
            span.watch.add(span, elapsed_ms)
            del unread[span]
            span.pair = None
            pair.home.append(pair)

    def bind(self, essential: bool) -> bool:
        """Choose the device if that is still to do. Returns whether there are events to be had."""
        if self._bound:
            if self.broken:
                self.synchronize_instead(essential)
            return False
        chosen = device.current()
        if chosen.api is not None and not chosen.is_inherited():
            if "LOCAL_RANK" in os.environ and not chosen.is_initialized():
                return False  # This rank has yet to choose its device; an event would open the first.
            limit = settings.EVENTS.read()
            self._pair_limit = min(limit, chosen.event_limit() or limit) // 2
            self.is_capturing = getattr(chosen.api, "is_current_stream_capturing", bool)
            self.api = chosen.api
        self._bound = True
        return self.api is not None

    def find_pair(self, device_index: int, essential: bool) -> EventPair | None:
        with self._lock:
            home = self.free.setdefault(device_index, [])
            if len(self._pairs) >= self._pair_limit and essential:
                self._make_room()
            if home:
                return home.pop()
            if len(self._pairs) < self._pair_limit or self._drop_spare_pair():
                pair = EventPair(self.api, home)
                self._pairs.add(pair)
                return pair
        TIMERS.count("spans_without_events")
        return None

    def _make_room(self) -> None:
        oldest = next(iter(list(self.unread)), None)
        if oldest is None or oldest.pair is None or any(self.free.values()):
            return
        if not oldest.pair.end.query():
            TIMERS.count("pool_waits")
            self.wait_for_span(oldest)
        self.read_finished()

    def _drop_spare_pair(self) -> bool:
        """Give up a pair that another device is not using."""
        for home in self.free.values():
            if home:
                self._pairs.discard(home.pop())
                return True
        return False

    def give_up(self, error: Exception) -> None:
        self._bound, self.broken, self.api = True, True, None
        TIMERS.fail(error)

    @staticmethod
    def synchronize_instead(essential: bool) -> bool:
        """Without events, a timer that someone reads falls back on Megatron's own method."""
        waits = essential and not device.current().is_capturing()
        if waits:
            device.current().synchronize()
        return waits

    def _after_fork(self) -> None:
        """A forked child cannot use its parent's device, so it keeps to the host clock."""
        # Destroying an inherited event would call the driver.
        self._inherited = (self.free, self.unread)
        was_bound = self._bound
        self.forget()
        self._bound = was_bound


POOL = EventPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL._after_fork)
