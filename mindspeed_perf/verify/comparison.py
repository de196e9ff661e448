"""Compares the logs of runs with the package off and on."""

from __future__ import annotations

import itertools
import math
import statistics
from dataclasses import dataclass
from typing import Sequence

from mindspeed_perf.stacks.training_log import TrainingLog


@dataclass
class LossPair:
    """A loss's label, and its values as printed. None where a run did not log it."""

    loss: str
    off: str | None
    on: str | None


@dataclass
class Losses:
    match: bool
    compared: int
    digits: int
    #: The largest relative difference between two runs with the package off.
    off_difference: float
    #: The same between a run with it on and the nearest run with it off; None if a loss is missing or NaN.
    on_difference: float | None
    #: Where that is.
    worst: LossPair | None


@dataclass
class StepTimes:
    ratio: float
    #: Over every pair of one run on and one run off.
    least_ratio: float
    most_ratio: float
    #: Each run's median.
    off_ms: list[float]
    on_ms: list[float]
    lines: int


def largest_difference(first: TrainingLog, second: TrainingLog) -> tuple[float, str]:
    """The largest relative difference between two logs' losses, and the first place where it is."""
    differences = {
        label: _difference(first.losses.get(label), second.losses.get(label))
        for label in [*first.losses, *second.losses]
    }
    label = max(differences, key=lambda label: differences[label])
    return differences[label], label


def losses(off: Sequence[TrainingLog], on: Sequence[TrainingLog]) -> Losses:
    def distance(pair: tuple[TrainingLog, TrainingLog]) -> float:
        return largest_difference(*pair)[0]

    off_difference = max(map(distance, itertools.combinations(off, 2)))
    nearest_pairs = [min([(off_log, on_log) for off_log in off], key=distance) for on_log in on]
    off_log, on_log = max(nearest_pairs, key=distance)
    difference, label = largest_difference(off_log, on_log)
    worst = LossPair(label, off_log.losses.get(label), on_log.losses.get(label))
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
    off_ms = [statistics.median(log.steady_step_ms) for log in off]
    on_ms = [statistics.median(log.steady_step_ms) for log in on]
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
