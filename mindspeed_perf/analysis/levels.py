"""Cuts a noisy series of steps into stretches that each have one level. A drift becomes a staircase."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mindspeed_perf.analysis.noise import step_noise
from mindspeed_perf.analysis.numbers import plain_median, robust_std
from mindspeed_perf.analysis.sources.rank_log import Array

#: Fewer steps are a spike, and no level.
FEWEST_STEPS = 3
_STANDARD_ERRORS = 4.5
_MOST_EDGES, _MOST_STRETCHES = 96, 32
_LEAST_GAP, _GAP_DEVIATIONS, _FEWEST_CHANGES = 0.08, 3, 7
_LONGEST_LAG, _MOST_WANDER = 8, 3


class Noise(NamedTuple):
    #: Around the level, the slow wandering of a job's speed included.
    deviation: float
    #: How many neighbouring steps count as one independent sample.
    steps_alike: float

    def error_of_mean(self, steps: int) -> float:
        return float(self.deviation / np.sqrt(max(1, steps / self.steps_alike)))


def without_frequent_bursts(series: Array) -> Array:
    """NaN for the slow steps of a series that keeps changing between two speeds, as if by noise."""
    ranked = np.sort(series[np.isfinite(series)])
    fewest = max(2 * FEWEST_STEPS, len(ranked) // 10)
    if len(ranked) <= 2 * fewest:
        return series
    quick = ranked[: fewest + np.argmax(np.diff(ranked[fewest - 1 : 1 - fewest]))]
    gap = ranked[len(quick)] - quick[-1]
    if gap < max(_LEAST_GAP, _GAP_DEVIATIONS * robust_std(quick)):
        return series
    is_slow = series > quick[-1]
    changes = np.count_nonzero(np.diff(is_slow[np.isfinite(series)]))
    return np.where(is_slow, np.nan, series) if changes >= _FEWEST_CHANGES else series


def noise_of(series: Array) -> Noise:
    values = series[np.isfinite(without_frequent_bursts(series))]
    lag, quick = min(_LONGEST_LAG, len(values) // 8), step_noise(values)
    if lag < 2 or not quick > 0:
        return Noise(quick, 1)
    # A fault that comes and goes would pass for wandering, hence the cap.
    slow = np.clip(robust_std(values[lag:] - values[:-lag]) / np.sqrt(2), quick, _MOST_WANDER * quick)
    return Noise(float(slow), float(2 * (slow / quick) ** 2 - 1))


def levels(series: Array, least: float) -> Array:
    """For each step, the median of its stretch. A change below `least`, or within the noise, is none."""
    result = np.full(len(series), np.nan)
    for stretch in stretches(series, least):
        result[stretch] = plain_median(series[stretch])
    return result


def lowest_so_far(series: Array, least: float, steps: int = 2 * FEWEST_STEPS) -> tuple[Array, Array]:
    """By step: its level, and the lowest so far that lasted `steps`, or as long as all before it."""
    level, lowest, so_far = np.full(len(series), np.nan), np.full(len(series), np.nan), np.inf
    for stretch in stretches(without_frequent_bursts(series), least):
        level[stretch] = value = plain_median(series[stretch])
        if len(stretch) >= np.clip(stretch[0], 2 * FEWEST_STEPS, steps) or so_far == np.inf:
            so_far = min(so_far, value)
        lowest[stretch] = so_far
    measured = np.flatnonzero(np.isfinite(level))
    if len(measured):  # A burst has the level of the steps before it.
        before = measured[np.maximum(np.searchsorted(measured, np.arange(len(series)), "right") - 1, 0)]
        level, lowest = (np.where(np.isfinite(series), each[before], np.nan) for each in (level, lowest))
    return level, lowest


def stretches(series: Array, least: float) -> list[Array]:
    """The indices of each, in order. Steps without a value belong to none."""
    measured = np.flatnonzero(np.isfinite(series))
    if len(measured) < 2 * FEWEST_STEPS:
        return [measured] if len(measured) else []
    values = series[measured]
    smooth = without_spikes(values)
    edges, unsplit = {0, len(values)}, [(0, len(values))]
    while unsplit and len(edges) <= _MOST_STRETCHES:
        first, end = unsplit.pop()
        if end - first < 2 * FEWEST_STEPS:
            continue
        start, stop = (first + edge for edge in _most_distinct(smooth[first:end]))
        inside, outside = values[start:stop], np.r_[values[first:start], values[stop:end]]
        shift = plain_median(inside) - plain_median(outside)
        if abs(shift) < least:
            continue
        # The shift itself is no noise.
        unshifted = values.copy()
        unshifted[start:stop] -= shift
        noise = noise_of(unshifted)
        standard_error = np.hypot(noise.error_of_mean(len(inside)), noise.error_of_mean(len(outside)))
        if abs(shift) >= _STANDARD_ERRORS * standard_error:
            edges |= {start, stop}
            unsplit += [(first, start), (start, stop), (stop, end)]
    return np.split(measured, sorted(edges)[1:-1])


def without_spikes(values: Array) -> Array:
    """A running median, which keeps the edge of a shift where it is."""
    reach = min(FEWEST_STEPS - 1, len(values) - 1)
    windows = sliding_window_view(np.pad(values, reach, mode="reflect"), 2 * reach + 1)
    return np.asarray(np.sort(windows, axis=1)[:, reach])


def _most_distinct(values: Array) -> tuple[int, int]:
    """The start and stop of the stretch that differs most from the rest."""
    count, sums = len(values), np.append(0, np.cumsum(values - values.mean()))
    every_edge = np.r_[0, FEWEST_STEPS : count - FEWEST_STEPS + 1, count]

    def best(starts: Array, stops: Array) -> tuple[int, int]:
        inside = stops[None, :] - starts[:, None]
        spread = np.sqrt(np.maximum(inside * (count - inside), 1))
        score = np.abs(sums[stops][None, :] - sums[starts][:, None]) / spread
        score[(inside < FEWEST_STEPS) | (inside == count)] = -1
        start, stop = np.unravel_index(np.argmax(score), score.shape)
        return int(starts[start]), int(stops[stop])

    # First among a few edges, and then each end exactly.
    stride = math.ceil(len(every_edge) / _MOST_EDGES)
    few_edges = np.append(every_edge[::stride], count)
    _, stop = best(few_edges, few_edges)
    start, _ = best(every_edge, np.array([stop]))
    return best(np.array([start]), every_edge)
