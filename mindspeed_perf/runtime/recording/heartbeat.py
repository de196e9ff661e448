"""Where a rank is right now, read from host memory alone, so that it works while the device hangs."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from typing import Any

from mindspeed_perf.runtime import settings
from mindspeed_perf.runtime.recording.step import Step, number_microbatches
from mindspeed_perf.runtime.timing.stopwatch import TIMELINE
from mindspeed_perf.schema.spans import SpanKind

_LONGEST_INTERVAL_S = 2.0
# A user's timer may go on running in another thread while training hangs.
_SIGNS_OF_PROGRESS = [kind for kind in SpanKind if kind is not SpanKind.USER]


def position(step: Step | None) -> dict[str, Any]:
    """The step, its open spans from the outside in, and the microbatches that await their backward."""
    latest = [TIMELINE.open_span(kind) for kind in SpanKind if kind is not SpanKind.UNRECORDED]
    still_open = sorted((span for span in latest if span is not None), key=lambda span: span.order)
    closed = [] if step is None else [span for span in list(step.spans) if span not in still_open]
    spans = [*closed, *reversed(still_open)]
    places = list(zip(spans, *number_microbatches(spans, step.chunks if step else 1)))
    in_flight: dict[tuple[int, int], None] = {}
    for span, chunk, microbatch in places:
        if span.watch.kind == SpanKind.FORWARD and microbatch >= 0:
            in_flight[chunk, microbatch] = None
        elif span.watch.kind == SpanKind.BACKWARD and span not in still_open:
            in_flight.pop((chunk, microbatch), None)
    return {
        "step": None if step is None else step.number,
        "open_spans": [
            {
                "name": span.watch.name,
                "kind": span.watch.kind.key,
                "chunk": chunk,
                "microbatch": microbatch,
            }
            for span, chunk, microbatch in reversed(places[len(closed) :])
        ],
        "in_flight": [{"chunk": chunk, "microbatch": microbatch} for chunk, microbatch in in_flight],
    }


class Heartbeat:
    def __init__(self) -> None:
        self.step: Step | None = None
        #: "running", "finished" or "failed".
        self.state = "running"
        self.thread = threading.get_ident()
        self._stall_s = settings.STALL_S.read()
        self.interval_s = min(_LONGEST_INTERVAL_S, self._stall_s / 4)
        self._progress: object = None
        self._progressed_s = time.monotonic()

    def read(self) -> dict[str, Any]:
        now_s = time.monotonic()
        # Any timer's start counts, also in an evaluation, whose spans are not kept.
        progress = [getattr(TIMELINE.latest[kind], "order", None) for kind in _SIGNS_OF_PROGRESS]
        if progress != self._progress:
            self._progress, self._progressed_s = progress, now_s
        quiet_s = now_s - self._progressed_s
        frame = sys._current_frames().get(self.thread) if quiet_s >= self._stall_s else None
        return {
            "time_s": round(time.time(), 3),
            "state": self.state,
            **position(self.step),
            "quiet_s": round(quiet_s, 1),
            "stack": None if frame is None else traceback.format_stack(frame),
        }
