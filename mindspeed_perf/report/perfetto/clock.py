"""One clock for all the steps of a trace."""

from __future__ import annotations

import math

import numpy as np

from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.timeline import Timeline


class Clock:
    """Joins the steps' timelines, each with its own zero and reference host, into one that starts at 0."""

    def __init__(self, run: StepTable) -> None:
        self._run = run
        self._launch = -1
        self._origin_s = math.nan
        self._shift_ms = np.empty(0)
        self._end_ms = 0.0

    def offset_ms(self, row: int, timeline: Timeline, first_ms: float, last_ms: float) -> float:
        """What to add to the times of a step that runs from `first_ms` to `last_ms`."""
        if math.isnan(self._origin_s):
            self._origin_s = timeline.origin_s + first_ms / 1e3
        floor_ms = 0.0
        if self._run.launch_of[row] != self._launch:
            # A new launch may be on other hosts, of which we know only that they came later.
            self._launch, floor_ms = self._run.launch_of[row], self._end_ms
            self._shift_ms = np.full(len(timeline.ranks), math.nan)
        shift_ms = timeline.begin_ms - (self._run.table["start_s"][row] - timeline.origin_s) * 1e3
        # The first rank seen before keeps its shift, so time does not jump when the reference rank has a gap.
        changes_ms = (self._shift_ms - shift_ms)[np.isfinite(self._shift_ms - shift_ms)]
        elapsed_ms = (timeline.origin_s - self._origin_s) * 1e3
        offset_ms = max(elapsed_ms + (changes_ms[0] if len(changes_ms) else 0.0), floor_ms - first_ms)
        self._shift_ms = np.where(np.isfinite(shift_ms), shift_ms + offset_ms - elapsed_ms, self._shift_ms)
        self._end_ms = max(self._end_ms, offset_ms + last_ms)
        return float(offset_ms)
