"""What the planner's models are calibrated from."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.details import read_details
from mindspeed_perf.analysis.details.breakdown import Breakdown, break_down
from mindspeed_perf.analysis.job_facts import launch_options, microbatch_counts, schedule_of
from mindspeed_perf.analysis.levels import stretches
from mindspeed_perf.analysis.numbers import int_or_none, median
from mindspeed_perf.analysis.simulation.engine import Unreplayable
from mindspeed_perf.analysis.simulation.replay import graph_of
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.summary import step_samples, step_times_ms
from mindspeed_perf.stacks.configuration.choices import Configuration, Refusal
from mindspeed_perf.stacks.configuration.reading import read_configuration
from mindspeed_perf.stacks.launch_options import LaunchOptions

#: A smaller change of the step time is no new level.
_LEAST_SHIFT = 0.05


class Unread(enum.Enum):
    """The caller has not looked. None says that it has, and that there is none."""

    UNREAD = enum.auto()


@dataclass(frozen=True)
class RecordedJob:
    run: StepTable
    #: Steps of one configuration and one batch size.
    rows: Array
    #: Of some of those steps. None if they cannot be replayed.
    graph: StepGraph | None
    #: None without detail steps.
    breakdown: Breakdown | None
    options: LaunchOptions
    configuration: Configuration


def recorded_job(
    run: StepTable,
    rows: Array,
    graph: StepGraph | Unread | None = Unread.UNREAD,
    breakdown: Breakdown | Unread | None = Unread.UNREAD,
) -> RecordedJob:
    """The job as it ran last among those rows. Raises `Refusal`."""
    run, rows = run.latest_configuration(rows)
    if run.trace is not None and not run.trace.job:
        raise Refusal("this trace does not say how its job was launched, so nothing else can be predicted")
    if schedule_of(run) is None:
        raise Refusal(f"the job's pipeline schedule ({run.schedule}) is not one that can be predicted")
    rows = rows[step_times_ms(run, rows) > 0]
    if not len(rows):
        raise Refusal("no step has finished yet, and a prediction needs the times and memory of one")
    options, latest = launch_options(run), _since_the_last_change(run, rows)
    configuration = read_configuration(
        options,
        run.layout,
        int_or_none(median(step_samples(run, latest))),
        int_or_none(median(run.table["microbatches"][latest[-1]])),
    )
    if isinstance(breakdown, Unread):
        details = read_details(run, rows)
        breakdown = None if details is None else break_down(run, rows, details)
    return RecordedJob(run, latest, _graph(run, latest, graph), breakdown, options, configuration)


def _since_the_last_change(run: StepTable, rows: Array) -> Array:
    """Of the batch size, and then of the speed, as when a fault ends."""
    microbatches = microbatch_counts(run, rows)
    rows = rows[microbatches == microbatches[-1]]
    return np.asarray(rows[stretches(np.log(step_times_ms(run, rows)), _LEAST_SHIFT)[-1]])


def _graph(run: StepTable, rows: Array, given: StepGraph | Unread | None) -> StepGraph | None:
    if given is None:
        return None
    if isinstance(given, StepGraph) and (is_chosen := np.isin(given.rows, rows)).any():
        return given if is_chosen.all() else given.of_steps(is_chosen)
    try:
        return graph_of(run, rows)
    except Unreplayable:
        return None
