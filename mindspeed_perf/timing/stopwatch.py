"""The one implementation of a timer, under Megatron's timers and the user's alike."""

from __future__ import annotations

import time

from mindspeed_perf.timing.pool import POOL, EventPair


class Span:
    """One interval. Defaults live on the class, which makes a span cheap to create."""

    watch: Stopwatch
    generation: int
    host_start_s: float
    host_end_s: float
    pair: EventPair | None = None
    device_ms: float | None = None
    #: The interval touched a graph capture, in which the device runs nothing.
    captured = False

    @property
    def elapsed_ms(self) -> float:
        return (self.host_end_s - self.host_start_s) * 1e3 if self.device_ms is None else self.device_ms


class Stopwatch:
    """Sums spans. It checks nothing: each kind of timer has its own rules about misuse."""

    def __init__(self, name: str, on_device: bool = True, essential: bool = True) -> None:
        self.name = name
        self.on_device = on_device
        #: Someone reads this timer, so it may wait for an event when the pool is full.
        self.essential = essential
        self.span: Span | None = None
        self.total_ms = 0.0
        self.count = 0
        self.lifetime_ms = 0.0
        self.lifetime_count = 0
        # Spans that were unread at a reset belong to an earlier generation.
        self._generation = 0

    def start(self) -> Span:
        span = Span()
        span.watch = self
        if self.on_device:
            POOL.mark_start(span)
        span.host_start_s = time.perf_counter()
        self.span = span
        return span

    def stop(self, span: Span) -> None:
        self.span = None
        span.generation = self._generation
        span.host_end_s = time.perf_counter()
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

    def abandon(self) -> None:
        """Forget the running span, if there is one."""
        span, self.span = self.span, None
        if span is not None:
            POOL.release(span)

    def clear(self) -> None:
        """Zero the totals since the last clearing; the lifetime totals stay."""
        self._generation += 1
        self.total_ms = 0.0
        self.count = 0
