"""How much a series of steps varies by chance, and how far apart the means of two can be."""

from __future__ import annotations

import math

import numpy as np

from mindspeed_perf.analysis.numbers import median, ratio
from mindspeed_perf.analysis.sources.rank_log import Array

_FEWEST_BLOCKS, _MOST_BLOCKS, _STEPS_PER_BLOCK = 5, 10, 20
_MOST_CORRELATION = 0.9


def step_noise(series: Array) -> float:
    """The deviation from one step to the next, which neither a few outliers nor a lasting shift inflates."""
    return float(step_noises(series[np.isfinite(series), None])[0])


def step_noises(by_step: Array) -> Array:
    """The same for each column."""
    return np.asarray(np.nan_to_num(median(np.abs(np.diff(by_step, axis=0)), axis=0) * 1.4826 / np.sqrt(2)))


def margin(a: Array, b: Array, alarm_chance: float) -> float:
    """Half of Welch's interval for the difference of two means."""
    (variance_a, freedom_a), (variance_b, freedom_b) = _variance_of_mean(a), _variance_of_mean(b)
    variance = variance_a + variance_b
    if not variance > 0:
        return 0.0
    freedom = 1 / ((variance_a / variance) ** 2 / freedom_a + (variance_b / variance) ** 2 / freedom_b)
    return student_quantile(1 - alarm_chance / 2, freedom) * math.sqrt(variance)


def _variance_of_mean(series: Array) -> tuple[float, int]:
    """With its degrees of freedom. Neighbouring steps are alike, so long blocks of them are the samples."""
    blocks = min(max(len(series) // _STEPS_PER_BLOCK, _FEWEST_BLOCKS), _MOST_BLOCKS)
    by_blocks = np.var([block.mean() for block in np.array_split(series, blocks)], ddof=1) / blocks
    # A short run's blocks are too short to be independent; there, go by how alike neighbours are.
    centred = series - series.mean()
    correlation = np.nan_to_num(ratio(centred[1:] @ centred[:-1], centred @ centred))
    # Kendall's correction for a short series.
    correlation = np.clip(correlation + (1 + 3 * correlation) / len(series), 0, _MOST_CORRELATION)
    by_correlation = series.var(ddof=1) / len(series) * (1 + correlation) / (1 - correlation)
    return float(max(by_blocks, by_correlation)), blocks - 1


def student_quantile(probability: float, freedom: float) -> float:
    """For probabilities above a half. With t = sqrt(freedom) tan(angle), the density is a cosine's power."""
    edges = np.linspace(0, math.pi / 2, 4097)
    mass = np.cumsum(np.append(0, np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)))
    return math.sqrt(freedom) * math.tan(np.interp(2 * probability - 1, mass / mass[-1], edges))
