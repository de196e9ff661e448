"""Memory that moved to another level at one step, and stayed there."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.memory.pools import Pool
from mindspeed_perf.analysis.coincidences import Occasion, coinciding
from mindspeed_perf.analysis.growth import without_gaps
from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.sources.rank_log import Array

_STEPS_ON_EACH_SIDE = 5
_LEAST_SHARE_OF_MUCH = 0.25
_OVER_VARIATION = 4
# More are a cycle or a ramp.
_MOST_SHIFTS = 3
# Host memory is read a step or two late.
_SAME_MOMENT_STEPS = 2


@dataclass(frozen=True)
class MemoryShift(Note):
    on_host: bool
    #: Only the peak inside a step moved, and not what is held between steps.
    is_peak: bool
    step: int
    #: The largest among the ranks. Negative for a fall.
    change_bytes: float
    ranks: list[int]
    coincides_with: tuple[Occasion, ...]


def find(context: Context, pool: Pool, among: Array) -> list[MemoryShift]:
    """`among` is by column."""
    least_bytes = _LEAST_SHARE_OF_MUCH * pool.much_bytes
    changes = _changes(pool.used_bytes[context.rows], least_bytes) * among
    shifts = _shifts(context, pool, changes, is_peak=False)
    if not pool.on_host:
        # With data that varies, the peak creeps up whenever a step sets a record.
        peak_changes = _changes(pool.peak_bytes[context.rows], pool.much_bytes) * among
        shifts += _shifts(context, pool, peak_changes * (changes == 0), is_peak=True)
    return shifts


def _changes(series: Array, least_bytes: Array) -> Array:
    """By step and column: by how much the level differs from that before the step. Mostly zero."""
    series, changes, reach = without_gaps(series), np.zeros(series.shape), _STEPS_ON_EACH_SIDE
    rows, columns = np.nonzero(np.abs(np.diff(series, axis=0)) >= least_bytes)
    inside = (rows + 1 >= reach) & (rows + reach < len(series))
    rows, columns = rows[inside] + 1, columns[inside]
    around = series[rows + np.arange(-reach, reach)[:, None], columns]
    before, after = around[:reach], around[reach:]
    change = after.mean(axis=0) - before.mean(axis=0)
    variation = np.maximum(np.ptp(before, axis=0), np.ptp(after, axis=0))
    changes[rows, columns] = change * (np.abs(change) >= _OVER_VARIATION * variation)
    # The fall of a sawtooth only takes back what came slowly before it.
    unexplained = np.abs(series[-1] - series[0] - changes.sum(axis=0))
    is_clean = _OVER_VARIATION * unexplained <= np.abs(changes).sum(axis=0)
    return np.asarray(changes * (is_clean & (np.count_nonzero(changes, axis=0) <= _MOST_SHIFTS)))


def _shifts(context: Context, pool: Pool, changes: Array, is_peak: bool) -> list[MemoryShift]:
    """The largest few, each with the ranks that moved the same way at that moment."""
    shifts: list[MemoryShift] = []
    changes = np.nan_to_num(changes)
    while changes.any() and len(shifts) < _MOST_SHIFTS:
        position, column = divmod(int(np.abs(changes).argmax()), changes.shape[1])
        change_bytes, step = float(changes[position, column]), int(context.run.steps[context.rows[position]])
        near = changes[max(0, position - _SAME_MOMENT_STEPS) : position + _SAME_MOMENT_STEPS + 1]
        together = near * change_bytes > 0
        ranks = [place.rank for place in context.places(np.flatnonzero(together.any(axis=0)))]
        near[together] = 0
        occasions = coinciding(context.run, [step])
        shifts.append(MemoryShift(pool.on_host, is_peak, step, change_bytes, ranks, occasions))
    return sorted(shifts, key=lambda shift: shift.step)
