"""Which microbatches of a detail step get detail spans. Ranks of one stage choose the same ones."""

from __future__ import annotations

from collections import Counter

from mindspeed_perf.runtime.timing.span import Span
from mindspeed_perf.runtime.timing.stopwatch import TIMELINE
from mindspeed_perf.schema.spans import SAMPLED, SpanKind

_FORWARD, _BACKWARD = SpanKind.FORWARD, SpanKind.BACKWARD
_MOST_MICROBATCHES = 4
# Layers times microbatches. It keeps the cost of a deep stage near that of a shallow one.
_MOST_LAYER_PASSES = 32


class Sampler:
    def __init__(self) -> None:
        self._chosen: set[int] = set()
        self._forwards: Counter[int] = Counter()
        self._latest_forward: Span | None = None

    def choose(self, microbatches: int | None, layers: int) -> None:
        """Spread over the step, since its first and last microbatches also wait for parameters and peers."""
        count = max(1, min(_MOST_MICROBATCHES, _MOST_LAYER_PASSES // max(1, layers)))
        microbatches = microbatches or count
        self._chosen = {(2 * place + 1) * microbatches // (2 * count) for place in range(count)}

    def open_pass(self) -> Span | None:
        """The forward or backward that is running. Its flags say whether it is sampled."""
        span = TIMELINE.open_span(_BACKWARD)
        if span is not None:
            return span
        span = TIMELINE.open_span(_FORWARD)
        if span is not None and span is not self._latest_forward:
            self._latest_forward = span
            if self._forwards[span.chunk] in self._chosen:
                span.flags |= SAMPLED
            self._forwards[span.chunk] += 1
        return span

    def sampled_pass(self) -> Span | None:
        span = self.open_pass()
        return span if span is not None and span.flags & SAMPLED else None

    def sample_backward(self) -> Span | None:
        """For a gradient hook. Only a sampled forward leaves those, whatever the schedule's order."""
        span = TIMELINE.open_span(_BACKWARD)
        if span is not None:
            span.flags |= SAMPLED
        return span
