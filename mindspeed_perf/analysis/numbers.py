"""Statistics over figures with gaps. A result that cannot be known is NaN, and None once it leaves numpy."""

from __future__ import annotations

import math
import warnings
from typing import Any, Callable, Sequence

import numpy as np

from mindspeed_perf.analysis.sources.rank_log import Array

_ROWS_IN_CACHE = 4096


def _ignoring_gaps(
    statistic: Callable[..., Any], quicker: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """`quicker` gives the same result, for values that have no gaps."""

    def compute(values: Array, axis: int | None = None, **options: Any) -> Any:
        values = np.asarray(values, dtype=float)
        if np.isnan(values).all():
            return math.nan if axis is None else np.full(np.delete(values.shape, axis), math.nan)
        if quicker is not None and np.isfinite(values).all():
            return quicker(values, axis)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            return statistic(values, axis=axis, **options)

    return compute


def _percentile(values: Array, axis: int | None, q: float = 50) -> Any:
    """As `np.nanpercentile`, which loops over the other axis in Python."""
    ranked = np.sort(values.ravel() if axis is None else np.moveaxis(values, axis, -1))  # Gaps go last.
    place = np.maximum((~np.isnan(ranked)).sum(axis=-1, keepdims=True) - 1, 0) * q / 100
    low, high = (np.take_along_axis(ranked, each(place).astype(int), -1) for each in (np.floor, np.ceil))
    return np.where(low == high, low, low + (high - low) * (place % 1))[..., 0][()]


mean = _ignoring_gaps(np.nanmean)
median = _ignoring_gaps(_percentile, np.median)
largest = _ignoring_gaps(np.nanmax, np.maximum.reduce)
smallest = _ignoring_gaps(np.nanmin)
percentile = _ignoring_gaps(_percentile)


def plain_median(values: Array) -> Any:
    """As `np.median` in one dimension, and several times quicker for a few hundred values."""
    ranked = np.sort(values)
    middle = (ranked[(len(ranked) - 1) // 2] + ranked[len(ranked) // 2]) / 2
    return math.nan if math.isnan(ranked[-1]) else middle


def side_by_side(columns: Sequence[Array]) -> Array:
    """As `np.stack(columns, 1)`, which passes over the whole result once for each column."""
    table = np.empty((len(columns[0]), len(columns)), np.result_type(*{column.dtype for column in columns}))
    for first in range(0, len(table), _ROWS_IN_CACHE):
        rows = slice(first, first + _ROWS_IN_CACHE)
        np.stack([column[rows] for column in columns], 1, out=table[rows])
    return table


def robust_std(values: Array) -> float:
    """A standard deviation that a few outliers do not move."""
    return float(1.4826 * median(np.abs(values - median(values))))


def ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator > 0 else math.nan


def float_or_none(value: Any, digits: int = 6) -> float | None:
    return round(float(value), digits) if value is not None and math.isfinite(value) else None


def int_or_none(value: Any) -> int | None:
    return int(value) if value is not None and math.isfinite(value) else None


def sample_evenly(rows: Array, most: int) -> Array:
    """At most `most` of the rows, from first to last."""
    if len(rows) <= most:
        return rows
    # One from each stretch, at a place that varies, so as not to fall in step with anything periodic.
    edges = np.linspace(0, len(rows), most + 1).astype(int)
    return rows[np.random.default_rng(0).integers(edges[:-1], edges[1:])]


def dense_ids(values: Array) -> Array:
    """Each integer's place among the distinct ones. Counting beats sorting in a small range."""
    values = values.astype(np.int64)
    if not len(values) or int(values.max()) - int(values.min()) > 4 * len(values):
        return np.unique(values, return_inverse=True)[1]
    offsets = values - values.min()
    return np.asarray(np.cumsum(np.bincount(offsets) > 0)[offsets] - 1)
