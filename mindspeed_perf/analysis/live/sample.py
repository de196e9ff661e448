"""Which steps stand for a job that goes on. As it grows, old steps only leave, so none is read twice."""

from __future__ import annotations

import math
import zlib
from dataclasses import replace

import numpy as np

from mindspeed_perf.analysis.live.followed_file import FollowedFile
from mindspeed_perf.analysis.numbers import float_or_none, mean, median
from mindspeed_perf.analysis.sources import overview
from mindspeed_perf.analysis.sources.configurations import configuration_numbers
from mindspeed_perf.analysis.sources.detail_steps import (
    MOST_DETAIL_STEPS,
    latest_and_spread,
    some_detail_steps,
)
from mindspeed_perf.analysis.sources.job_steps import JobSteps
from mindspeed_perf.analysis.sources.launches import RecordedLaunch
from mindspeed_perf.analysis.sources.overview_plan import FEWEST_STEPS, OverviewPlan, by_launch, is_profiled
from mindspeed_perf.analysis.sources.rank_log import Array, RankLog
from mindspeed_perf.analysis.sources.run_notes import SampledSteps
from mindspeed_perf.analysis.sources.sampling import STRETCH_STEPS
from mindspeed_perf.analysis.sources.slow_steps import (
    FEWEST_STALLS,
    MOST_KEPT,
    NEIGHBOURS,
    STALL_FACTOR,
    slow_steps,
)
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.summary import step_samples, step_tokens

_MOST_LINES, _MOST_STEPS = 100_000, 768
_FEWEST_LATEST = 32
_MOST_CONFIGURATIONS, _STEPS_OF_AN_EARLIER_ONE = 4, 32
# Ranks write their lines at different moments. A step is judged once all have, unless one stays behind.
_MOST_STEPS_BEHIND, _MOST_BEHIND_S = 8, 5.0


def file_of(log: RankLog) -> FollowedFile:
    assert isinstance(log.file, FollowedFile)
    return log.file


