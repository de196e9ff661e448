"""Compares the logs of runs with the package off and on."""

from __future__ import annotations

import itertools
import math
import statistics
from typing import NamedTuple, Sequence

from mindspeed_perf.verify.training_log import TrainingLog


class Losses(NamedTuple):
    match: bool
    compared: int
    digits: int
    #: The largest relative difference between two runs with the package off.
    off_difference: float
    #: The same between a run with it on and the nearest run with it off; None if a loss is missing or NaN.
    on_difference: float | None
    #: Where that is, and the two values as printed.
    worst: dict[str, str | None] | None


class StepTimes(NamedTuple):
    ratio: float
    #: Over every pair of one run on and one run off.
    least_ratio: float
    most_ratio: float
    #: Each run's median.
    off_ms: list[float]
    on_ms: list[float]
    lines: int


def gap(first: TrainingLog, second: TrainingLog) -> tuple[float, str]:
    """The largest relative difference between two logs' losses, and the first place where it is."""
    labels = {**first.losses, **second.losses}
    gaps = ((_difference(first.losses.get(label), second.losses.get(label)), label) for label in labels)
    return max(gaps, key=lambda found: found[0])


def losses(off: Sequence[TrainingLog], on: Sequence[TrainingLog]) -> Losses:
    off_difference = max(gap(*pair)[0] for pair in itertools.combinations(off, 2))
    pairs = [(min(off, key=lambda other: gap(other, log)[0]), log) for log in on]
    nearest, farthest = max(pairs, key=lambda pair: gap(*pair)[0])
    difference, label = gap(nearest, farthest)
    worst = {"loss": label, "off": nearest.losses.get(label), "on": farthest.losses.get(label)}
    return Losses(
        match=difference <= off_difference,
        compared=len(off[0].losses),
        digits=off[0].digits,
        off_difference=off_difference,
        on_difference=difference if math.isfinite(difference) else None,
        worst=worst if difference else None,
    )


def step_times(off: Sequence[TrainingLog], on: Sequence[TrainingLog]) -> StepTimes | None:
    lines = min(len(log.steady_step_ms) for log in (*off, *on))
    if not lines:
        return None
    off_ms, on_ms = ([statistics.median(log.steady_step_ms) for log in logs] for logs in (off, on))
    ratio = statistics.median(on_ms) / statistics.median(off_ms)
    return StepTimes(ratio, min(on_ms) / max(off_ms), max(on_ms) / min(off_ms), off_ms, on_ms, lines)


def _difference(first: str | None, second: str | None) -> float:
    if first is None or second is None:
        return math.inf
    one, other = float(first), float(second)
    if first == second or one == other:
        return 0.0
    if not (math.isfinite(one) and math.isfinite(other)):
        return math.inf
    return abs(one - other) / max(abs(one), abs(other))
