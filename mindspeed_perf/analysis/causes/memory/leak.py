"""Memory of a device or a host that grows from step to step, and the step at which it runs out."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.memory import shifts as memory_shifts
from mindspeed_perf.analysis.causes.memory.pools import Pool, pools
from mindspeed_perf.analysis.episodes import Pattern
from mindspeed_perf.analysis.finding import Evidence, Finding
from mindspeed_perf.analysis.growth import BLOCKS, Growth, steady_growth
from mindspeed_perf.analysis.health.out_of_memory import OutOfMemory, deaths_in
from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.numbers import int_or_none, largest
from mindspeed_perf.analysis.sources.rank_log import Array

# A small leak is a fault if memory lasts for less than this many times the planned steps; or, where the
# job's length is not known, the steps so far.
_MARGIN_OVER_PLAN, _MARGIN_OVER_STEPS_SO_FAR = 3, 50
_SOON_MS = 24 * 3600e3
# A stretch shows that a leak is gone only if the leak would have been plain in it.
_PLAIN = 3


@dataclass(frozen=True)
class MemoryLeak(Evidence):
    cause = "memory_leak"
    on_host: bool
    #: On the rank where it is fastest.
    bytes_per_step: float
    grown_bytes: float
    #: Of the device or the host that fills first. None if that is not known.
    limit_bytes: int | None
    full_step: int | None
    #: The job's last step, if it says.
    planned_steps: int | None
    #: It has run out, in this step.
    out_of_memory_step: int | None
    was_restarted: bool
    #: The training process reads the data itself, so the pages of mapped files count as its memory.
    may_be_mapped_data: bool

    @property
    def has_ended_the_job(self) -> bool:
        return self.out_of_memory_step is not None and not self.was_restarted


@dataclass(frozen=True)
class SlowGrowth(Note):
    """A leak that is far from mattering."""

    leak: MemoryLeak
    ranks: list[int]


class _Stretch(NamedTuple):
    """Steps of one launch, in which the batch did not grow."""

    rows: Array
    growth: Growth
    #: Those that ended it.
    deaths: list[OutOfMemory]

    @property
    def leaks(self) -> Array:
        return np.asarray(np.isfinite(self.growth.per_step))


def find(context: Context) -> list[Finding[MemoryLeak]]:
    findings = []
    for pool in pools(context):
        stretches = [_measured(context, pool, rows) for rows in _stretch_rows(context)]
        leaking = np.logical_or.reduce([stretch.leaks for stretch in stretches])
        context.notes += memory_shifts.find(context, pool, ~leaking)
        if leaking.any():
            findings += _judged(context, pool, stretches)
    return findings


def _stretch_rows(context: Context) -> list[Array]:
    """A restart gives memory back, and a larger batch may need more."""
    highest_batch = np.fmax.accumulate(largest(context.figure("batch_size"), axis=1))
    changes = (np.diff(context.run.launch_of[context.rows]) != 0) | (np.diff(highest_batch) > 0)
    return np.split(context.rows, np.flatnonzero(changes) + 1)


def _measured(context: Context, pool: Pool, rows: Array) -> _Stretch:
    run, launch = context.run, context.run.launch_of[rows[-1]]
    completed = ~(run.table["failed"][rows[-1] + 1 :] > 0).any(axis=1)
    is_last = not (completed & (run.launch_of[rows[-1] + 1 :] == launch)).any()
    deaths = deaths_in(run.launches[launch]) if is_last and not pool.on_host else []
    deaths = [death for death in deaths if (death.step or 0) <= run.window[1] + 1]
    seen, fewest_steps = rows, pool.fewest_steps
    if deaths:
        fewest_steps = BLOCKS
        if len(rows) < pool.fewest_steps:  # A fast leak leaves little but the warm-up to go by.
            seen = np.union1d(np.flatnonzero((run.launch_of == launch) & run.warm_up), rows)
    growth = steady_growth(run.steps[seen], pool.used_bytes[seen], pool.least_bytes, fewest_steps)
    return _Stretch(rows, growth, deaths)


def _judged(context: Context, pool: Pool, stretches: list[_Stretch]) -> list[Finding[MemoryLeak]]:
    run = context.run
    last = first = max(index for index, stretch in enumerate(stretches) if stretch.leaks.any())
    leak = stretches[last]
    while first and (stretches[first - 1].leaks & leak.leaks).any():
        first -= 1
    continues = not any(_would_show(context, pool, leak, later.rows) for later in stretches[last + 1 :])
    latest_row = int((context.rows if continues else leak.rows)[-1])
    steps_left, limit_bytes = pool.steps_left(latest_row, np.nan_to_num(leak.growth.per_step))
    step = int(run.steps[latest_row])
    evidence = MemoryLeak(
        pool.on_host,
        float(largest(leak.growth.per_step)),
        float(largest(leak.growth.amount)),
        int_or_none(limit_bytes),
        int_or_none(step + np.ceil(steps_left)),
        context.options.planned_steps,
        _death_step(context, pool, leak),
        bool(run.launch_of[latest_row] != run.launch_of[leak.rows[-1]]),
        pool.on_host and context.options.loader_workers == 0,
    )
    places = context.places(np.flatnonzero(leak.leaks))
    launch_start = int(run.launches[run.launch_of[latest_row]].steps[0])
    is_large = (leak.growth.amount >= pool.much_bytes).any()
    if not (is_large or evidence.out_of_memory_step or _may_run_out(evidence, launch_start, step)):
        if continues:
            context.notes.append(SlowGrowth(evidence, [place.rank for place in places]))
        return []

    onset = np.nanmin(stretches[first].growth.first_step)
    own_rows = stretches[first].rows
    first_row = own_rows[min(np.searchsorted(run.steps[own_rows], round(onset)), len(own_rows) - 1)]
    start, end = context.positions(np.array([first_row, latest_row])).tolist()
    episode = context.axis.lasting(start, None if continues else end, Pattern.DRIFT)
    in_the_job = step + steps_left <= (evidence.planned_steps or math.inf)
    is_near = steps_left <= step - launch_start or (in_the_job and steps_left * context.step_ms < _SOON_MS)
    is_urgent = bool(continues and (is_near or evidence.out_of_memory_step))
    return [Finding(evidence, places, episode, None, is_urgent=is_urgent)]


def _would_show(context: Context, pool: Pool, leak: _Stretch, rows: Array) -> bool:
    expected_bytes = leak.growth.per_step * np.ptp(context.run.steps[rows])
    return len(rows) >= 2 * pool.fewest_steps and bool((expected_bytes >= _PLAIN * pool.least_bytes).any())


def _death_step(context: Context, pool: Pool, leak: _Stretch) -> int | None:
    """If the leak is the reason: it took much, and more than fragmentation did."""
    column_of = {place.rank: column for column, place in enumerate(context.run.ranks)}
    for death in leak.deaths:
        if (column := column_of.get(death.rank)) is not None:
            least_bytes = max(_PLAIN * pool.least_bytes[column], (death.unused_bytes or 0) / 2)
            if leak.growth.amount[column] >= least_bytes:
                return death.step or int(context.run.steps[leak.rows[-1]])
    return None


def _may_run_out(leak: MemoryLeak, launch_start: int, step: int) -> bool:
    if leak.full_step is None:
        return False
    if leak.planned_steps is None:
        return leak.full_step - step <= _MARGIN_OVER_STEPS_SO_FAR * (step - launch_start)
    return leak.full_step - launch_start <= _MARGIN_OVER_PLAN * (max(leak.planned_steps, step) - launch_start)
