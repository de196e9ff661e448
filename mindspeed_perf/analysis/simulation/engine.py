"""Events that each happen some time after the latest of those they wait for.

Arrays of times have a row for each event and a column for each step, and all steps run at once.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Iterator

import numpy as np

from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.parallel import take_rows
from mindspeed_perf.analysis.sources.rank_log import Array

_FEW_SOURCES = 8


class Obstacle(enum.Enum):
    UNKNOWN_SCHEDULE = enum.auto()
    UNKNOWN_OPERATION = enum.auto()
    FUSED = enum.auto()
    NO_SPANS = enum.auto()
    RANKS_WITHOUT_SPANS = enum.auto()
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
    """Sorts events into batches whose members do not wait for each other. Each is one array operation."""

    def __init__(self, size: int, later: Array, earlier: Array) -> None:
        """Each event in `later` waits for the one at the same place in `earlier`."""
        sources, followers = _Neighbours(size, later, earlier), _Neighbours(size, earlier, later)
        #: The events in the order of the batches, and each event's place in that.
        self._order, self._place = np.empty(size, dtype=np.intp), np.empty(size, dtype=np.intp)
        #: The places of a batch's events, and by source and event those of their sources.
        self._batches: list[tuple[slice, Array]] = []
        placed = 0
        for front in _fronts(sources.counts, followers):
            # Collectives go apart, so that the many events with few sources are not padded to their width.
            begins, counts = sources.bounds(front)
            is_wide = counts > _FEW_SOURCES
            for part in (~is_wide, is_wide) if is_wide.any() else (slice(None),):
                events = front[part]
                places = slice(placed, placed + len(events))
                self._order[places], self._place[events] = events, np.arange(places.start, places.stop)
                if placed and len(events):  # The first front waits for nothing.
                    self._batches.append(
                        (places, self._place.take(sources.padded(begins[part], counts[part])))
                    )
                placed = places.stop
        if placed < size:
            raise Unreplayable(Obstacle.CYCLE)
        self._last_places = self._place[followers.counts == 0]

    def run(self, delays: Array) -> Array:
        """When each event happens."""
        return np.asarray(self._times_by_place(delays).take(self._place, axis=0))

    def end(self, delays: Array) -> Array:
        """By step: when the last event happens. No delay may be negative."""
        return np.asarray(self._times_by_place(delays).take(self._last_places, axis=0).max(axis=0))

    def _times_by_place(self, delays: Array) -> Array:
        times = take_rows(delays, self._order)
        for places, sources in self._batches:
            times[places] += times.take(sources, axis=0).max(axis=0)
        return np.asarray(times)

    def delays(self, times: Array) -> Array:
        """The inverse of `run`, in single precision. A time of minus infinity means "as soon as it can"."""
        times = take_rows(times, self._order)
        delays = times.astype(np.float32)
        for places, sources in self._batches:
            ready, own = times.take(sources, axis=0).max(axis=0), times[places]
            np.copyto(own, ready, where=own == -np.inf)
            delays[places] = own - ready
        return take_rows(np.maximum(delays, 0, out=delays), self._place)


class _Neighbours:
    """For each event, those at the other end of its dependencies."""

    def __init__(self, size: int, events: Array, others: Array) -> None:
        self.counts = np.bincount(events, minlength=size)
        # One array for both ends, since a look-up in a large graph costs a miss of the processor's cache.
        self._edges = np.zeros(size + 1, dtype=np.intp)
        np.cumsum(self.counts, out=self._edges[1:])
        self._others = others.take(np.argsort(events, kind="stable"))

    def bounds(self, events: Array) -> tuple[Array, Array]:
        """Where each event's neighbours begin, and how many they are."""
        begins = self._edges.take(events)
        return begins, self._edges.take(events + 1) - begins

    def joined(self, events: Array) -> Array:
        begins, counts = self.bounds(events)
        ends = counts.cumsum()
        return np.asarray(self._others.take(np.repeat(begins - ends + counts, counts) + np.arange(ends[-1])))

    def padded(self, begins: Array, counts: Array) -> Array:
        """A column for each event, in which its last neighbour is repeated."""
        nth = np.minimum(np.arange(counts.max())[:, None], counts - 1)
        return np.asarray(self._others.take(begins + nth))


def _fronts(source_counts: Array, followers: _Neighbours) -> Iterator[Array]:
    """The events that wait for nothing, then those that wait only for these, and so on."""
    unmet = source_counts.copy()
    front = np.flatnonzero(unmet == 0)
    while len(front):
        yield front
        reached = followers.joined(front)
        np.subtract.at(unmet, reached, 1)
        free = np.sort(reached[unmet[reached] == 0])
        front = np.concatenate((free[:1], free[1:][free[1:] != free[:-1]]))
