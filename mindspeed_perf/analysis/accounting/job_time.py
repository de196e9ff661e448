"""A job's time from its process's start: in steps that count, and outside them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Iterator, NamedTuple

import numpy as np

from mindspeed_perf.analysis.accounting.parts import OUTSIDE_STEPS, Part, Parts
from mindspeed_perf.analysis.numbers import largest, median, ratio, smallest
from mindspeed_perf.analysis.restarts import step_ends_s
from mindspeed_perf.analysis.sources.job_steps import counted_steps, is_abandoned, is_inside, warm_up_steps
from mindspeed_perf.analysis.sources.launches import RecordedLaunch
from mindspeed_perf.analysis.sources.overview import rollups_of
from mindspeed_perf.analysis.sources.rank_log import Array, RankLog
from mindspeed_perf.analysis.sources.step_file import StepFile
from mindspeed_perf.analysis.sources.step_table import StepTable


@dataclass
class JobTime:
    """Seconds are summed over the devices, since a restart can change their number."""

    total_s: float = 0.0
    #: Empty for a trace, which holds only steps.
    outside_steps_s: Parts = field(default_factory=dict)
    #: In the steps that survived and that have the latest layout; and how many those are, over all devices.
    steps_s: float = 0.0
    device_steps: int = 0
    #: In the surviving steps of any layout. None for a trace.
    productive_s: float | None = None

    @property
    def goodput_fraction(self) -> float | None:
        return None if self.productive_s is None or not self.total_s > 0 else self.productive_s / self.total_s


class _Stretch(NamedTuple):
    """One launch's steps that count, on one rank's clock."""

    launch: RecordedLaunch
    log: RankLog
    begin_s: float
    end_s: float
    steps: int
    steps_s: float
    #: What its warm-up steps took beyond the others. `steps_s` is without it.
    warm_up_s: float
    checkpoint_s: float
    evaluation_s: float
    #: In profiled steps, which `steps` and `steps_s` are without. It is no part of the job's time.
    profiled_s: float


def job_time(run: StepTable, rows: Array) -> JobTime:
    if run.trace is not None:
        steps_s = float(np.nansum(median(run.table["step_ms"][rows], axis=1))) / 1e3
        return JobTime(total_s=steps_s, steps_s=steps_s, device_steps=len(rows))
    job, outside_s, productive_s = JobTime(), dict.fromkeys(OUTSIDE_STEPS, 0.0), 0.0
    sizes = run.parallel_sizes
    previous_end_s = None
    for stretch in _stretches(run):
        devices = stretch.log.place.world_size
        parts_s = {Part.CHECKPOINT: stretch.checkpoint_s, Part.EVALUATION: stretch.evaluation_s}
        if previous_end_s is not None:
            parts_s[Part.RESTARTS] = max(0.0, stretch.begin_s - previous_end_s) + stretch.warm_up_s
        elif run.launches_in_window.start == 0 and run.window[0] <= stretch.launch.steps[0]:
            began_s = min(_process_start_s(stretch.log), stretch.begin_s)
            parts_s[Part.STARTUP] = stretch.begin_s - began_s + stretch.warm_up_s
            if stretch.launch is not run.launches[0]:  # Nothing of the earlier launches survived.
                parts_s[Part.RESTARTS] = max(0.0, began_s - _process_start_s(run.launches[0].first))
        else:
            parts_s[Part.STARTUP] = stretch.warm_up_s
        previous_end_s = stretch.end_s
        # The rest of its time is in steps that failed or left no record.
        recorded_s = stretch.steps_s + stretch.warm_up_s + stretch.checkpoint_s + stretch.evaluation_s
        unrecorded_s = max(0.0, stretch.end_s - stretch.begin_s - stretch.profiled_s - recorded_s)
        job.total_s += devices * (sum(parts_s.values()) + stretch.steps_s + unrecorded_s)
        for part, seconds in parts_s.items():
            outside_s[part] += devices * seconds
        productive_s += devices * stretch.steps_s
        if stretch.launch.parallel_sizes == sizes:
            job.steps_s += devices * stretch.steps_s
            job.device_steps += devices * stretch.steps
    job.outside_steps_s = dict(outside_s)
    job.productive_s = 0.0 if is_abandoned(run.launches, run.window) else productive_s
    return job


def _stretches(run: StepTable) -> list[_Stretch]:
    """The oldest first."""
    stretches: list[_Stretch] = []
    for launch, counted in zip(run.launches, counted_steps(run.launches, run.window)):
        if len(counted):
            log = launch.typical_log
            recorded = np.unique(log.step_numbers())
            steps = recorded[(recorded <= counted[-1]) & is_inside(recorded, run.window)]
            if len(steps) and log.file is not None:
                stretches += _stretch(launch, log, log.file, steps, recorded[: warm_up_steps(len(recorded))])
    return stretches


def _stretch(
    launch: RecordedLaunch, log: RankLog, file: StepFile, steps: Array, warm_up: Array
) -> Iterator[_Stretch]:
    """Nothing if its lines are damaged."""
    is_warm_up, is_profiled = np.isin(steps, warm_up), np.isin(steps, launch.profiled_steps)
    ends = file.figures(np.unique(steps[[0, -1]]))
    begin_s, end_s = smallest(ends.column("start_s")), largest(step_ends_s(ends.column))
    if not begin_s <= end_s:
        return
    every, steady = rollups_of(file, steps[~is_profiled]), rollups_of(file, steps[~is_profiled & ~is_warm_up])
    profiled = rollups_of(file, steps[is_profiled])
    steps_s, count = every["step_ms"].sum() / 1e3, int(every["timed_steps"].sum())
    usual_s = ratio(steady["step_ms"].sum() / 1e3, steady["timed_steps"].sum())
    warm_up_s = max(0.0, steps_s - count * usual_s) if usual_s > 0 else 0.0
    saves = [event for event in log.events if event.type == "checkpoint"]
    checkpoint_ms = sum(
        event.elapsed_ms or 0.0 for event in saves if steps[0] <= (event.step or 0) <= steps[-1]
    )
    yield _Stretch(
        launch,
        log,
        float(begin_s),
        float(end_s),
        count,
        max(0.0, float(steps_s - warm_up_s)),
        float(warm_up_s),
        max(0.0, checkpoint_ms / 1e3),
        max(0.0, float(every["evaluate_ms"].sum() + profiled["evaluate_ms"].sum()) / 1e3),
        max(0.0, float(profiled["step_ms"].sum()) / 1e3),
    )


def _process_start_s(log: RankLog) -> float:
    """Format 1 knows only when recording began, which leaves out the imports."""
    return log.header.process_start_s or log.header.start_s
