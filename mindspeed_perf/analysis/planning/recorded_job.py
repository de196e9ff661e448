"""What the planner's models are calibrated from."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace

import numpy as np

from mindspeed_perf.analysis.details import read_details
from mindspeed_perf.analysis.details.breakdown import Breakdown, break_down
from mindspeed_perf.analysis.health.out_of_memory import deaths_in
from mindspeed_perf.analysis.job_facts import launch_options, microbatch_counts, schedule_of
from mindspeed_perf.analysis.levels import stretches
from mindspeed_perf.analysis.numbers import int_or_none, median
from mindspeed_perf.analysis.simulation.engine import Unreplayable
from mindspeed_perf.analysis.simulation.replay import graph_of
from mindspeed_perf.analysis.simulation.schedules import schedule_named
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.launches import RecordedLaunch
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.summary import step_samples, step_times_ms
from mindspeed_perf.stacks.configuration.choices import Configuration, Refusal
from mindspeed_perf.stacks.configuration.growing_batch import full_batch_size, has_ramp_or_schedule
from mindspeed_perf.stacks.configuration.reading import read_configuration
from mindspeed_perf.stacks.launch_options import LaunchOptions

#: A smaller change of the step time is no new level.
_LEAST_SHIFT = 0.05
_NO_STEP = "no step has finished yet, and a prediction needs the times and memory of one"
_DIED_AT_ONCE = (
    "the job ran out of memory before it finished a step, so there is nothing to predict from. Run a few "
    "steps with --micro-batch-size 1 and full recomputation, or on more stages, and plan from those"
)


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
        raise Refusal(_DIED_AT_ONCE if deaths_in(run.launches[-1]) else _NO_STEP)
    options, latest = launch_options(run), _since_the_last_change(run, rows)
    configuration = read_configuration(
        options,
        run.layout,
        int_or_none(median(step_samples(run, latest))),
        int_or_none(median(run.table["microbatches"][latest[-1]])),
    )
    is_at_full_batch = full_batch_size(options, configuration) == configuration.global_batch_size
    if has_ramp_or_schedule(options) and is_at_full_batch:
        options = replace(options, resumes_at_full_batch=_has_a_checkpoint(run, rows, options))
    if isinstance(breakdown, Unread):
        details = read_details(run, rows)
        breakdown = None if details is None else break_down(run, rows, details)
    return RecordedJob(run, latest, _graph(run, latest, graph), breakdown, options, configuration)


def configuration_of(launch: RecordedLaunch) -> Configuration:
    """At its first step, if it did one. Raises `Refusal`."""
    header, microbatches = launch.first.header, None
    layout = header.layout
    if schedule_named(layout.schedule, layout.stages, layout.chunks) is None:
        raise Refusal(f"the schedule {layout.schedule} cannot be predicted")
    if len(launch.steps) and (file := launch.typical_log.file) is not None:
        microbatches = int_or_none(median(file.figures(launch.steps[:1]).column("microbatches")))
    options = LaunchOptions(
        header.arguments, header.accepts or (), header.versions, layout.stages, layout.chunks
    )
    return read_configuration(options, layout, microbatches=microbatches)


def _has_a_checkpoint(run: StepTable, rows: Array, options: LaunchOptions) -> bool:
    """From a step with the latest batch size: the launch resumed from it, or has saved it."""
    counts = microbatch_counts(run, np.arange(rows[-1] + 1))
    since = np.flatnonzero(counts != counts[-1]).max(initial=-1) + 1
    launch_began = run.latest_launch(rows).steps[0]
    has_saved = (run.table["checkpoint_ms"][since : rows[-1] + 1] > 0).any()
    outlasts_interval = run.steps[rows[-1]] - run.steps[since] > (options.save_interval or np.inf)
    has_resumed = launch_began > 1 and run.steps[since] <= launch_began
    return bool(has_resumed or has_saved or (outlasts_interval and options.arguments.get("save")))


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
