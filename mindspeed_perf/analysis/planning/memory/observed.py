"""What the recorded job showed of its memory."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.growth import steady_growth, without_gaps
from mindspeed_perf.analysis.health.out_of_memory import deaths_in
from mindspeed_perf.analysis.planning.recorded_job import RecordedJob
from mindspeed_perf.analysis.sources.configurations import speed_changes
from mindspeed_perf.analysis.sources.figures import Figure
from mindspeed_perf.analysis.sources.job_steps import is_inside
from mindspeed_perf.analysis.sources.rank_log import Array

# Growth counts as a leak from this share of the device, over so many steps.
_LEAST_LEAK, _FEWEST_LEAKING_STEPS = 0.005, 5
_NEARLY_FULL = 0.95


@dataclass(frozen=True)
class Observed:
    """Bytes by stage, on its fullest rank. NaN is not known."""

    resting: Array
    #: Since the process began, so with its start, its evaluations and its checkpoints.
    peak: Array
    #: The highest that a training step is known to have reached.
    step_peak: Array
    #: Reserved at the peak, and in no tensor.
    unused: Array
    leak_per_step: Array
    #: What a rank that ran out of memory held and asked for. Infinite if the amount is not known.
    failed_at: Array
    #: The steps that the launch finished, and the last one's number.
    steps: int
    last_step: int
    device: float

    @property
    def has_died(self) -> bool:
        return not np.isnan(self.failed_at).all()

    @property
    def is_short(self) -> bool:
        return self.has_died or bool((self.peak >= _NEARLY_FULL * self.device).any())


def observe(job: RecordedJob) -> Observed:
    run, stages = job.run, job.configuration.stages
    launch = int(run.launch_of[job.rows[-1]]) if len(job.rows) else len(run.launches) - 1
    is_finished = (
        (run.launch_of == launch) & is_inside(run.steps, run.window) & ~(run.table["failed"] > 0).any(axis=1)
    )
    rows = np.flatnonzero(is_finished[: job.rows[-1] + 1]) if len(job.rows) else job.rows
    stage_of = np.array([place.stage for place in run.ranks], dtype=int)
    device = min((place.total_bytes for place in run.ranks if place.total_bytes), default=np.nan)

    def by_stage(values: Array) -> Array:
        fullest = np.full(stages, np.nan)
        np.fmax.at(fullest, stage_of[stage_of < stages], values[stage_of < stages])
        return fullest

    def highest(figure: Figure, among: Array = rows) -> Array:
        return by_stage(np.fmax.reduce(run.table[figure][among], axis=0, initial=np.nan))

    allocated = run.table["allocated_bytes"]
    resting = by_stage(without_gaps(allocated[rows])[-1]) if len(rows) else np.full(stages, np.nan)
    peak = highest("peak_allocated_bytes")
    own_steps = run.launches[launch].steps
    later = rows[run.steps[rows] > own_steps[0]] if len(rows) else rows
    least = np.full(len(stage_of), _LEAST_LEAK * np.fmax(device, np.fmax.reduce(peak)))
    growth = steady_growth(run.steps[later], allocated[later], least, _FEWEST_LEAKING_STEPS)
    return Observed(
        np.where(resting > 0, resting, np.nan),
        np.where(peak > 0, np.maximum(peak, np.nan_to_num(resting)), np.nan),
        highest("step_peak_allocated_bytes", later),
        np.maximum(np.minimum(highest("peak_reserved_bytes"), np.fmin(device, np.inf)) - peak, 0),
        by_stage(growth.per_step),
        _failed_at_bytes(job, launch),
        steps=int((own_steps <= run.steps[rows[-1]]).sum()) if len(rows) else 0,
        last_step=int(run.steps[rows[-1]]) if len(rows) else 0,
        device=device,
    )


def _failed_at_bytes(job: RecordedJob, launch: int) -> Array:
    """In that launch, or in a later one with the same settings."""
    run, failed_at = job.run, np.full(job.configuration.stages, np.nan)
    for later in run.launches[launch:]:
        deaths = deaths_in(later)
        for death in deaths if deaths and not speed_changes(run.launches[launch], later) else ():
            stage, held = later.logs[death.rank].place.stage, death.memory.get("allocated_bytes")
            if stage < len(failed_at):
                failed_at[stage] = np.fmax(
                    failed_at[stage], held + (death.requested_bytes or 0) if held else np.inf
                )
    return failed_at
