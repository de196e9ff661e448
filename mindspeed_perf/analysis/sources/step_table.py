"""Step figures in memory, as a table of steps by ranks."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Tuple

import numpy as np

from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.sources.figures import Figure
from mindspeed_perf.analysis.sources.launches import RecordedLaunch
from mindspeed_perf.analysis.sources.overview import Totals
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.records import Header
from mindspeed_perf.analysis.sources.trace_table import TraceTable
from mindspeed_perf.schema.errors import UserError
from mindspeed_perf.schema.layout import Layout, Rank

#: Step numbers, both ends included.
Window = Tuple[float, float]
EVERY_STEP: Window = (-math.inf, math.inf)


@dataclass
class Coverage:
    """How a table relates to the job, of whose steps it may hold only some."""

    job_steps: Array
    warm_up_steps: int
    #: By row. The other rows are there for their extreme values, which would bias a mean or a median.
    representative: Array
    #: If the table is a sample: the totals of what it stands for, and the slowest steps and highest losses.
    totals: Totals | None = None
    outlier_rows: Array = field(default_factory=lambda: np.empty(0, dtype=int))


@dataclass
class StepTable:
    """Where a step was done twice, the table holds the later attempt."""

    title: str
    launches: list[RecordedLaunch]
    #: The table's columns.
    ranks: list[Rank]
    #: The table's rows: each step's number, and the launch that did it.
    steps: Array
    launch_of: Array
    warm_up: Array
    #: For each of COLUMNS, an array of steps by ranks, NaN where a figure is missing.
    table: dict[Figure, Array]
    header: Header
    #: What is missing or was left out.
    notes: list[Note]
    #: The table behind a run that was read from a public trace.
    trace: TraceTable | None = None
    coverage: Coverage = field(init=False)
    #: The steps that an overview stands for.
    window: Window = field(init=False, default=EVERY_STEP)
    #: The user's own timers: by name and for each of TIMER_FIGURES, steps by ranks. NaN if it did not run.
    timers: dict[str, dict[str, Array]] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.coverage = Coverage(self.steps, int(self.warm_up.sum()), np.ones(len(self.steps), dtype=bool))

    @property
    def missing_ranks(self) -> list[int]:
        return sorted(set(range(self.ranks[0].world_size)) - {place.rank for place in self.ranks})

    @property
    def layout(self) -> Layout:
        return self.header.layout

    @property
    def schedule(self) -> str:
        return self.layout.schedule

    @property
    def chunks(self) -> int:
        return self.layout.chunks

    def rows(self, window: Window = EVERY_STEP) -> Array:
        """The rows within a window, less warm-up, failed steps and the outliers that a sample keeps."""
        job_steps = self.coverage.job_steps
        if len(job_steps) and not ((job_steps >= window[0]) & (job_steps <= window[1])).any():
            raise UserError(
                f"no step lies in that window; the run has steps {job_steps[0]} to {job_steps[-1]}"
            )
        inside = (self.steps >= window[0]) & (self.steps <= window[1]) & self.coverage.representative
        inside &= ~(self.table["failed"] > 0).any(axis=1)
        steady = inside & ~self.warm_up
        return np.flatnonzero(steady if steady.any() else inside)

    def every_row(self, window: Window) -> Array:
        """For a trace, which also shows warm-up and failed steps."""
        if not len(self.coverage.job_steps):
            raise UserError("no step has finished yet")
        self.rows(window)  # Refuses a window that lies outside the run.
        return np.flatnonzero((self.steps >= window[0]) & (self.steps <= window[1]))

    def with_outliers(self, rows: Array) -> Array:
        """For what shows extremes."""
        return np.union1d(rows, self.coverage.outlier_rows)
