"""Finds growth that is steady and still goes on, as that of a leak is, in many series at once.

Each of several windows ends at the latest step and is cut into blocks. The lowest value of a block is what
was never given back in it, so spikes and short cycles do not count. Growth is steady if that floor rises
from every block to the next, at about one rate. A jump raises it only once.
"""

from __future__ import annotations

from typing import Iterator, NamedTuple

import numpy as np

from mindspeed_perf.analysis.sources.rank_log import Array

BLOCKS = 5
_FINE_BLOCKS = 12
_WINDOW_RATIO = 0.8
# Of the median rate, in every block.
_LEAST_BLOCK_RATE = 1 / 3
# Of the rate in any longer window. Below it, growth is dying away.
_LEAST_KEPT_RATE = 0.4
_SLOWED_RATE = 0.6
_GROWTH_OVER_FALLS = 2
_WINDOWS_LOOKED_BACK = 3
# A process gives back some memory soon after its start, and that is no cycle.
_START_SHARE = 0.05
_FEWEST_FLAT_STEPS = 3
_MOST_DISAGREEMENT = 0.5


class Growth(NamedTuple):
    """By column. All are NaN where there is no such growth."""

    per_step: Array
    first_step: Array
    #: From that step to the latest.
    amount: Array


def steady_growth(steps: Array, series: Array, least: Array, fewest_rows: int) -> Growth:
    """`series` is by step and column, and `least` is the smallest amount that counts in each column."""
    growth = Growth(*np.full((3, series.shape[1]), np.nan))
    if len(steps) < max(fewest_rows, BLOCKS):
        return growth
    series = without_gaps(series)
    columns = np.flatnonzero(np.ptp(series, axis=0) >= least)
    earlier_rate = np.zeros(series.shape[1])
    for length in _window_lengths(len(steps), max(fewest_rows, BLOCKS)):
        if not len(columns):
            break
        window = _Window(steps, series[:, columns], length)
        is_steady = window.is_steady() & (window.rate * (steps[-1] - steps[-length]) >= least[columns])
        if is_steady.any():
            is_cycle = is_steady & window.follows_a_fall()
            has_slowed = window.is_slowing() | (window.rate < _LEAST_KEPT_RATE * earlier_rate[columns])
            found = is_steady & ~(is_cycle | has_slowed | window.has_levelled_off())
            for result, values in zip(growth, window.growth()):
                result[columns[found]] = values[found]
            is_steady = found | is_cycle
        earlier_rate[columns] = np.maximum(earlier_rate[columns], window.rate)
        columns = columns[~is_steady]
    return growth


def without_gaps(series: Array) -> Array:
    """A missing value repeats the one before it, or at the start the first that is known."""
    known = np.isfinite(series)
    if known.all():
        return series
    rows = np.where(known, np.arange(len(series))[:, None], known.argmax(axis=0))
    return np.take_along_axis(series, np.maximum.accumulate(rows, axis=0), axis=0)


def _window_lengths(longest: int, shortest: int) -> Iterator[int]:
    while longest > shortest:
        yield longest
        longest = int(longest * _WINDOW_RATIO)
    yield shortest


def _block_starts(first: int, end: int, blocks: int) -> Array:
    return np.unique(np.linspace(first, end, blocks + 1).astype(int))[:-1]


class _Window:
    """The last `length` rows."""

    def __init__(self, steps: Array, series: Array, length: int) -> None:
        self._steps, self._series, self._length = steps, series, length
        self._starts = _block_starts(len(steps) - length, len(steps), BLOCKS)
        self._floors = np.minimum.reduceat(series, self._starts, axis=0)
        self._rates = self._rates_between(self._starts)
        self.rate: Array = np.median(self._rates, axis=0)

    def is_steady(self) -> Array:
        return np.asarray((self.rate > 0) & (self._rates.min(axis=0) >= _LEAST_BLOCK_RATE * self.rate))

    def follows_a_fall(self) -> Array:
        """Then it may be one tooth of a sawtooth, or one wave of a slow variation."""
        rows, block = len(self._steps), max(1, self._length // (2 * BLOCKS))
        first = max(int(_START_SHARE * rows), rows - _WINDOWS_LOOKED_BACK * self._length)
        floors = np.minimum.reduceat(self._series, np.arange(first, rows - block + 1, block), axis=0)
        fall = (np.maximum.accumulate(floors, axis=0) - floors).max(axis=0)
        # Among many series that vary, one may by chance not have fallen yet.
        fall = np.maximum(fall, np.median(fall))
        return np.asarray(self._floors[-1] - self._floors[0] < _GROWTH_OVER_FALLS * fall)

    def is_slowing(self) -> Array:
        """As a cache does that fills."""
        always_slower = (np.diff(self._rates, axis=0) < 0).all(axis=0)
        return np.asarray(always_slower & (self._rates[-1] < _SLOWED_RATE * self._rates[0]))

    def has_levelled_off(self) -> Array:
        """The last block's floor is at its start, so the floors do not show that."""
        off_line = self._series - self.rate * (self._steps - self._steps[0])[:, None]
        highs, lows = (each.reduceat(off_line, self._starts, axis=0) for each in (np.maximum, np.minimum))
        spread = np.median((highs - lows)[:-1], axis=0)
        steps = self._steps[-1] - self._steps[self._starts[-1]]
        shortfall = self._floors[-1] + self.rate * steps - self._series[-1]
        return np.asarray(shortfall > 1.5 * spread + self.rate * max(_FEWEST_FLAT_STEPS, steps / 10))

    def growth(self) -> Growth:
        """The first block may lie partly before the onset, so the rate leaves it out."""
        steps, second = self._steps, self._starts[1]
        fine_rates = self._rates_between(_block_starts(second, len(steps), _FINE_BLOCKS))
        offsets = steps[second:] - steps[second:].mean()
        fitted_rate = offsets @ self._series[second:] / (offsets @ offsets)
        # A median passes over a jump, but a fitted line is truer for stairs and cycles.
        fits = np.abs(fitted_rate / self.rate - 1) < _MOST_DISAGREEMENT
        coarse_rate = np.where(fits, fitted_rate, self.rate)
        rate = np.where(fine_rates.min(axis=0) > 0, np.median(fine_rates, axis=0), coarse_rate)
        before = max(0, len(steps) - int(self._length / _WINDOW_RATIO) - 1)
        base = self._series[before : second + 1].min(axis=0)
        first_step = np.maximum(steps[second] - (self._floors[1] - base) / rate, steps[before])
        return Growth(rate, first_step, rate * (steps[-1] - first_step))

    def _rates_between(self, starts: Array) -> Array:
        floors = np.minimum.reduceat(self._series, starts, axis=0)
        return np.asarray(np.diff(floors, axis=0) / np.diff(self._steps[starts])[:, None])
