"""Emits each span as an NVTX or mstx range, for the vendor's profiler."""

from __future__ import annotations

from typing import Any, Callable

from mindspeed_perf.runtime import device, settings
from mindspeed_perf.runtime.device.errors import device_call
from mindspeed_perf.runtime.feature import Feature
from mindspeed_perf.runtime.guard import SKIPPED
from mindspeed_perf.runtime.signals import Signals
from mindspeed_perf.runtime.timing.stopwatch import TIMELINE

MARKERS = settings.switch("MINDSPEED_PERF_MARKERS", False)


class Markers(Feature):
    key = "markers"
    settings = (MARKERS,)
    follows_steps = needs_every_span = True
    _ranges: Any = None

    @classmethod
    def why_off(cls) -> str | None:
        return None if MARKERS.read() else "MINDSPEED_PERF_MARKERS is not 1"

    def connect(self, signals: Signals) -> None:
        signals.job_started.connect(self, self._find_profiler)

    def release(self) -> None:
        TIMELINE.markers = None

    def open(self, name: str) -> Any:
        return self.attempt(_call_profiler, self._ranges.range_start, name)

    def close(self, marker: Any) -> None:
        self.attempt(_call_profiler, self._ranges.range_end, marker)

    def _find_profiler(self) -> None:
        self._ranges = device.current().ranges()
        if self._ranges is None:
            self.set(SKIPPED, "this device has no profiler ranges")
        else:
            TIMELINE.markers = self


@device_call
def _call_profiler(function: Callable[[Any], Any], argument: Any) -> Any:
    return function(argument)
