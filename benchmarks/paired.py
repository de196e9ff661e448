"""Comparing costs on a machine whose speed varies: alternating rounds, and a median with its range."""

from __future__ import annotations

import math
import statistics
from typing import Callable, NamedTuple, Sequence

_CONFIDENCE = 0.95


class Median(NamedTuple):
    """`low` and `high` hold the true median with 95% confidence. They are infinite below six samples."""

    value: float
    low: float
    high: float

    def show(self, form: str, unit: str = "") -> str:
        if math.isinf(self.low):
            return f"{self.value:{form}}{unit} (too few samples for a range)"
        return f"{self.value:{form}}{unit} (95%: {self.low:{form}} to {self.high:{form}})"

    def verdict(self, at_most: float) -> str:
        if self.high <= at_most:
            return "met"
        return "MISSED" if self.low > at_most else "cannot tell"


def median_range(samples: Sequence[float]) -> Median:
    """By the sign test, which assumes nothing about the shape of the noise."""
    ordered, count = sorted(samples), len(samples)
    low, high, outcomes = -math.inf, math.inf, 0
    for outside in range(count // 2):
        outcomes += math.comb(count, outside)
        if 2 * outcomes / 2**count > 1 - _CONFIDENCE:
            break
        low, high = ordered[outside], ordered[-1 - outside]
    return Median(statistics.median(ordered), low, high)


def interleave(contestants: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each contestant runs a round and returns its cost. The order turns round every time."""
    costs: dict[str, list[float]] = {name: [] for name in contestants}
    for number in range(rounds + 1):
        for name in list(contestants)[:: -1 if number % 2 else 1]:
            costs[name].append(contestants[name]())
    return {name: values[1:] for name, values in costs.items()}  # The first round warms up.
