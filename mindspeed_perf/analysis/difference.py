"""How two series of steps differ in their means, and whether that exceeds the noise."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.noise import margin
from mindspeed_perf.analysis.numbers import float_or_none, largest, mean, ratio
from mindspeed_perf.analysis.sources.rank_log import Array

FEWEST_STEPS = 10
#: Two launches of one job differ a little for their whole length, which no number of steps reveals.
BETWEEN_LAUNCHES = 0.02


@dataclass(frozen=True)
class Difference:
    a: float | None
    b: float | None
    difference: float | None
    change_fraction: float | None
    #: How far the two means could be apart with nothing changed.
    noise: float | None
    exceeds_noise: bool | None


def difference(a: Array, b: Array, alarm_chance: float, least_noise: float = 0.0) -> Difference:
    a, b = a[np.isfinite(a)], b[np.isfinite(b)]
    before, after = mean(a), mean(b)
    noise = math.nan
    if min(len(a), len(b)) >= FEWEST_STEPS:
        between_launches = largest([least_noise, BETWEEN_LAUNCHES * max(abs(before), abs(after))])
        noise = margin(a, b, alarm_chance) + between_launches
    return Difference(
        a=float_or_none(before),
        b=float_or_none(after),
        difference=float_or_none(after - before),
        change_fraction=float_or_none(ratio(after - before, before)),
        noise=float_or_none(noise),
        exceeds_noise=bool(abs(after - before) > noise) if math.isfinite(noise) else None,
    )


def rate(amounts: Array, step_ms: Array) -> Array:
    """A series with the mean and, to first order, the error of the total amount over the total time."""
    both = np.isfinite(amounts) & np.isfinite(step_ms)
    amounts, seconds = amounts[both], step_ms[both] / 1e3
    overall = ratio(amounts.sum(), seconds.sum())
    return np.asarray(overall + (amounts - overall * seconds) * ratio(1, mean(seconds)))
