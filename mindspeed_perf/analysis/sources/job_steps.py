"""Which launch's attempt at each step a table holds. A table has one set of parallel sizes."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Sequence, Tuple

import numpy as np

from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.sources.configurations import places
from mindspeed_perf.analysis.sources.launches import RecordedLaunch, latest_that_trained
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.records import Header
from mindspeed_perf.analysis.sources.run_notes import AbandonedSteps, OtherLayouts
from mindspeed_perf.schema.layout import Rank

#: Step numbers, both ends included.
Window = Tuple[float, float]
EVERY_STEP: Window = (-math.inf, math.inf)
WARM_UP_STEPS = 3


@dataclass
class JobSteps:
    #: Sorted; each with the launch that did it, and whether it was one of that launch's first.
    steps: Array
    launch_of: Array
    warm_up: Array
    #: Every step that a launch with these parallel sizes recorded, abandoned ones too.
    recorded: Array
    #: As the latest launch in the window has them.
    header: Header
    ranks: list[Rank]
    notes: list[Note]

    def as_done(self, chosen: Array) -> Array:
        """Launch by launch, since after a restart a lower step can be the later one."""
        return np.asarray(self.steps[chosen][np.argsort(self.launch_of[chosen], kind="stable")])


def is_inside(steps: Array, window: Window) -> Array:
    return np.asarray((steps >= window[0]) & (steps <= window[1]))


def warm_up_steps(steps_of_launch: int) -> int:
    return WARM_UP_STEPS if steps_of_launch >= 3 * WARM_UP_STEPS else min(1, steps_of_launch - 1)


def surviving_steps(launches: Sequence[RecordedLaunch]) -> list[Array]:
    """By launch. Its steps are abandoned from the one at which a later launch resumed, redone yet or not."""
    surviving, resumed_at = [], math.inf
    for launch in reversed(launches):
        surviving.append(launch.steps[launch.steps < resumed_at])
        resumed_at = min([resumed_at, *launch.steps[:1].tolist()])
    return surviving[::-1]


def latest_attempts(launches: list[RecordedLaunch], window: Window) -> JobSteps:
    """With the abandoned steps that no launch has redone."""
    return _job_steps(launches, [launch.steps for launch in launches], window)


def steps_to_analyse(launches: list[RecordedLaunch], window: Window) -> JobSteps:
    job = _job_steps(launches, counted_steps(launches, window), window)
    if is_abandoned(launches, window):
        job.notes.append(AbandonedSteps())
    return job


def is_abandoned(launches: Sequence[RecordedLaunch], window: Window) -> bool:
    """Whether the window holds steps, and none of them survived."""
    recorded = _launches_inside([launch.steps for launch in launches], window)
    return bool(recorded) and not _launches_inside(surviving_steps(launches), window)


def counted_steps(launches: Sequence[RecordedLaunch], window: Window) -> list[Array]:
    """By launch: those that survived. For a window that holds none, as they were before it was abandoned."""
    if is_abandoned(launches, window):
        count = _launches_inside([launch.steps for launch in launches], window)[-1] + 1
        return surviving_steps(launches[:count]) + [launch.steps[:0] for launch in launches[count:]]
    return surviving_steps(launches)


def launches_in(launches: Sequence[RecordedLaunch], window: Window) -> range:
    """From the one that did the window's first step to the one that did its last.

    A window that reaches the job's start or end also has the launches beyond, of which no step counts.
    """
    counted = counted_steps(launches, window)
    inside = _launches_inside(counted, window)
    if not inside:
        return range(len(launches))
    from_start = window[0] <= next(steps[0] for steps in counted if len(steps))
    to_end = reaches_the_end(launches, window)
    return range(0 if from_start else inside[0], len(launches) if to_end else inside[-1] + 1)


def reaches_the_end(launches: Sequence[RecordedLaunch], window: Window) -> bool:
    return bool(is_inside(latest_that_trained(launches).steps[-1:], window).all())


def _launches_inside(by_launch: list[Array], window: Window) -> list[int]:
    return [index for index, steps in enumerate(by_launch) if is_inside(steps, window).any()]


def _job_steps(launches: list[RecordedLaunch], by_launch: list[Array], window: Window) -> JobSteps:
    in_window = _launches_inside(by_launch, window)
    latest = launches[in_window[-1]] if in_window else latest_that_trained(launches)
    alike = [index for index, launch in enumerate(launches) if launch.parallel_sizes == latest.parallel_sizes]
    recorded = functools.reduce(np.union1d, [launches[index].steps for index in alike])
    alike = [index for index in alike if not in_window or index <= in_window[-1]]

    steps = functools.reduce(np.union1d, [by_launch[index] for index in alike])
    launch_of, warm_up = np.zeros(len(steps), dtype=int), np.zeros(len(steps), dtype=bool)
    for index in alike:
        rows = np.searchsorted(steps, by_launch[index])
        launch_of[rows] = index
        warm_up[rows] = np.arange(len(rows)) < warm_up_steps(len(launches[index].steps))
    notes: list[Note] = []
    if others := [by_launch[index] for index in in_window if index not in alike]:
        notes.append(OtherLayouts(int(others[-1][0]), int(others[-1][-1])))
    ranks = places([launches[index] for index in alike])
    return JobSteps(steps, launch_of, warm_up, recorded, latest.first.header, ranks, notes)
