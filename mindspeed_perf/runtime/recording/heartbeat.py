"""What a rank says about itself every few seconds. It makes no device call."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from typing import Any

from mindspeed_perf.runtime import settings
from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.runtime.recording import endings, process_groups
from mindspeed_perf.runtime.recording.position import position
from mindspeed_perf.runtime.recording.step import Step
from mindspeed_perf.runtime.timing.stopwatch import TIMELINE
from mindspeed_perf.schema.profiles import OFF, Answer
from mindspeed_perf.schema.spans import SpanKind

_LONGEST_INTERVAL_S = 2.0
# A user's timer may go on running in another thread while training hangs.
_SIGNS_OF_PROGRESS = [kind for kind in SpanKind if kind is not SpanKind.USER]


class Heartbeat:
    def __init__(self) -> None:
        self.step: Step | None = None
        #: "running", "finished" or "off". An ending that is a failure overrules it.
        self.state = "running"
        self.ended: endings.Ending | None = None
        self.exits = endings.ExitWatch(lambda: self.step)
        self.thread = threading.get_ident()
        #: The next beat should not wait for its turn.
        self.has_news = False
        self.profile = Answer(OFF)
        #: Lines for the step file.
        self.recovered_stalls: list[dict[str, Any]] = []
        self.stall_s = settings.STALL_S.read()
        self.interval_s = min(_LONGEST_INTERVAL_S, self.stall_s / 4)
        self._collective_guard = Guard("naming the collective of a stall")
        self._progress: object = None
        self._progressed_s = time.monotonic()
        self._latest: dict[str, Any] = {"progress_s": round(time.time(), 3), "step": None, "open_spans": []}
        self._stall: dict[str, Any] | None = None

    @property
    def has_failed(self) -> bool:
        return endings.is_failure(self.ended)

    def read(self) -> dict[str, Any]:
        now_s = time.monotonic()
        # Any timer's start counts, also in an evaluation, whose spans are not kept.
        spans = [TIMELINE.latest[kind] for kind in _SIGNS_OF_PROGRESS]
        progress = [getattr(span, "order", None) for span in spans]
        progress_s = self._latest["progress_s"]
        if progress != self._progress:
            self._end_stall(now_s)
            self._progress, self._progressed_s = progress, now_s
            starts_s = [span.host_start_s for span in spans if span and hasattr(span, "host_start_s")]
            since_s = time.perf_counter() - max(starts_s) if starts_s else 0.0
            progress_s = round(time.time() - since_s, 3)
        quiet_s = now_s - self._progressed_s
        frame = sys._current_frames().get(self.thread) if quiet_s >= self.stall_s else None
        # At once and only once: a thread that spins moves on, and a generator's frame then loses its callers.
        frames = [] if frame is None else list(traceback.walk_stack(frame))[::-1]
        ended = self.ended or self.exits.ending_during_shutdown()
        step = self.step
        beat = self._latest = {
            "time_s": round(time.time(), 3),
            "state": "failed" if endings.is_failure(ended) else self.state,
            **position(step),
            "quiet_s": round(quiet_s, 1),
            "stack": traceback.StackSummary.extract(iter(frames)).format() if frames else None,
            "progress_s": progress_s,
            "interval_s": self.interval_s,
            "thread": self.thread,
            "ended": ended,
            "profile": self.profile.to_json(),
            "profiled": step is not None and step.figures.profiled,
        }
        if frames:
            beat["collective"] = self._collective_guard.attempt(process_groups.collective_in, frames)
            self._begin_stall(beat["stack"])
        if ended is not None and ended["how"] == "return":
            self._end_stall(now_s)
        return dict(beat)

    def note_held_lock(self, stack: tuple[str, ...]) -> None:
        """Native code has held Python's lock since the latest beat, and has now let go."""
        if time.monotonic() - self._progressed_s >= self.stall_s:
            self._begin_stall(list(stack))["held_lock"] = True

    def _begin_stall(self, stack: list[str]) -> dict[str, Any]:
        if self._stall is None:
            where = {key: self._latest[key] for key in ("progress_s", "step", "open_spans")}
            self._stall = {**where, "stack": stack, "held_lock": False}
        return self._stall

    def _end_stall(self, now_s: float) -> None:
        stall, self._stall = self._stall, None
        if stall is not None:
            times = {"time_s": round(time.time(), 3), "quiet_s": round(now_s - self._progressed_s, 1)}
            self.recovered_stalls.append({"type": "stall", **times, **stall})
