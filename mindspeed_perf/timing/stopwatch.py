"""The one implementation of a timer, under Megatron's timers and the user's alike."""

from __future__ import annotations

import itertools
import time
from typing import Any

from mindspeed_perf.features import MARKERS
from mindspeed_perf.run_format import KINDS, UNRECORDED
from mindspeed_perf.timing.pool import POOL, EventPair

# A step that never ends must not fill the memory.
MOST_SPANS_PER_STEP = 100_000
_starts = itertools.count()


class Span:
    """One interval. Defaults live on the class, which makes a span cheap to create."""

    watch: Stopwatch
    generation: int
    #: Counts starts, and so tells what lies inside what where the clock is too coarse to.
    order: int
    host_start_s: float
    #: Zero while the span is open.
    host_end_s = 0.0
    pair: EventPair | None = None
    device_ms: float | None = None
    #: The interval touched a graph capture, in which the device runs nothing.
    captured = False
    #: The span of the step that this one lies in, and how long after its start this one ended.
    anchor: Span | None = None
    device_end_ms: float | None = None
    marker: Any = None
    # For the record; see docs/run-format.md.
    chunk = -1
    flags = 0
    detail = -1

    @property
    def elapsed_ms(self) -> float:
        return (self.host_end_s - self.host_start_s) * 1e3 if self.device_ms is None else self.device_ms


class Timeline:
    """Where spans go while a step is being recorded."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.spans: list[Span] | None = None
        self.anchor: Span | None = None
        #: By kind, the span that started last.
        self.latest: list[Span | None] = [None] * len(KINDS)
        #: The profiler's range functions, where markers are on.
        self.ranges: Any = None

    def open_span(self, kind: int) -> Span | None:
        span = self.latest[kind]
        return None if span is None or span.host_end_s else span


TIMELINE = Timeline()


class Stopwatch:
    """Sums spans. It checks nothing: each kind of timer has its own rules about misuse."""

    def __init__(
        self, name: str, on_device: bool = True, essential: bool = True, kind: int = UNRECORDED
    ) -> None:
        self.name = name
        self.on_device = on_device
        #: Someone reads this timer. Others take events only for the record, and never wait for one.
        self.essential = essential
        self.kind = kind
        self.span: Span | None = None
        self.total_ms = 0.0
        self.count = 0
        self.lifetime_ms = 0.0
        self.lifetime_count = 0
        # Spans that were unread at a reset belong to an earlier generation.
        self._generation = 0

    def start(self) -> Span:
        self.span = TIMELINE.latest[self.kind] = span = Span()
        span.watch = self
        span.order = next(_starts)
        if TIMELINE.ranges is not None and self.kind:
            span.marker = MARKERS.attempt(TIMELINE.ranges.range_start, self.name)
        if self.on_device and (self.essential or TIMELINE.spans is not None):
            POOL.mark_start(span)
        span.host_start_s = time.perf_counter()
        return span

    def stop(self, span: Span) -> None:
        self.span = None
        span.generation = self._generation
        span.host_end_s = time.perf_counter()
        recorded = TIMELINE.spans
        if recorded is not None and self.kind and len(recorded) < MOST_SPANS_PER_STEP:
            span.anchor = TIMELINE.anchor
            recorded.append(span)
        if span.marker is not None:
            _end_marker(span)
        if not (self.on_device and POOL.mark_end(span)):
            if span.captured:
                return
            self.add(span)
        self.count += 1
        self.lifetime_count += 1

    def add(self, span: Span) -> None:
        elapsed_ms = span.elapsed_ms
        self.lifetime_ms += elapsed_ms
        if span.generation == self._generation:
            self.total_ms += elapsed_ms

    def settle(self) -> None:
        """Bring the totals up to date, waiting for this timer's events alone."""
        POOL.wait_for(self)

    def abandon(self, span: Span | None = None) -> None:
        """Forget a running span; by default the latest."""
        span, self.span = span or self.span, None
        if span is not None:
            span.host_end_s = time.perf_counter()
            _end_marker(span)
            POOL.release(span)

    def clear(self) -> None:
        """Zero the totals since the last clearing; the lifetime totals stay."""
        self._generation += 1
        self.total_ms = 0.0
        self.count = 0


def _end_marker(span: Span) -> None:
    if span.marker is not None and TIMELINE.ranges is not None:
        MARKERS.attempt(TIMELINE.ranges.range_end, span.marker)
