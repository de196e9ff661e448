"""Where the host is, read from host memory alone, so that it works while the device hangs."""

from __future__ import annotations

from typing import Any, NamedTuple

from mindspeed_perf.runtime.recording.step import Step, number_microbatches
from mindspeed_perf.runtime.timing.span import Span
from mindspeed_perf.runtime.timing.stopwatch import TIMELINE
from mindspeed_perf.schema.spans import SpanKind


class Place(NamedTuple):
    span: Span
    chunk: int
    microbatch: int

    def to_json(self) -> dict[str, Any]:
        watch = self.span.watch
        return {
            "name": watch.name,
            "kind": watch.kind.key,
            "chunk": self.chunk,
            "microbatch": self.microbatch,
        }


def open_spans() -> list[Span]:
    """From the outside in."""
    latest = [TIMELINE.open_span(kind) for kind in SpanKind if kind is not SpanKind.UNRECORDED]
    return sorted((span for span in latest if span is not None), key=lambda span: span.order)


def places(step: Step | None, still_open: list[Span]) -> list[Place]:
    """In the order in which the spans ended, or will end."""
    closed = [] if step is None else [span for span in list(step.spans) if span not in still_open]
    spans = [*closed, *reversed(still_open)]
    return list(map(Place, spans, *number_microbatches(spans, step.chunks if step else 1)))


def position(step: Step | None) -> dict[str, Any]:
    """The step, its open spans from the outside in, and the microbatches that await their backward."""
    still_open = open_spans()
    placed = places(step, still_open)
    in_flight: dict[tuple[int, int], None] = {}
    for span, chunk, microbatch in placed:
        if span.watch.kind == SpanKind.FORWARD and microbatch >= 0:
            in_flight[chunk, microbatch] = None
        elif span.watch.kind == SpanKind.BACKWARD and span not in still_open:
            in_flight.pop((chunk, microbatch), None)
    return {
        "step": None if step is None else step.number,
        "open_spans": [place.to_json() for place in reversed(placed[len(placed) - len(still_open) :])],
        "in_flight": [{"chunk": chunk, "microbatch": microbatch} for chunk, microbatch in in_flight],
    }
