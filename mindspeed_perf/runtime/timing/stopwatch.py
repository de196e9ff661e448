"""The one implementation of a timer, under Megatron's timers and the user's alike."""

from __future__ import annotations

import itertools
import time
from typing import Any, Callable

from mindspeed_perf.runtime.timing.pool import POOL
from mindspeed_perf.runtime.timing.span import OPEN, Span, TimerTotals
from mindspeed_perf.schema.spans import UNFINISHED, SpanKind

# A step that never ends must not fill the memory.
MOST_SPANS_PER_STEP = 100_000
_starts = itertools.count()


class LiveTimeline:
    """Where spans go while a step is being recorded."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.spans: list[Span] | None = None
        self.anchor: Span | None = None
        #: The thread that runs the step.
        self.thread: int | None = None
        #: Called with each span that ends on the device, while an earlier step waits to be read.
        self.reader: Callable[[Span], None] | None = None
        #: By kind, the span that started last.
        self.latest: dict[SpanKind, Span | None] = dict.fromkeys(SpanKind)
        #: Has `open(name)` and `close(marker)`, where the profiler's markers are on.
        self.markers: Any = None

    def open_span(self, kind: SpanKind) -> Span | None:
        span = self.latest[kind]
        return span if span is not None and span.host_end_s == OPEN else None


TIMELINE = LiveTimeline()


class Stopwatch(TimerTotals):
    """Sums spans. Each kind of timer adds its own rules through `before_begin` and `before_end`.

    `begin` and `end` run for every span of a job. A call costs as much as several of their lines, so
    they make none in the usual case, and reach into the pool instead.
    """

    def __init__(
        self, name: str, on_device: bool = True, essential: bool = True, kind: SpanKind = SpanKind.UNRECORDED
    ) -> None:
        self.name = name
        self.on_device = on_device
        self.essential = essential
        self.kind = kind
        #: Whether `before_begin` and `before_end` are called even when all is in order.
        self.always_checks = False
        #: Objects with an `emit(span)`, which are false while nobody listens.
        self.on_begin: Any = None
        self.on_end: Any = None
        self.span: Span | None = None
        self.total_ms = 0.0
        self.lifetime_ms = 0.0
        self.lifetime_count = 0
        self.cleared_count = 0
        self.first_counted = 0

    def begin(self, barrier: bool = False) -> None:
        if self.span is not None or barrier or self.always_checks:
            self.before_begin(barrier)
        span = Span()
        span.watch = self
        span.order = next(_starts)
        span.pair = span.device_ms = span.anchor = span.device_end_ms = None
        span.host_end_s = OPEN
        span.flags = 0
        span.chunk = span.detail = -1
        span.captured = False
        self.span = TIMELINE.latest[self.kind] = span
        try:
            if TIMELINE.markers is not None and self.kind:
                span.marker = TIMELINE.markers.open(self.name)
            wanted = self.on_device and (self.essential or TIMELINE.spans is not None)
            if not wanted or (POOL.api is None and not POOL.bind(self.essential)):
                pass
            elif POOL.is_capturing():
                span.captured = True
            else:
                key, stream = POOL.stream_key(POOL.device_index()), POOL.latest_stream
                if key != stream.key:
                    stream = POOL.switch_stream(key)
                try:
                    pair: Any = stream.free.pop()
                except IndexError:
                    pair = None
                if pair is None:  # Outside the handler, so that an error of the job's is not chained to ours.
                    pair = POOL.find_pair(stream.free, self.essential)
                if pair is not None:
                    pair.start.record(stream.stream)
                    span.pair, span.stream = pair, stream
        except Exception as error:
            self._after_failed_start(span, error)
        span.host_start_s = time.perf_counter()
        if self.on_begin:
            self.on_begin.emit(span)

    def end(self, barrier: bool = False) -> None:
        span = self.span
        if span is None or barrier or self.always_checks:
            self.before_end(barrier)
            if span is None:
                return
        self.span = None
        span.host_end_s = time.perf_counter()
        if TIMELINE.markers is not None:
            _end_marker(span)
        try:
            pair = span.pair
            if pair is None or POOL.api is None or POOL.is_capturing():
                pair = None
            else:
                # On the stream where it began: NPU refuses a pair that spans two.
                pair.end.record(span.stream.stream)
                POOL.unread[span] = None
                self.lifetime_count += 1
        except Exception as error:
            POOL.give_up(error)
            pair = None
        recorded = TIMELINE.spans
        if recorded is not None and self.kind and len(recorded) < MOST_SPANS_PER_STEP:
            span.anchor = TIMELINE.anchor
            recorded.append(span)
        reader = TIMELINE.reader  # Read once, since the training thread may clear it.
        if pair is None:
            self._end_on_host(span)
        elif reader is not None:
            reader(span)
        if self.on_end:
            self.on_end.emit(span)

    def before_begin(self, barrier: bool) -> None:
        pass

    def before_end(self, barrier: bool) -> None:
        pass

    def _after_failed_start(self, span: Span, error: Exception) -> None:
        try:
            POOL.give_up(error)
        except Exception:
            self.abandon(span)  # A job that recovers from its error will start this timer again.
            raise

    def _end_on_host(self, span: Span) -> None:
        if span.pair is not None:
            span.captured = POOL.api is not None
            POOL.release(span)
        if POOL.broken and self.on_device and POOL.synchronize_instead(self.essential):
            span.host_end_s = time.perf_counter()
        if not span.captured:
            self.lifetime_count += 1
            self.add(span, (span.host_end_s - span.host_start_s) * 1e3)

    def start(self) -> Span:
        """`begin`, for a caller that keeps the span."""
        self.begin()
        return self.span  # type: ignore[return-value]

    def stop(self, span: Span) -> None:
        self.span = span
        self.end()

    def stop_after(self, span: Span, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the job's function, and then stop the span."""
        try:
            result = function(*args, **kwargs)
        except BaseException:
            self.interrupt(span)
            raise
        self.span = span
        self.end()
        return result

    def interrupt(self, span: Span) -> None:
        """End a span that an exception leaves. A device call could raise now, and hide that exception."""
        self.span, span.host_end_s = None, time.perf_counter()
        span.flags |= UNFINISHED
        POOL.release(span)
        recorded = TIMELINE.spans
        if recorded is not None and self.kind and len(recorded) < MOST_SPANS_PER_STEP:
            recorded.append(span)

    @property
    def count(self) -> int:
        return self.lifetime_count - self.cleared_count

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
        self.first_counted = next(_starts) if self.span is None else self.span.order
        self.total_ms = 0.0
        self.cleared_count = self.lifetime_count


def _end_marker(span: Span) -> None:
    marker = getattr(span, "marker", None)
    if marker is not None and TIMELINE.markers is not None:
        TIMELINE.markers.close(marker)
