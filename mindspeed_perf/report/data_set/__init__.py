"""A run as a partitioned Parquet data set. docs/long-runs.md describes its tables."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from mindspeed_perf.analysis.progress import Work, tracked
from mindspeed_perf.analysis.sources.figures import as_step_line, read_figures
from mindspeed_perf.analysis.sources.rank_log import Array, RankLog
from mindspeed_perf.analysis.sources.run import Run
from mindspeed_perf.analysis.sources.step_table import Window
from mindspeed_perf.report.data_set import tables
from mindspeed_perf.report.data_set.folder import DataSet, replacing_data_set
from mindspeed_perf.schema.errors import UserError

_STEPS_AT_ONCE = 2048


def write(
    folder: str | os.PathLike[str], run: Run, window: Window, with_spans: bool
) -> tuple[dict[str, int], dict[tuple[int, int], int]]:
    """Returns each table's rows, and the damaged step lines by launch and rank."""
    damaged = {}
    with replacing_data_set(Path(folder)) as data_set:
        later_steps = np.empty(0, dtype=np.int64)
        for index, launch in reversed(list(enumerate(run.launches))):
            steps = launch.steps[(launch.steps >= window[0]) & (launch.steps <= window[1])]
            data_set.begin_launch(launch.name)
            for rank in tracked(sorted(launch.logs), Work.READING_RANKS):
                damaged[index, rank] = _add_rank(data_set, launch.logs[rank], steps, later_steps, with_spans)
            later_steps = np.union1d(later_steps, steps)
        if not data_set.rows:
            raise UserError("no step lies in that window" if len(run.steps) else "no step has finished yet")
    return data_set.rows, damaged


def _add_rank(data_set: DataSet, log: RankLog, steps: Array, redone: Array, with_spans: bool) -> int:
    assert log.file is not None
    damaged = 0
    for first in range(0, len(steps), _STEPS_AT_ONCE):
        lines = list(log.file.lines(steps[first : first + _STEPS_AT_ONCE]))
        figures = read_figures(map(as_step_line, lines))
        damaged += figures.damaged
        data_set.add("steps", tables.steps(log, lines, figures, redone))
        data_set.add("timers", tables.timers(log, figures))
        if with_spans:
            for batch in tables.spans(log, figures):
                data_set.add("spans", batch)
            for batch in tables.details(log, figures):
                data_set.add("details", batch)
    return damaged
