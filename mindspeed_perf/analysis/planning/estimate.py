"""A predicted figure, with the range in which the true one should lie."""

from __future__ import annotations

from typing import NamedTuple


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
