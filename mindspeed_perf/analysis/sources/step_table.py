"""Step figures in memory, as a table of steps by ranks."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from mindspeed_perf.analysis.sources.rank_log import Array, RankLog
from mindspeed_perf.analysis.sources.records import Header, Json
from mindspeed_perf.analysis.sources.trace_table import TraceTable
from mindspeed_perf.schema.errors import UserError
from mindspeed_perf.schema.layout import Layout, Rank


@dataclass
class RecordedLaunch:
    name: str
    logs: dict[int, RankLog] = field(default_factory=dict)

    @property
    def first(self) -> RankLog:
        return self.logs[min(self.logs)]

    @property
    def steps(self) -> Array:
        return np.unique(np.concatenate([log.column("step") for log in self.logs.values()])).astype(np.int64)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        place = self.first.place
        return place.world_size, place.stages, place.tp_size, place.cp_size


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
    table: dict[str, Array]
    header: Header
    #: What is missing or was left out, in sentences.
    notes: list[str]
    #: The table behind a run that was read from a public trace.
    trace: TraceTable | None = None

    @property
    def missing_ranks(self) -> list[int]:
        return sorted(set(range(self.ranks[0].world_size)) - {place.rank for place in self.ranks})

    @property
    def arguments(self) -> Json:
        return self.header.arguments

    @property
    def layout(self) -> Layout:
        return self.header.layout

    @property
    def schedule(self) -> str:
        return self.layout.schedule

    @property
    def chunks(self) -> int:
        return self.layout.chunks

    def rows(self, window: tuple[float, float] = (-math.inf, math.inf)) -> Array:
        """The rows within a window of step numbers, ends included, less warm-up and failed steps."""
        inside = (self.steps >= window[0]) & (self.steps <= window[1])
        if len(self.steps) and not inside.any():
            raise UserError(
                f"no step lies in that window; the run has steps {self.steps[0]} to {self.steps[-1]}"
            )
        inside &= ~(self.table["failed"] > 0).any(axis=1)
        steady = inside & ~self.warm_up
        return np.flatnonzero(steady if steady.any() else inside)
