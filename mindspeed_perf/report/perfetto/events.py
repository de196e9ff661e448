"""Slices and arrows as Chrome's trace events. Built as text, since json.dumps for each is too slow."""

from __future__ import annotations

import json
from typing import Iterator

import numpy as np

from mindspeed_perf.analysis.progress import Work, tracked
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.timeline import Timeline
from mindspeed_perf.report.perfetto.clock import Clock
from mindspeed_perf.report.perfetto.labels import span_labels
from mindspeed_perf.report.perfetto.slices import Arrows, Slices, device_and_host_slices, message_arrows
from mindspeed_perf.report.perfetto.tracks import Track
from mindspeed_perf.report.wording import printable
from mindspeed_perf.schema.layout import Rank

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
        self._clock = Clock(run)
        self._tracks: dict[tuple[int, str], list[Track]] = {}
        self._last_tid = max(place.rank for place in run.ranks) + 1

    def step_events(self, row: int, timeline: Timeline) -> Iterator[list[str]]:
        """A rank at a time, so that memory holds no more than one step's spans."""
        device, host = device_and_host_slices(row, timeline, self._clock)
        arrows, too_early = message_arrows(timeline, device, host)
        labels = span_labels(timeline)
        columns, firsts = np.unique(timeline.column, return_index=True)
        parts = list(zip(columns.tolist(), np.split(np.arange(len(timeline.spans)), firsts[1:])))
        for column, own in tracked(parts, Work.WRITING_RANKS):
            place = timeline.ranks[column]
            events = self._introduce(place)
            for slices in (device, host):
                events += self._slice_events(place, slices, own[slices.shown[own]], labels)
            yield events
        yield from self._arrow_events(timeline, arrows, device, host)
        self.steps.append(timeline.step)
        self.early_messages += too_early
        if len(columns) < len(timeline.ranks):
            self.partial_steps += 1

    def _introduce(self, place: Rank) -> list[str]:
        if place.rank in self.ranks:
            return []
        self.ranks.add(place.rank)
        digits = len(str(place.world_size - 1))  # Viewers sort by name.
        host = f", {printable(place.host)}" if place.host else ""
        title = f"Rank {place.rank:0{digits}d} (stage {place.stage}{host})"
        return [_name_event("process_name", place, _pid(place), title)]

    def _slice_events(
        self, place: Rank, slices: Slices, own: Array, labels: tuple[Array, Array]
    ) -> list[str]:
        own = own[np.lexsort((slices.sends[own], -slices.end_us[own], slices.start_us[own]))]
        new_tracks = self._put_on_tracks(place, slices, own)
        opening_of_track = {
            track.tid: f'{{"ph":"X","pid":{_pid(place)},"tid":{track.tid},"ts":'
            for track in self._tracks[place.rank, slices.title]
        }
        starts_us = slices.start_us[own]
        fields = (slices.tid[own], starts_us, slices.end_us[own] - starts_us, labels[0][own], labels[1][own])
        events = [
            f'{opening_of_track[tid]}{start_us},"dur":{length_us},{opening}{ending}}}'
            for tid, start_us, length_us, opening, ending in zip(*(values.tolist() for values in fields))
        ]
        for first_slice, name_event in reversed(new_tracks):
            events.insert(first_slice, name_event)
        self.slice_count += len(own)
        return events

    def _put_on_tracks(self, place: Rank, slices: Slices, own: Array) -> list[tuple[int, str]]:
        """Returns for each new track the place of its first slice, and the event that names it."""
        tracks, new_tracks = self._tracks.setdefault((place.rank, slices.title), []), []
        left, number = np.arange(len(own)), 0
        while len(left):
            if number == len(tracks):
                self._last_tid += 1
                tracks.append(Track(self._last_tid))
                title = slices.title + (f" (overlap {number})" if number else "")
                new_tracks.append((int(left[0]), _name_event("thread_name", place, self._last_tid, title)))
            offered = own[left]
            taken = tracks[number].take(
                slices.start_us[offered], slices.end_us[offered], slices.sends[offered]
            )
            slices.tid[offered[taken]] = tracks[number].tid
            left, number = left[~taken], number + 1
        return new_tracks

    def _arrow_events(
        self, timeline: Timeline, arrows: Arrows, device: Slices, host: Slices
    ) -> Iterator[list[str]]:
        pids = np.array([_pid(place) for place in timeline.ranks])
        fields = [self.arrow_count + 1 + np.arange(len(arrows.tails.span))]
        for ends in arrows:
            starts_us = ends.pick(device.start_us, host.start_us)
            fields += [pids[timeline.column[ends.span]], ends.pick(device.tid, host.tid), starts_us]
        table = np.stack(fields, 1)
        self.arrow_count += len(table)
        for first in range(0, len(table), _ARROWS_AT_ONCE):
            # A tail attaches to the slice around it, and a head to the next slice that begins. So the tail
            # lies a quarter of a microsecond after its slice's start, and the head as much before.
            part = table[first : first + _ARROWS_AT_ONCE].tolist()
            yield [
                f'{{"ph":"s","name":"message","cat":"p2p","id":{number},'
                f'"pid":{tail_pid},"tid":{tail_tid},"ts":{tail_us}.25}},\n'
                f'{{"ph":"f","name":"message","cat":"p2p","id":{number},'
                f'"pid":{head_pid},"tid":{head_tid},"ts":{head_us - 1}.75}}'
                for number, tail_pid, tail_tid, tail_us, head_pid, head_tid, head_us in part
            ]


def _pid(place: Rank) -> int:
    return place.rank + 1  # Perfetto keeps 0 for the kernel's idle task.


def _name_event(kind: str, place: Rank, tid: int, name: str) -> str:
    return json.dumps({"ph": "M", "name": kind, "pid": _pid(place), "tid": tid, "args": {"name": name}})
