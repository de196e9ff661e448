"""Events that each happen some time after the latest of those they wait for.

Arrays of times have a row for each event and a column for each step, and all steps run at once.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.sources.rank_log import Array

_FEW_SOURCES = 8


class Obstacle(enum.Enum):
    UNKNOWN_SCHEDULE = enum.auto()
    UNKNOWN_OPERATION = enum.auto()
    FUSED = enum.auto()
    NO_SPANS = enum.auto()
    NO_DEVICE_TIMES = enum.auto()
    NO_FORWARDS = enum.auto()
    CYCLE = enum.auto()


@dataclass(frozen=True)
class NoReplay(Note):
    obstacle: Obstacle
    #: Of the unknown schedule or operation.
    name: str


class Unreplayable(Exception):
    def __init__(self, obstacle: Obstacle, name: str = "") -> None:
        super().__init__(obstacle, name)
        self.note = NoReplay(obstacle, name)


class EventGraph:
    def __init__(self, size: int, later: Array, earlier: Array) -> None:
        """Each event in `later` waits for the one at the same place in `earlier`."""
        depth = _depths(size, later, earlier)
        order = np.lexsort((later, depth[later]))
        later, earlier = later[order], earlier[order]
        firsts = np.flatnonzero(np.diff(later, prepend=-1))
        counts = np.diff(np.append(firsts, len(later)))
        # Events of one depth do not wait for each other, so each depth is one array operation. Collectives
        # go apart, so that the many events with few sources are not padded to their width.
        batch = 2 * depth[later[firsts]] + (counts > _FEW_SOURCES)
        order = np.argsort(batch, kind="stable")
        self._batches = []
        for chosen in np.split(order, np.flatnonzero(np.diff(batch[order])) + 1) if len(order) else ():
            nth = np.minimum(np.arange(counts[chosen].max())[:, None], counts[chosen] - 1)
            self._batches.append((later[firsts[chosen]], earlier[firsts[chosen] + nth]))

    def run(self, delays: Array) -> Array:
        """When each event happens."""
        times = delays.copy()
        for events, sources in self._batches:
            times[events] += times.take(sources, axis=0).max(axis=0)
        return times

    def delays(self, times: Array) -> Array:
        """The inverse of `run`. A time of minus infinity means "as soon as it can"."""
        times, ready = times.copy(), np.zeros_like(times)
        for events, sources in self._batches:
            ready[events] = latest = times.take(sources, axis=0).max(axis=0)
            own = times[events]
            times[events] = np.where(own == -np.inf, latest, own)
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
        reached = followers[places]
        np.subtract.at(unmet, reached, 1)
        free = np.sort(reached[unmet[reached] == 0])
        front, level = np.concatenate((free[:1], free[1:][free[1:] != free[:-1]])), level + 1
    if (depth < 0).any():
        raise Unreplayable(Obstacle.CYCLE)
    return depth
