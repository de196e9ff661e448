"""Slices and arrows as Chrome's trace events. Built as text, since json.dumps for each is too slow.

Each event's text begins with the SEPARATOR from the one before.
"""

from __future__ import annotations

import json
from typing import Iterator

import numpy as np

from mindspeed_perf.analysis.progress import Work, tracked
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.timeline import Timeline
from mindspeed_perf.report.perfetto.clock import Clock
from mindspeed_perf.report.perfetto.details import RankDetails
from mindspeed_perf.report.perfetto.labels import Labels
from mindspeed_perf.report.perfetto.slices import Arrows, Slices, device_and_host_slices, message_arrows
from mindspeed_perf.report.perfetto.tracks import Track
from mindspeed_perf.report.wording import printable
from mindspeed_perf.schema.layout import Rank

SEPARATOR = b",\n"
_SLICE_BEGINNING = b',\n{"ph":"X","pid":%d,"tid":%d,"ts":'
_SLICE = b'%s%d,"dur":%d,%s%s}'
# A tail attaches to the slice around it, and a head to the next slice that begins. So the tail lies a quarter
# of a microsecond after its slice's start, and the head as much before.
_ARROW = (
    b',\n{"ph":"s","name":"message","cat":"p2p","id":%d,"pid":%d,"tid":%d,"ts":%d.25}'
    b',\n{"ph":"f","name":"message","cat":"p2p","id":%d,"pid":%d,"tid":%d,"ts":%d.75}'
)
_ARROWS_AT_ONCE = 4096


class EventStream:
    """Takes a run's steps in the order in which they happened, and counts what it gave."""

    def __init__(self, run: StepTable) -> None:
        self.steps: list[int] = []
        self.ranks: set[int] = set()
        self.slice_count = 0
        self.arrow_count = 0
        self.partial_steps = 0
        self.early_messages = 0
        self._run, self._clock, self._labels = run, Clock(run), Labels()
        self._tracks: dict[tuple[int, str], list[Track]] = {}
        self._last_tid = max(place.rank for place in run.ranks) + 1

    def step_events(self, row: int, timeline: Timeline) -> Iterator[bytes]:
        """A rank at a time, so that memory holds no more than one step's spans."""
        device, host = device_and_host_slices(row, timeline, self._clock)
        arrows, too_early = message_arrows(timeline, device, host)
        labels, has_details = self._labels.of(timeline), self._run.table["detail_count"][row] > 0
        columns, firsts = np.unique(timeline.column, return_index=True)
        parts = list(zip(columns.tolist(), np.split(np.arange(len(timeline.spans)), firsts[1:])))
        for column, own in tracked(parts, Work.WRITING_RANKS):
            place = timeline.ranks[column]
            events = self._introduce(place)
            details = RankDetails(self._run, row, timeline, own) if has_details[column] else None
            for slices in (device, host):
                if details is None or not details.labels:
                    events += self._slice_events(place, slices, own[slices.shown[own]], labels)
                    continue
                joined = details.slices(slices, host)
                texts = np.array([*(labels[0][own] + labels[1][own]), *details.labels], dtype=object)
                events += self._slice_events(
                    place, joined, np.flatnonzero(joined.shown), (texts, np.full(len(texts), b""))
                )
                slices.tid[own] = joined.tid[: len(own)]
            yield events
        yield from self._arrow_events(timeline, arrows, device, host)
        self.steps.append(timeline.step)
        self.early_messages += too_early
        if len(columns) < len(timeline.ranks):
            self.partial_steps += 1

    def _introduce(self, place: Rank) -> bytes:
        if place.rank in self.ranks:
            return b""
        self.ranks.add(place.rank)
        digits = len(str(place.world_size - 1))  # Viewers sort by name.
        host = f", {printable(place.host)}" if place.host else ""
        title = f"Rank {place.rank:0{digits}d} (stage {place.stage}{host})"
        return _name_event("process_name", place, _pid(place), title)

    def _slice_events(self, place: Rank, slices: Slices, own: Array, labels: tuple[Array, Array]) -> bytes:
        own = own[np.lexsort((slices.sends[own], -slices.end_us[own], slices.start_us[own]))]
        starts_us = slices.start_us[own]
        values = np.empty((len(own), 5), dtype=object)
        values[:, 0] = self._put_on_tracks(place, slices, own)
        values[:, 1], values[:, 2] = starts_us, slices.end_us[own] - starts_us
        values[:, 3], values[:, 4] = labels[0][own], labels[1][own]
        self.slice_count += len(own)
        return _repeated(_SLICE, values)

    def _put_on_tracks(self, place: Rank, slices: Slices, own: Array) -> Array:
        """Returns each slice's text up to its start. Before a new track's first comes the track's name."""
        tracks = self._tracks.setdefault((place.rank, slices.title), [])
        beginnings = np.empty(len(own), dtype=object)
        left, number = np.arange(len(own)), 0
        while len(left):
            naming = b""
            if number == len(tracks):
                self._last_tid += 1
                tracks.append(Track(self._last_tid))
                title = slices.title + (f" (overlap {number})" if number else "")
                naming = _name_event("thread_name", place, self._last_tid, title)
            track, offered = tracks[number], own[left]
            taken = track.take(slices.start_us[offered], slices.end_us[offered], slices.sends[offered])
            slices.tid[offered[taken]] = track.tid
            beginnings[left[taken]] = _SLICE_BEGINNING % (_pid(place), track.tid)
            if naming:
                beginnings[left[0]] = naming + beginnings[left[0]]
            left, number = left[~taken], number + 1
        return beginnings

    def _arrow_events(
        self, timeline: Timeline, arrows: Arrows, device: Slices, host: Slices
    ) -> Iterator[bytes]:
        pids = np.array([_pid(place) for place in timeline.ranks])
        numbers = self.arrow_count + 1 + np.arange(len(arrows.tails.span))
        fields = []
        for ends, earlier_us in ((arrows.tails, 0), (arrows.heads, 1)):
            whole_us = ends.pick(device.start_us, host.start_us) - earlier_us
            fields += [numbers, pids[timeline.column[ends.span]], ends.pick(device.tid, host.tid), whole_us]
        values = np.stack(fields, 1)
        self.arrow_count += len(values)
        for first in range(0, len(values), _ARROWS_AT_ONCE):
            yield _repeated(_ARROW, values[first : first + _ARROWS_AT_ONCE])


def _repeated(template: bytes, values: Array) -> bytes:
    """The template once for each row of values."""
    return (template * len(values)) % tuple(values.ravel().tolist())


def _pid(place: Rank) -> int:
    return place.rank + 1  # Perfetto keeps 0 for the kernel's idle task.


def _name_event(kind: str, place: Rank, tid: int, name: str) -> bytes:
    event = {"ph": "M", "name": kind, "pid": _pid(place), "tid": tid, "args": {"name": name}}
    return SEPARATOR + json.dumps(event).encode()
