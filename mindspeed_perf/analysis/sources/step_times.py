"""Step times from one rank, for steps that are in no table. Ranks end every step together."""

from __future__ import annotations

import math

import numpy as np

from mindspeed_perf.analysis.numbers import median, robust_std
from mindspeed_perf.analysis.sources.overview import CountedSteps, rollups_of
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.index import BLOCK_STEPS

_STANDARD_ERRORS = 4
_MOST_BLOCKS_READ, _BLOCKS_AROUND = 16, 3


def read_step_ms(counted: CountedSteps, steps: Array) -> Array:
    """For each of those steps, which are sorted. NaN for one that does not count or is not ordinary."""
    step_ms = np.full(len(steps), math.nan)
    for launch, own in counted:
        file = launch.typical_log.file
        assert file is not None
        figures = file.figures(steps[np.searchsorted(own, steps, "right") > np.searchsorted(own, steps)])
        plain = ~((figures.column("failed") > 0) | (figures.column("detail_step") > 0))
        plain &= ~np.isin(figures.column("step"), launch.profiled_steps)
        step_ms[np.searchsorted(steps, figures.column("step")[plain])] = figures.column("step_ms")[plain]
    return step_ms


def near_shift(counted: CountedSteps, steps: Array, rising: bool) -> Array:
    """Of many steps, those that are worth reading to find a shift. The roll-ups show roughly where it is."""
    if len(steps) <= _MOST_BLOCKS_READ * BLOCK_STEPS:
        return steps
    files = [(launch.typical_log.file, np.intersect1d(own, steps)) for launch, own in counted]
    blocks = np.concatenate([rollups_of(file, own) for file, own in files if file is not None])
    blocks = np.sort(blocks[blocks["timed_steps"] > 0], order="step_of_step_ms")
    place = place_of_shift(blocks["step_ms"] / blocks["timed_steps"], rising)
    if place is None:
        # In the first or last block, it may change that one's mean too little.
        return np.append(steps[: 2 * BLOCK_STEPS], steps[-2 * BLOCK_STEPS :])
    near = np.abs(steps - blocks["step_of_step_ms"][place]) <= _BLOCKS_AROUND * BLOCK_STEPS
    return np.asarray(steps[near])


def place_of_shift(step_ms: Array, rising: bool) -> int | None:
    """The first of the values on the new level. None if they show no such shift."""
    measured = np.flatnonzero(np.isfinite(step_ms))
    values = step_ms[measured] if rising else -step_ms[measured]
    if len(values) < 4:
        return None
    # A single stall must not pass for the shift, which may have only a few steps on one side.
    ends = median(values[:4]), median(values[-4:])
    reach = abs(ends[1] - ends[0])
    values = np.clip(values, min(ends) - reach, max(ends) + reach)
    before = np.arange(1, len(values))
    score = -np.cumsum(values - values.mean())[:-1] / np.sqrt(before * (len(values) - before) / len(values))
    noise = robust_std(np.diff(values)) / math.sqrt(2)
    return int(measured[score.argmax() + 1]) if score.max() > _STANDARD_ERRORS * noise else None
