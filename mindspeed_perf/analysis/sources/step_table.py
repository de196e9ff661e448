"""Step figures in memory, as a table of steps by ranks."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Callable

import numpy as np

from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.sources.configurations import configuration_numbers, places
from mindspeed_perf.analysis.sources.figures import Figure
from mindspeed_perf.analysis.sources.job_steps import EVERY_STEP as EVERY_STEP
from mindspeed_perf.analysis.sources.job_steps import Window as Window
from mindspeed_perf.analysis.sources.job_steps import (
    counted_steps,
    is_inside,
    launches_in,
    reaches_the_end,
    warm_up_steps,
)
from mindspeed_perf.analysis.sources.launches import RecordedLaunch
from mindspeed_perf.analysis.sources.overview import Totals
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.records import Header
from mindspeed_perf.analysis.sources.step_times import near_shift, place_of_shift, read_step_ms
from mindspeed_perf.analysis.sources.trace_table import TraceTable
from mindspeed_perf.schema.errors import UserError
from mindspeed_perf.schema.layout import Layout, Rank

_STEPS_AROUND_A_SHIFT = 4


@dataclass
class Coverage:
    """How a table relates to the job, of whose steps it may hold only some."""

    #: All that were recorded with the table's parallel sizes, abandoned ones too.
    job_steps: Array
    warm_up_steps: int
    #: By row. The other rows are there for their extreme values, which would bias a mean or a median.
    representative: Array
    #: If the table's configuration is sampled: the totals of what the sample stands for.
    totals: Totals | None = None
    totals_by_configuration: dict[int, Totals] = field(default_factory=dict)
    #: If the table is a sample: slow steps, and the highest losses.
    outlier_rows: Array = field(default_factory=lambda: np.empty(0, dtype=int))


@dataclass
class StepTable:
    """One attempt at each step. An overview has no abandoned step, unless its window has no other."""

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
    #: From a reader that follows the job, and keeps work from table to table: what stands in for
    #: `graph_of`, and where `read_details` keeps each launch's details.
    graph_source: Callable[[StepTable, Array, int | None], Any] | None = field(init=False, default=None)
    kept_details: dict[str, Any] | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.coverage = Coverage(self.steps, int(self.warm_up.sum()), np.ones(len(self.steps), dtype=bool))

    @property
    def missing_ranks(self) -> list[int]:
        return sorted(set(range(self.ranks[0].world_size)) - {place.rank for place in self.ranks})

    @property
    def layout(self) -> Layout:
        return self.header.layout

    @property
    def parallel_sizes(self) -> tuple[int, int, int, int]:
        """Those of all its rows."""
        return self.launches[int(self.launch_of.max(initial=0))].parallel_sizes

    @property
    def schedule(self) -> str:
        return self.layout.schedule

    @property
    def chunks(self) -> int:
        return self.layout.chunks

    @property
    def reaches_the_end(self) -> bool:
        """Whether the window holds the job's latest step, or would hold its first."""
        return reaches_the_end(self.launches, self.window)

    @property
    def launches_in_window(self) -> range:
        """Indices into `launches`."""
        return launches_in(self.launches, self.window)

    @property
    def is_disturbed(self) -> Array:
        """By row: the step failed or was profiled on some rank, so its times say nothing about the job."""
        return np.asarray(((self.table["failed"] > 0) | (self.table["profiled"] > 0)).any(axis=1))

    @cached_property
    def configuration_of(self) -> Array:
        """By launch: a number that rises where the settings or hosts change."""
        return np.array(configuration_numbers(self.launches))

    def configurations(self, rows: Array) -> list[Array]:
        """Those rows, split where the job was restarted with other settings or hosts. The oldest first."""
        numbers = self.configuration_of[self.launch_of[rows]]
        return [rows[numbers == number] for number in np.unique(numbers)]

    def latest_launch(self, rows: Array) -> RecordedLaunch:
        return self.launches[int(self.launch_of[rows[-1]])]

    def latest_configuration(self, rows: Array) -> tuple[StepTable, Array]:
        """The job as it ran last: the table as that configuration sees it, and its share of the rows."""
        return self.as_configured(rows), (self.configurations(rows) or [rows])[-1]

    def as_configured(self, rows: Array) -> StepTable:
        """The same table, with the header and the ranks that the latest configuration in those rows had."""
        if not len(rows) or not self.configuration_of[-1]:
            return self
        latest = int(self.launch_of[rows].max())
        own = np.flatnonzero(self.configuration_of[: latest + 1] == self.configuration_of[latest])
        known = {place.rank for place in self.ranks}
        trained = [self.launches[index] for index in own if len(self.launches[index].steps)]
        view = copy.copy(self)
        view.header = self.launches[latest].first.header
        totals = self.coverage.totals_by_configuration.get(self.configuration_of[latest])
        view.coverage = replace(self.coverage, totals=totals)
        view.ranks = [place for place in places(trained) if place.rank in known]
        if len(view.ranks) < len(self.ranks):
            columns = np.searchsorted(sorted(known), [place.rank for place in view.ranks])
            view.table = {name: values[:, columns] for name, values in self.table.items()}
            view.timers = {
                timer: {name: values[:, columns] for name, values in figures.items()}
                for timer, figures in self.timers.items()
            }
        return view

    def rows(self, window: Window = EVERY_STEP) -> Array:
        """The rows within a window, less warm-up, failed and profiled steps, and a sample's outliers."""
        trained = [launch.steps for launch in self.launches if len(launch.steps)]
        if trained and not any(is_inside(steps, window).any() for steps in trained):
            first, last = min(steps[0] for steps in trained), max(steps[-1] for steps in trained)
            raise UserError(f"no step lies in that window; the run has steps {first} to {last}")
        inside = is_inside(self.steps, window) & self.coverage.representative
        inside &= ~self.is_disturbed
        steady = inside & ~self.warm_up
        return np.flatnonzero(steady if steady.any() else inside)

    def every_row(self, window: Window) -> Array:
        """For a trace, which also shows warm-up and failed steps."""
        if not len(self.coverage.job_steps):
            raise UserError("no step has finished yet")
        self.rows(window)  # Refuses a window that lies outside the run.
        return np.flatnonzero(is_inside(self.steps, window))

    def exact_step(self, before_row: int, after_row: int, rising: bool) -> int | None:
        """The first step after a shift between two rows of a sample. None if the step time shows none."""
        before, after = int(self.steps[before_row]), int(self.steps[after_row])
        if self.coverage.totals is None or after - before < 2:
            return None
        around = (before - _STEPS_AROUND_A_SHIFT, after + _STEPS_AROUND_A_SHIFT)
        counted = [
            (launch, own[warm_up_steps(len(launch.steps)) :])
            for launch, own in zip(self.launches, counted_steps(self.launches, self.window))
            if len(own)
        ]
        steps = np.concatenate([own[is_inside(own, around)] for _, own in counted])
        steps = near_shift(counted, steps, rising)
        place = place_of_shift(read_step_ms(counted, steps), rising)
        return None if place is None else int(np.clip(steps[place], before + 1, after))

    def with_outliers(self, rows: Array) -> Array:
        """For what shows extremes."""
        return np.union1d(rows, self.coverage.outlier_rows)
