"""Which steps an overview of a long run reads, and what it knows of the others."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.sources import overview
from mindspeed_perf.analysis.sources.configurations import configuration_numbers
from mindspeed_perf.analysis.sources.detail_steps import some_detail_steps
from mindspeed_perf.analysis.sources.job_steps import JobSteps, Window, is_inside
from mindspeed_perf.analysis.sources.launches import RecordedLaunch
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.run_notes import SampledSteps
from mindspeed_perf.analysis.sources.sampling import sample_configurations
from mindspeed_perf.analysis.sources.slow_steps import MOST_KEPT, SlowSteps, slow_steps

FEWEST_STEPS = 64


@dataclass
class OverviewPlan:
    representative: Array
    #: Read for their peaks, their details or their slowness.
    extra: list[int] = field(default_factory=list)
    outliers: list[int] = field(default_factory=list)
    #: By the number of each configuration that is sampled.
    totals: dict[int, overview.Totals] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)


def plan_overview(launches: list[RecordedLaunch], job: JobSteps, window: Window, most: int) -> OverviewPlan:
    """A small run whole, or the window, or a sample of it. `most` steps are read completely."""
    if len(job.steps) <= most:
        return OverviewPlan(job.steps)
    inside = is_inside(job.steps, window)
    if not inside.any():
        return OverviewPlan(job.steps[inside])
    launch, steps = by_launch(launches, job, inside)[-1]
    if (inside & ~job.warm_up).sum() <= most:
        # It may lie before the window, which is then judged by it.
        return OverviewPlan(
            job.steps[inside], some_detail_steps(launch, job.steps[job.steps <= steps[-1]])[-1:]
        )
    numbers = np.array(configuration_numbers(launches))[job.launch_of]
    steady = inside & ~job.warm_up & ~is_profiled(launches, job)
    plan = _sample(launches, job, steady, numbers, max(FEWEST_STEPS, most // 2))
    latest = by_launch(launches, job, inside & (numbers == numbers[inside].max()))
    plan.extra += overview.peak_memory_steps(latest) + some_detail_steps(launch, steps)
    return plan


def is_profiled(launches: list[RecordedLaunch], job: JobSteps) -> Array:
    profiled = np.zeros(len(job.steps), dtype=bool)
    for index, launch in enumerate(launches):
        if len(steps := launch.profiled_steps):
            profiled |= (job.launch_of == index) & np.isin(job.steps, steps)
    return profiled


def _sample(
    launches: list[RecordedLaunch], job: JobSteps, steady: Array, numbers: Array, most: int
) -> OverviewPlan:
    """`numbers` gives each step's configuration."""
    members = {number: steady & (numbers == number) for number in np.unique(numbers[steady]).tolist()}
    samples = sample_configurations([job.steps[own] for own in members.values()], most)
    plan = OverviewPlan(np.concatenate(samples))
    plan.notes.append(SampledSteps(len(plan.representative), int(steady.sum())))
    every_rollup: list[Array] = []
    slow: list[SlowSteps] = []
    for (number, own), sample in zip(members.items(), samples):
        counted = by_launch(launches, job, own)
        rollups = overview.step_rollups(counted)
        every_rollup.append(rollups)
        if 0 < len(sample) < own.sum():
            plan.totals[number] = overview.totals(counted, rollups, overview.mean_tokens(counted))
            slow += slow_steps(counted, rollups, sample)
    if max(members) in plan.totals:
        plan.notes += overview.rare_stalls(every_rollup[-1])
    slow = sorted(slow, key=lambda each: (not each.continues, -each.lost_ms))[:MOST_KEPT]
    plan.notes += slow
    plan.outliers = overview.outliers(np.concatenate(every_rollup), job.steps[steady])
    plan.outliers += [step for each in slow for step in each.shown]
    plan.extra += plan.outliers
    return plan


def by_launch(launches: list[RecordedLaunch], job: JobSteps, chosen: Array) -> overview.CountedSteps:
    return [
        (launches[index], job.steps[chosen & (job.launch_of == index)])
        for index in np.unique(job.launch_of[chosen])
    ]
