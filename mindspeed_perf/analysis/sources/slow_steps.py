"""Slow steps that a sample misses or miscounts. The roll-ups show where, and one rank's lines the rest."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.noise import step_noise
from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.numbers import mean, median, sample_evenly
from mindspeed_perf.analysis.sources.overview import CountedSteps
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.sampling import STRETCH_STEPS
from mindspeed_perf.analysis.sources.step_times import read_step_ms
from mindspeed_perf.schema.index import BLOCK_STEPS

MOST_KEPT = 3
# A job's speed wanders by a few percent.
_LEAST_EXCESS, _DEVIATIONS = 0.08, 5
_LEAST_LOST_STEPS = 10
STALL_FACTOR = 2
FEWEST_STALLS, _LEAST_SHARE = 4, 0.8
#: Of a stretch, and on each side of it; and on each side of a stall.
_STEPS_SHOWN, NEIGHBOURS = 16, 5


@dataclass(frozen=True)
class SlowSteps(Note):
    """Every step from the first to the last, or one in every `period`."""

    first_step: int
    last_step: int
    period: int | None
    continues: bool
    #: Means.
    step_ms: float
    usual_ms: float
    #: A few of them, with usual steps around, for the causes to look at.
    shown: tuple[int, ...]

    @property
    def count(self) -> int:
        return (self.last_step - self.first_step) // (self.period or 1) + 1

    @property
    def lost_ms(self) -> float:
        return self.count * (self.step_ms - self.usual_ms)

    @property
    def time_share(self) -> float:
        """Of the time from the first step to the last."""
        return self.step_ms / (self.step_ms + self.usual_ms * ((self.period or 1) - 1))

    def holds(self, steps: Array) -> Array:
        in_phase = (steps - self.first_step) % (self.period or 1) == 0
        return np.asarray((steps >= self.first_step) & (steps <= self.last_step) & in_phase)


def slow_steps(counted: CountedSteps, rollups: Array, sample: Array) -> list[SlowSteps]:
    """Of one configuration."""
    blocks = rollups[rollups["timed_steps"] > 1]
    if len(blocks) < 2:
        return []
    blocks = blocks[np.argsort(blocks["step_of_step_ms"])]
    steps = np.concatenate([own for _, own in counted])
    # Without its slowest step, which is looked at apart.
    level_ms = (blocks["step_ms"] - blocks["highest_step_ms"]) / (blocks["timed_steps"] - 1)
    found = [_periodic(counted, steps, blocks, level_ms)]
    usual_ms = _sampled_levels(sample, read_step_ms(counted, sample), blocks["step_of_step_ms"], level_ms)
    for own in _slow_series(level_ms, usual_ms, blocks["timed_steps"]):
        first, last = blocks["step_of_step_ms"][own[[0, -1]]]
        near = steps[(steps >= first - 2 * BLOCK_STEPS) & (steps <= last + 2 * BLOCK_STEPS)]
        levels_ms = float(median(usual_ms[own])), float(median(level_ms[own]))
        stretch = _stretch(near, read_step_ms(counted, near), *levels_ms)
        if stretch is not None and stretch not in found and stretch.holds(sample).sum() < STRETCH_STEPS // 2:
            found.append(stretch)
    return [each for each in found if each is not None]


def _sampled_levels(sample: Array, sample_ms: Array, block_steps: Array, level_ms: Array) -> Array:
    """By block: the level to expect from the sampled stretches on both sides, of which the slower counts."""
    count = len(sample) // STRETCH_STEPS
    by_stretch = median(sample_ms[: count * STRETCH_STEPS].reshape(count, STRETCH_STEPS), axis=1)
    right = np.searchsorted(sample[::STRETCH_STEPS][:count], block_steps)
    expected_ms = np.fmax(by_stretch[np.minimum(right, count - 1)], by_stretch[np.maximum(right - 1, 0)])
    # Where slow steps are common, a block's mean is above a stretch's median.
    factors = level_ms / np.where(expected_ms > 0, expected_ms, np.nan)
    return np.asarray(expected_ms * max(1.0, median(factors)))


def _slow_series(level_ms: Array, usual_ms: Array, steps: Array) -> list[Array]:
    """The indices of slow blocks in a row, the costliest first."""
    excess_ms = level_ms - usual_ms
    least_ms = np.maximum(_LEAST_EXCESS * usual_ms, _DEVIATIONS * step_noise(level_ms))
    slow = np.flatnonzero(excess_ms > least_ms)
    series = np.split(slow, np.flatnonzero(np.diff(slow) > 1) + 1) if len(slow) else []
    return sorted(series, key=lambda own: -(excess_ms[own] @ steps[own]))[:MOST_KEPT]


def _stretch(steps: Array, step_ms: Array, usual_ms: float, slow_ms: float) -> SlowSteps | None:
    """The steps in a row that are nearer to the slow level than to the usual one."""
    # With a limit, so that a stall nearby does not join them.
    excess_ms = np.nan_to_num(np.minimum(step_ms, 2 * slow_ms - usual_ms) - (usual_ms + slow_ms) / 2)
    sums = np.append(0, np.cumsum(excess_ms))
    end = int(np.argmax(sums - np.minimum.accumulate(sums)))
    start = int(np.argmin(sums[: end + 1]))
    inside_ms = float(mean(step_ms[start:end]))
    if not (end - start) * (inside_ms - usual_ms) >= _LEAST_LOST_STEPS * usual_ms:
        return None
    around = np.r_[steps[max(0, start - _STEPS_SHOWN) : start], steps[end : end + _STEPS_SHOWN]]
    shown = np.union1d(around, sample_evenly(steps[start:end], _STEPS_SHOWN))
    return SlowSteps(
        int(steps[start]), int(steps[end - 1]), None, False, inside_ms, usual_ms, tuple(shown.tolist())
    )


def _periodic(counted: CountedSteps, steps: Array, blocks: Array, level_ms: Array) -> SlowSteps | None:
    stalled = blocks["highest_step_ms"] > STALL_FACTOR * level_ms
    if stalled.sum() < FEWEST_STALLS:
        return None
    stalls, usual_ms = blocks["step_of_step_ms"][stalled], float(median(level_ms[stalled]))
    least_ms = STALL_FACTOR * usual_ms
    # A roll-up keeps one stall of its block, so a short period shows only in the lines.
    known = stalls
    if median(np.diff(stalls)) < 2 * BLOCK_STEPS:
        latest = steps[steps <= stalls[len(stalls) // 2 + 1]][-8 * BLOCK_STEPS :]
        known = latest[read_step_ms(counted, latest) > least_ms]
    if len(known) < FEWEST_STALLS:
        return None
    period = _commonest(np.diff(known))
    # The sample holds enough of those that come more often.
    if period < 2 * STRETCH_STEPS:
        return None
    phase = _commonest(known % period)
    stalls = stalls[stalls % period == phase]
    if len(stalls) < FEWEST_STALLS:
        return None
    near = steps[(steps > stalls[0] - BLOCK_STEPS) & (steps < stalls[-1] + BLOCK_STEPS)]
    due = near[near % period == phase]
    read = np.unique(np.r_[due[:STRETCH_STEPS], sample_evenly(due, BLOCK_STEPS), due[-STRETCH_STEPS:]])
    step_ms = read_step_ms(counted, read)
    hits = read[step_ms > least_ms]
    if len(hits) < FEWEST_STALLS:
        return None
    step_ms = step_ms[(read >= hits[0]) & (read <= hits[-1])]
    if len(hits) < _LEAST_SHARE * np.isfinite(step_ms).sum():
        return None
    # One that is due may be missing, as after a restart.
    continues = bool(hits[-1] + 2 * period > steps[-1])
    shown = np.intersect1d(hits[-FEWEST_STALLS:, None] + np.arange(-NEIGHBOURS, NEIGHBOURS + 1), steps)
    return SlowSteps(
        int(hits[0]), int(hits[-1]), period, continues, float(mean(step_ms)), usual_ms, tuple(shown.tolist())
    )


def _commonest(values: Array) -> int:
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()])
