"""Events that each happen some time after the latest of those they wait for.

Arrays of times have a row for each event and a column for each step, and all steps run at once.
"""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.rank_log import Array


class Unreplayable(Exception):
    """Says why, as a clause."""


class Graph:
    def __init__(self, size: int, later: Array, earlier: Array) -> None:
        """Each event in `later` waits for the one at the same place in `earlier`."""
        depth = _depths(size, later, earlier)
        order = np.lexsort((later, depth[later]))
        later, earlier = later[order], earlier[order]
        firsts = np.flatnonzero(np.diff(later, prepend=-1))
        # Events of one depth do not wait for each other, so each depth is one array operation.
        self._levels = []
        edges = np.append(firsts, len(later))
        bounds = np.append(np.flatnonzero(np.diff(depth[later[firsts]], prepend=-1)), len(firsts))
        for begin, end in zip(bounds[:-1], bounds[1:]):
            offsets = firsts[begin:end] - firsts[begin]
            sources = earlier[edges[begin] : edges[end]]
            self._levels.append(
                (later[firsts[begin:end]], sources, None if len(sources) == end - begin else offsets)
            )

    def run(self, delays: Array) -> Array:
        """When each event happens."""
        times = delays.copy()
        for events, sources, offsets in self._levels:
            times[events] += (
                times[sources] if offsets is None else np.maximum.reduceat(times[sources], offsets)
            )
        return times

    def delays(self, times: Array) -> Array:
        """The inverse of `run`. A time of minus infinity means "as soon as it can"."""
        times, ready = times.copy(), np.zeros_like(times)
        for events, sources, offsets in self._levels:
            ready[events] = (
                times[sources] if offsets is None else np.maximum.reduceat(times[sources], offsets)
            )
            times[events] = np.where(np.isneginf(times[events]), ready[events], times[events])
        return np.asarray(np.maximum(times - ready, 0))


def _depths(size: int, later: Array, earlier: Array) -> Array:
    order = np.argsort(earlier, kind="stable")
    followers = later[order]
    begins = np.searchsorted(earlier[order], np.arange(size + 1))
    unmet = np.bincount(later, minlength=size)
    depth = np.full(size, -1)
    front, level = np.flatnonzero(unmet == 0), 0
    while len(front):
        depth[front] = level
        counts = begins[front + 1] - begins[front]
        places = np.repeat(begins[front] - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
        reached, times = np.unique(followers[places], return_counts=True)
        unmet[reached] -= times
        front, level = reached[unmet[reached] == 0], level + 1
    if (depth < 0).any():
        raise Unreplayable("its operations wait for each other in a circle")
    return depth