def plan_sample(launches: list[RecordedLaunch], job: JobSteps) -> OverviewPlan:
    most = min(max(_MOST_LINES // len(job.ranks), FEWEST_STEPS), _MOST_STEPS)
    if len(job.steps) <= most:
        return OverviewPlan(job.steps)
    at_hand = _steps_at_hand(launches, job)
    numbers = np.array(configuration_numbers(launches))[job.launch_of]
    *earlier, latest = np.unique(numbers[~job.warm_up])[-_MOST_CONFIGURATIONS:].tolist()
    plan = OverviewPlan(job.steps[:0])
    profiled = is_profiled(launches, job)
    for number in (*earlier, latest):
        own = (numbers == number) & ~job.warm_up
        sample = lasting_sample(job.steps[own], most if number == latest else _STEPS_OF_AN_EARLIER_ONE)
        sample = sample[np.isin(sample, at_hand)]
        plan.representative = np.append(plan.representative, sample)
        if not 0 < len(sample) < own.sum() or profiled[own].all():
            continue
        counted = by_launch(launches, job, own & ~profiled)
        rollups = np.concatenate(
            [overview.rollups_of(file_of(launch.typical_log), steps) for launch, steps in counted]
        )
        plan.totals[number] = overview.totals(counted, rollups, math.nan)
        if number == latest:
            slow = [
                each for each in slow_steps(counted, rollups, sample) if np.isin(each.shown, at_hand).all()
            ]
            slow = sorted(slow, key=lambda each: (not each.continues, -each.lost_ms))[:MOST_KEPT]
            plan.notes += [*overview.rare_stalls(rollups), *slow]
            plan.outliers = [step for each in slow for step in each.shown]
    plan.notes.insert(0, SampledSteps(len(plan.representative), int((~job.warm_up).sum())))
    launch, steps = by_launch(launches, job, np.isin(job.steps, at_hand))[-1]
    plan.extra = [*plan.outliers, *_notable_steps(launch, steps), *steps[-1:].tolist()]
    return plan


def lasting_sample(steps: Array, most: int) -> Array:
    """The first steps, the latest, and a stretch from each of equal parts of the others.

    When the parts double in length, each keeps the stretch of one of its halves.
    """
    if len(steps) <= most:
        return steps
    latest = min(max(most // 4, _FEWEST_LATEST), most // 2)
    first = max(1, most // 8 // STRETCH_STEPS)
    stretches = math.ceil((len(steps) - latest) / STRETCH_STEPS)
    room = max(1, (most - latest) // STRETCH_STEPS - first + 1)
    levels = max(0, math.ceil(math.log2(stretches / room)))
    chosen = list(range(math.ceil(stretches / 2**levels)))
    for level in reversed(range(levels)):
        chosen = [2 * part + _kept_half(level, part) for part in chosen]
    places = (np.union1d(chosen, range(first))[:, None] * STRETCH_STEPS + np.arange(STRETCH_STEPS)).ravel()
    return np.append(steps[places[places < len(steps) - latest]], steps[-latest:])


def _kept_half(level: int, part: int) -> int:
    """0 or 1. A hash is the same at every look, and does not fall in step with anything periodic."""
    if part == 0:
        return 0
    return zlib.adler32(b"%d %d" % (level, part**3)) % 251 % 2


def _steps_at_hand(launches: list[RecordedLaunch], job: JobSteps) -> Array:
    """Those that can be had without opening every rank's index again."""
    parts = [job.steps[:0]]
    for launch, steps in by_launch(launches, job, np.ones(len(job.steps), dtype=bool)):
        followed = [file for file in map(file_of, launch.logs.values()) if file.opened is None]
        if 2 * len(followed) > len(launch.logs):
            fullest = max(followed, key=lambda file: file.step_count)
            steps = steps[np.isin(steps, fullest.held_steps) | (steps > max(fullest.end_steps(), default=-1))]
        parts.append(steps)
    return np.concatenate(parts)


def _notable_steps(launch: RecordedLaunch, steps: Array) -> list[int]:
    """Detail steps, and the latest stalls with their neighbours, which may turn out to recur."""
    file = file_of(launch.typical_log)
    if file.opened is not None:
        return some_detail_steps(launch, steps)
    figures = file.figures(np.intersect1d(file.held_steps, steps))
    held, step_ms = figures.column("step").astype(np.int64), figures.column("step_ms")
    details = latest_and_spread(held[figures.column("detail_count") > 0], MOST_DETAIL_STEPS)
    stalls = held[step_ms > STALL_FACTOR * median(step_ms)][-FEWEST_STALLS - 1 :]
    around = np.intersect1d(stalls[:, None] + np.arange(-NEIGHBOURS, NEIGHBOURS + 1), steps)
    return [*details.tolist(), *around.tolist()]


def with_tokens(table: StepTable) -> StepTable:
    """Summing the tokens would take every rank's index, so a sample's length is taken from the table."""
    coverage = table.coverage
    run, rows = table.latest_configuration(table.rows())
    if coverage.totals is not None and len(rows):
        tokens = mean(step_tokens(run, rows) / step_samples(run, rows))
        per_second = float_or_none(tokens * (coverage.totals.samples_per_second or math.nan))
        coverage.totals = replace(coverage.totals, tokens_per_second=per_second)
        coverage.totals_by_configuration[table.configuration_of[table.launch_of.max()]] = coverage.totals
    return table


def settled_step(table: StepTable) -> float:
    """The last one that every rank has written, but for those that are far behind."""
    launch = table.launches[table.launch_of.max(initial=0)]
    ends = np.array([max(file_of(log).end_steps(), default=-math.inf) for log in launch.logs.values()])
    step_s = median(table.table["step_ms"][-_FEWEST_LATEST:]) / 1e3
    most_behind = max(_MOST_STEPS_BEHIND, _MOST_BEHIND_S / step_s if step_s > 0 else 0)
    return float(ends[ends >= ends.max() - most_behind].min())
