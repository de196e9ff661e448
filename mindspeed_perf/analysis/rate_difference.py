"""How two runs differ in their work a second. Slow steps that keep coming are a change, not noise."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.difference import BETWEEN_LAUNCHES, Difference, difference, rate
from mindspeed_perf.analysis.noise import margin
from mindspeed_perf.analysis.numbers import float_or_none, mean
from mindspeed_perf.analysis.sources.rank_log import Array

#: How many times the other's deviation a run must have. Twins do not differ so much.
_UNEVEN = 5
_CHANCE_SHARE = 0.2


class Work(NamedTuple):
    """By step."""

    amounts: Array
    step_ms: Array

    @property
    def rates(self) -> Array:
        return rate(self.amounts, self.step_ms)

    def only(self, chosen: Array) -> Work:
        return Work(self.amounts[chosen], self.step_ms[chosen])


def rate_difference(a: Work, b: Work, alarm_chance: float) -> Difference:
    figure = difference(a.rates, b.rates, alarm_chance)
    if figure.exceeds_noise is not False or not figure.a or not figure.b:
        return figure
    quicker, slower = (a, b) if figure.a > figure.b else (b, a)
    noise = _margin_beside_slow_steps(quicker, slower, alarm_chance) + BETWEEN_LAUNCHES * max(
        figure.a, figure.b
    )
    if abs(figure.b - figure.a) > noise:
        return replace(figure, noise=float_or_none(noise), exceeds_noise=True)
    return figure


def _margin_beside_slow_steps(quicker: Work, slower: Work, alarm_chance: float) -> float:
    """A pause in every tenth step, or a slowdown from halfway, would widen the margin until it hid itself.

    So where one run is steady, and the other is often slower and never quicker, the steady one gives the
    noise. Bad luck may add one slow stretch and one more slow step. NaN for any other pair of runs.
    """
    quicker, slower = (work.only((work.amounts > 0) & (work.step_ms > 0)) for work in (quicker, slower))
    usual, cost = quicker.step_ms / quicker.amounts, slower.step_ms / slower.amounts
    if min(len(usual), len(cost)) * _CHANCE_SHARE < 2 or cost.std() <= _UNEVEN * usual.std():
        return math.nan
    if np.percentile(cost, 10) < usual.mean() * (1 - BETWEEN_LAUNCHES) - 3 * usual.std():
        return math.nan
    stretch = int(len(cost) * _CHANCE_SHARE)
    first = int(np.convolve(cost, np.ones(stretch), "valid").argmax())
    others = np.delete(np.arange(len(cost)), slice(first, first + stretch))
    others = np.delete(others, cost[others].argmax())
    bad_luck = mean(slower.only(others).rates) - mean(slower.rates)
    return float(margin(quicker.rates, quicker.rates, alarm_chance) + max(0.0, bad_luck))
