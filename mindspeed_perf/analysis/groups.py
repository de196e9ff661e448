"""Array operations over groups of entries, without a loop over the groups."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.numbers import dense_ids
from mindspeed_perf.analysis.sources.rank_log import Array


def group_ids(*keys: Array) -> Array:
    """The same number, from 0, for entries that agree in every key. The functions below take these."""
    combined, count = np.zeros(len(keys[0]), dtype=np.int64), 1
    for key in keys if len(combined) else ():
        least = int(key.min())
        width = int(key.max()) - least + 1
        # Numbering takes several passes, so it waits for as long as the range stays small.
        if count * width > len(key):
            combined, key = dense_ids(combined), dense_ids(key)
            count, least, width = int(combined.max()) + 1, 0, int(key.max()) + 1
        combined, count = combined * width + (key.astype(np.int64) - least), count * width
    return dense_ids(combined)


def members_of(groups: Array) -> list[Array]:
    """For each group, the indices of its entries."""
    if not len(groups):
        return []
    return np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])


def by_group(reducer: np.ufunc, groups: Array, values: Array) -> Array:
    """For each group, the reduction over its entries."""
    if not len(groups):
        return values
    order = np.argsort(groups, kind="stable")
    firsts = np.flatnonzero(np.diff(groups[order], prepend=-1))
    return np.asarray(reducer.reduceat(values.take(order, axis=0), firsts))


def over_groups(reducer: np.ufunc, groups: Array, values: Array) -> Array:
    """For each entry, the reduction over its group."""
    return np.asarray(by_group(reducer, groups, values).take(groups, axis=0))


def sums(groups: Array, values: Array, count: int) -> Array:
    """For each of `count` groups; zero for one without entries."""
    return np.bincount(groups, values, count).astype(float)


def lower_medians(groups: Array, values: Array) -> Array:
    """For each entry, the index of the one with its group's middle value, or the lower of two."""
    sizes = np.bincount(groups)
    return np.asarray(np.lexsort((values, groups))[np.cumsum(sizes) - sizes + (sizes - 1) // 2][groups])


def group_means(groups: Array, values: Array) -> Array:
    sizes = np.bincount(groups)[groups]
    return np.asarray(over_groups(np.add, groups, values) / (sizes if values.ndim == 1 else sizes[:, None]))


def medians_by_group(groups: Array, values: Array, count: int) -> Array:
    """For each of `count` groups, the median of its finite values; NaN if it has none."""
    finite = np.isfinite(values)
    groups, values = groups[finite], values[finite]
    ranked = values[np.lexsort((values, groups))]
    sizes = np.bincount(groups, minlength=count)
    firsts, filled = np.cumsum(sizes) - sizes, sizes > 0
    medians = np.full(count, np.nan)
    medians[filled] = (
        ranked[(firsts + (sizes - 1) // 2)[filled]] + ranked[(firsts + sizes // 2)[filled]]
    ) / 2
    return medians
