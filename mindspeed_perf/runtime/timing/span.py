"""A timed interval, and what it is measured with."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.schema.spans import SpanKind

OPEN = float("inf")


class EventPair:
    """Both events are taken when a span starts, so that stopping it never waits."""

    __slots__ = ("__weakref__", "end", "start")

    def __init__(self, event_class: Any) -> None:
        self.start = event_class(enable_timing=True)
        self.end = event_class(enable_timing=True)


class KnownStream:
    """A stream's object, kept because torch builds a new one at every call of `current_stream()`."""

    __slots__ = ("free", "key", "stream")

    def __init__(self, key: object, stream: Any, free: list[EventPair]) -> None:
        self.key = key
        self.stream = stream
        #: The spare events of the stream's device.
        self.free = free


class TimerTotals:
    """What a timer's spans add up to."""

    name: str
    kind: SpanKind
    #: Someone reads this timer. Others take events only for the record, and never wait for one.
    essential: bool
    total_ms: float
    lifetime_ms: float
    #: Spans that began before this one do not count in the total, however late they are read.
    first_counted: int

    def add(self, span: Span, elapsed_ms: float) -> None:
        self.lifetime_ms += elapsed_ms
        if span.order >= self.first_counted:
            self.total_ms += elapsed_ms


class Span:
    """One interval. `Stopwatch.begin` fills it, which is quicker than a constructor would be."""

    __slots__ = (
        *("watch", "order", "host_start_s", "host_end_s", "pair", "stream", "device_ms", "captured"),
        *("anchor", "device_end_ms", "marker", "chunk", "flags", "detail"),
    )
    watch: TimerTotals
    #: Counts starts, and so tells what lies inside what where the clock is too coarse to.
    order: int
    host_start_s: float
    #: OPEN until the span ends.
    host_end_s: float
    #: Held from the span's start until it is read.
    pair: EventPair | None
    stream: KnownStream
    device_ms: float | None
    #: The interval touched a graph capture, in which the device runs nothing.
    captured: bool
    #: The span of the step that this one lies in, and how long after its start this one ended.
    anchor: Span | None
    device_end_ms: float | None
    marker: Any
    # For the record; see docs/run-format.md.
    chunk: int
    flags: int
    detail: int

    @property
    def elapsed_ms(self) -> float:
        return (self.host_end_s - self.host_start_s) * 1e3 if self.device_ms is None else self.device_ms
