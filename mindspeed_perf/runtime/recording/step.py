"""A step as the training thread gathers it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from mindspeed_perf.runtime.timing.span import Span
from mindspeed_perf.schema.details import DetailKind, Group
from mindspeed_perf.schema.spans import SpanKind
from mindspeed_perf.schema.step_figures import StepFigures

# Looking a member up on its enum takes as long as the rest of a comparison.
FORWARD, BACKWARD = SpanKind.FORWARD, SpanKind.BACKWARD


@dataclass(eq=False)
class Detail:
    """A collective or a layer. Start its span, emit `signals.detail_began` with it, and then stop the span.

    Its values can be filled in until the next step begins. -1 is unknown.
    """

    #: From a Stopwatch of no kind, which keeps it out of the step's sums. That watch gives the name.
    span: Span
    kind: DetailKind
    #: The forward, backward or other span of the step that it lies in.
    within: Span | None = None
    #: The detail that it lies in, as a collective does in a layer.
    parent: Detail | None = None
    group: Group | None = None
    layer: int = -1
    sequence: int = -1
    bytes: int = -1
    tokens: int = -1
    parameters: int = -1


class Step:
    """It lasts until the next one begins."""

    span: Span
    #: The last of its spans to be read, which is its own if that got events.
    last_span: Span

    def __init__(self, number: int, chunks: int, reads_no_data: bool, asynchronous: bool) -> None:
        self.number = number
        #: The number of model chunks; zero if the schedule's order of backwards is not known.
        self.chunks = chunks
        #: If true, a step with no data span waited 0 ms. If false, its wait is unknown.
        self.reads_no_data = reads_no_data
        #: Whether the device runs behind the host, so that the host's clock says nothing about it.
        self.asynchronous = asynchronous
        self.spans: list[Span] = []
        self.details: list[Detail] = []
        #: The writer's thread adds those that come from the spans.
        self.figures = StepFigures(number)
        #: A number, or a buffer into which the device will copy one.
        self.loss: Any = None
        self.own_cost_s = 0.0

    def attach(self, detail: Detail) -> None:
        detail.span.anchor = self.span  # So that its events are placed on this step's device clock.
        self.details.append(detail)


def number_microbatches(spans: list[Span], chunks: int) -> tuple[list[int], list[int]]:
    """Each span's chunk and microbatch, or -1. The timers tell neither; their order does."""
    span_chunks, microbatches = [-1] * len(spans), [-1] * len(spans)
    forward_chunks: list[int] = []
    backwards = 0
    forwards_of: dict[int, int] = defaultdict(int)
    backwards_of: dict[int, int] = defaultdict(int)
    for index, span in enumerate(spans):
        kind, chunk = span.watch.kind, span.chunk
        if kind is FORWARD:
            chunk = 0 if chunks == 1 else chunk
            forward_chunks.append(chunk)
            counts = forwards_of
        elif kind is BACKWARD:
            # The backwards follow the forwards' table, with the chunks reversed.
            ordered = chunks and backwards < len(forward_chunks) and forward_chunks[backwards] >= 0
            chunk = chunks - 1 - forward_chunks[backwards] if ordered else -1
            backwards += 1
            counts = backwards_of
        else:
            if chunk >= 0:  # Inside a forward, which has yet to end.
                span_chunks[index], microbatches[index] = chunk, forwards_of[chunk]
            continue
        if chunk >= 0:
            span_chunks[index] = chunk
            microbatches[index] = count = counts[chunk]
            counts[chunk] = count + 1
    return span_chunks, microbatches
