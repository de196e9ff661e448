"""Opens whatever a command was given: run directories, or one file in the public trace format."""

from __future__ import annotations

import os
from typing import Sequence, Union

from mindspeed_perf.analysis.sources.folders import refuse_packed_run_or_part
from mindspeed_perf.analysis.sources.run import Run
from mindspeed_perf.analysis.sources.run_notes import OnlyLatestSteps
from mindspeed_perf.analysis.sources.step_table import EVERY_STEP, StepTable, Window
from mindspeed_perf.analysis.sources.trace_reader import read_trace
from mindspeed_perf.analysis.sources.trace_run import as_run
from mindspeed_perf.schema.errors import UserError

Paths = Sequence[Union[str, "os.PathLike[str]"]]
# A trace needs consecutive steps, not a sample, so it may read more than an overview does.
_TRACE_STEPS_PER_OVERVIEW_STEP = 10
_STEPS_READ_FOR_EACH_LATEST = 8  # The very last may lack spans.


def open_run(paths: Paths, window: Window = EVERY_STEP, launch: str | None = None) -> StepTable:
    """A table that stands for the window. That of a long run is a sample."""
    if trace := _trace_file(paths):
        trace.window = window
        return trace
    return Run(paths, launch).overview(window)


def open_steps(paths: Paths, window: Window, launch: str | None, latest: int | None) -> StepTable:
    """A table with every step of the window, or with at least its `latest` few."""
    if trace := _trace_file(paths):
        return trace
    run = Run(paths, launch)
    if latest is not None and len(run.steps) > run.most_steps:
        return run.latest(latest * _STEPS_READ_FOR_EACH_LATEST, window)
    most = run.most_steps * _TRACE_STEPS_PER_OVERVIEW_STEP
    if window != EVERY_STEP or len(run.steps) <= most:
        return run.window(*window)
    table = run.latest(most)
    table.notes.append(OnlyLatestSteps(most))
    return table


def _trace_file(paths: Paths) -> StepTable | None:
    files = [os.fspath(path) for path in paths if os.path.exists(path) and not os.path.isdir(path)]
    if not files:
        return None
    for path in files:
        refuse_packed_run_or_part(path)
    if len(paths) > 1:
        raise UserError(
            f"{files[0]} is a file, and a trace file is read alone; name it, or only run directories"
        )
    return as_run(read_trace(files[0]), files[0])
