"""Slices and arrows as Chrome's trace events. Built as text, since json.dumps for each is too slow."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Iterator

import numpy as np

from mindspeed_perf.analysis.progress import Work, tracked
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.timeline import Timeline
from mindspeed_perf.report.perfetto.clock import Clock
from mindspeed_perf.report.perfetto.slices import Arrow, Slices, device_and_host_slices, message_arrows
from mindspeed_perf.report.spans import describe_span
from mindspeed_perf.report.wording import printable
from mindspeed_perf.schema.layout import Rank


@dataclass
class _Track:
    """Perfetto drops a slice that partly overlaps another on its track, so a track takes only what nests."""

    tid: int
    #: Where the earlier steps' slices end. Hosts are aligned anew in each step, so the next may begin sooner.
    free_from_us: int = 0
    last_end_us: int = 0
    #: The end of each open slice, and whether others may nest in it.
    stack: list[tuple[int, bool]] = field(default_factory=list)

    def begin_step(self) -> None:
        self.free_from_us, self.stack = self.last_end_us, []

    def take(self, start_us: int, end_us: int, may_hold_others: bool) -> bool:
        """A step's slices must be offered by their starts, the longer first."""
        stack = self.stack
        while stack and stack[-1][0] <= start_us:
            stack.pop()
        if start_us < self.free_from_us or (stack and (end_us > stack[-1][0] or not stack[-1][1])):
            return False
        stack.append((end_us, may_hold_others))
        self.last_end_us = max(self.last_end_us, end_us)
        return True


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
        self._tracks: dict[tuple[int, str], list[_Track]] = {}
        self._last_tid = max(place.rank for place in run.ranks) + 1

    def step_events(self, row: int, timeline: Timeline) -> Iterator[list[str]]:
        """A rank at a time, so that memory holds no more than one step's spans."""
        device, host = device_and_host_slices(row, timeline, self._clock)
        arrows, too_early = message_arrows(timeline, device, host)
        columns, firsts = np.unique(timeline.column, return_index=True)
        parts = list(zip(columns.tolist(), np.split(np.arange(len(timeline.spans)), firsts[1:])))
        for column, own in tracked(parts, Work.WRITING_RANKS):
            place = timeline.ranks[column]
            labels = _labels(timeline, column, own)
            events = self._introduce(place)
            for slices in (device, host):
                events += self._slice_events(place, slices, own[slices.shown[own]], labels)
            yield events
        if arrows:
            yield self._arrow_events(timeline, arrows)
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

    def _slice_events(self, place: Rank, slices: Slices, own: Array, labels: dict[int, str]) -> list[str]:
        tracks = self._tracks.setdefault((place.rank, slices.title), [])
        for track in tracks:
            track.begin_step()
        own = own[np.lexsort((slices.sends[own], -slices.end_us[own], slices.start_us[own]))]
        fields = (own, slices.start_us[own], slices.end_us[own], slices.sends[own])
        events, pid = [], _pid(place)
        for span, start_us, end_us, sends in zip(*(values.tolist() for values in fields)):
            # An arrow leaves from the innermost slice, so nothing may nest in one that sends.
            for track in tracks:
                if track.take(start_us, end_us, not sends):
                    break
            else:
                self._last_tid += 1
                track = _Track(self._last_tid)
                track.take(start_us, end_us, not sends)
                tracks.append(track)
                title = slices.title + (f" (overlap {len(tracks) - 1})" if len(tracks) > 1 else "")
                events.append(_name_event("thread_name", place, track.tid, title))
            slices.tid[span] = track.tid
            events.append(
                f'{{"ph":"X","pid":{pid},"tid":{track.tid},"ts":{start_us},"dur":{end_us - start_us},'
                f"{labels[span]}}}"
            )
        self.slice_count += len(own)
        return events

    def _arrow_events(self, timeline: Timeline, arrows: list[Arrow]) -> list[str]:
        pids = np.array([_pid(place) for place in timeline.ranks])[timeline.column].tolist()
        events = []
        for source, tail, target, head in arrows:
            self.arrow_count += 1
            shared = f'"name":"message","cat":"p2p","id":{self.arrow_count}'
            # A tail attaches to the slice around it, and a head to the next slice that begins.
            tail_us, head_us = source.start_us[tail] + 0.25, target.start_us[head] - 0.25
            events += [
                f'{{"ph":"s",{shared},"pid":{pids[tail]},"tid":{source.tid[tail]},"ts":{tail_us}}}',
                f'{{"ph":"f",{shared},"pid":{pids[head]},"tid":{target.tid[head]},"ts":{head_us}}}',
            ]
        return events


def _labels(timeline: Timeline, column: int, own: Array) -> dict[int, str]:
    """For each of a rank's spans, the JSON members that its device and host slices share."""
    fields = (timeline.spans[key][own].tolist() for key in ("name", "kind", "flags", "microbatch", "chunk"))
    openings: dict[tuple[int, int, int], str] = {}
    labels = {}
    for span, name, kind, flags, microbatch, chunk in zip(own.tolist(), *fields):
        key = (name, kind, flags)
        if key not in openings:
            title, category, peers, marks = describe_span(
                timeline.names[column], timeline.ranks[column], *key
            )
            opening = f'"name":{json.dumps(title)},"cat":"{category}","args":{{"step":{timeline.step}'
            if peers:
                opening += f',"peers":"{peers}"'
            if marks:
                opening += f',"marks":"{marks}"'
            openings[key] = opening
        label = openings[key]
        if microbatch >= 0:
            label += f',"microbatch":{microbatch}'
        if chunk >= 0:
            label += f',"chunk":{chunk}'
        labels[span] = label + "}"
    return labels


def _pid(place: Rank) -> int:
    return place.rank + 1  # Perfetto keeps 0 for the kernel's idle task.


def _name_event(kind: str, place: Rank, tid: int, name: str) -> str:
    return json.dumps({"ph": "M", "name": kind, "pid": _pid(place), "tid": tid, "args": {"name": name}})
