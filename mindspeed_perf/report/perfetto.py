"""A window of steps as a Chrome JSON trace, which Perfetto opens."""

from __future__ import annotations

import gzip
import json
import math
import os
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Iterator

import numpy as np

from mindspeed_perf.analysis.progress import tracked
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.timeline import Timeline, load_timeline, rows_with_spans
from mindspeed_perf.report.files import replacing
from mindspeed_perf.report.spans import describe_span
from mindspeed_perf.report.wording import printable
from mindspeed_perf.schema.errors import UserError
from mindspeed_perf.schema.layout import Rank

_NO_SPANS = "no span detail is on disk for these steps; the oldest goes at MINDSPEED_PERF_DISK_MB"
# A damaged record must not overflow Perfetto's 64-bit nanoseconds.
_LONGEST_MS = 1e10
_ROUNDING_US = 1


@dataclass
class Written:
    steps: list[int] = field(default_factory=list)
    ranks: set[int] = field(default_factory=set)
    slices: int = 0
    arrows: int = 0
    #: What the trace lacks, in sentences.
    notes: list[str] = field(default_factory=list)


def write(
    path: str | os.PathLike[str],
    run: StepTable,
    window: tuple[float, float] = (-math.inf, math.inf),
    latest: int | None = None,
) -> Written:
    """Writes the steps in the window, warm-up and failed ones too, or only the `latest` few of them."""
    if not len(run.steps):
        raise UserError("no step has finished yet")
    run.rows(window)  # Refuses a window that lies outside the run.
    wanted = np.flatnonzero((run.steps >= window[0]) & (run.steps <= window[1]))
    # RecordedLaunch by launch, since after a restart a lower step can be the later one.
    launch_of = run.launch_of[wanted]
    rows = np.concatenate([rows_with_spans(run, wanted[launch_of == each]) for each in np.unique(launch_of)])
    if latest is not None:
        wanted = rows = rows[-latest:]
    trace = _Trace(run)
    with replacing(path) as file, ExitStack() as closing:
        put = file.write
        if os.fspath(path).endswith(".gz"):
            put = closing.enter_context(gzip.GzipFile("", "wb", compresslevel=3, fileobj=file)).write
        separator = b'{"displayTimeUnit":"ms","traceEvents":[\n'
        for row in tracked(rows.tolist(), "Writing steps"):
            for events in trace.step_events(row):
                put(separator + ",\n".join(events).encode())
                separator = b",\n"
        if not trace.written.steps:
            raise UserError(_NO_SPANS)
        put(b"\n]}\n")
    trace.note_gaps(len(wanted))
    return trace.written


class _Clock:
    """Joins the steps' timelines, each with its own zero and reference host, into one that starts at 0."""

    def __init__(self, run: StepTable) -> None:
        self._run = run
        self._launch = -1
        self._origin_s = math.nan
        self._shift_ms = np.empty(0)
        self._end_ms = 0.0

    def offset_ms(self, row: int, timeline: Timeline, first_ms: float, last_ms: float) -> float:
        """What to add to the times of a step that runs from `first_ms` to `last_ms`."""
        if math.isnan(self._origin_s):
            self._origin_s = timeline.origin_s + first_ms / 1e3
        floor_ms = 0.0
        if self._run.launch_of[row] != self._launch:
            # A new launch may be on other hosts, of which we know only that they came later.
            self._launch, floor_ms = self._run.launch_of[row], self._end_ms
            self._shift_ms = np.full(len(timeline.ranks), math.nan)
        shift_ms = timeline.begin_ms - (self._run.table["start_s"][row] - timeline.origin_s) * 1e3
        # The first rank seen before keeps its shift, so time does not jump when the reference rank has a gap.
        changes_ms = (self._shift_ms - shift_ms)[np.isfinite(self._shift_ms - shift_ms)]
        elapsed_ms = (timeline.origin_s - self._origin_s) * 1e3
        offset_ms = max(elapsed_ms + (changes_ms[0] if len(changes_ms) else 0.0), floor_ms - first_ms)
        self._shift_ms = np.where(np.isfinite(shift_ms), shift_ms + offset_ms - elapsed_ms, self._shift_ms)
        self._end_ms = max(self._end_ms, offset_ms + last_ms)
        return float(offset_ms)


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


@dataclass
class _Slices:
    """One step's spans on one clock, the device's or the host's; an entry for each span."""

    title: str
    shown: Array
    start_us: Array
    end_us: Array
    sends: Array
    tid: Array


class _Trace:
    def __init__(self, run: StepTable) -> None:
        self.written = Written()
        self._run = run
        self._clock = _Clock(run)
        self._tracks: dict[tuple[int, str], list[_Track]] = {}
        self._last_tid = max(place.rank for place in run.ranks) + 1
        self._partial_steps = 0
        self._backward_messages = 0

    def step_events(self, row: int) -> Iterator[list[str]]:
        """A rank at a time, so that memory holds no more than one step's spans."""
        timeline = load_timeline(self._run, row)
        if timeline is None:
            return
        device, host = self._slices(row, timeline)
        arrows = self._arrows(timeline, device, host)
        columns, firsts = np.unique(timeline.column, return_index=True)
        parts = list(zip(columns.tolist(), np.split(np.arange(len(timeline.spans)), firsts[1:])))
        for column, own in tracked(parts, f"Writing the ranks of step {timeline.step}"):
            place = timeline.ranks[column]
            labels = _labels(timeline, column, own)
            events = self._introduce(place)
            for slices in (device, host):
                events += self._slice_events(place, slices, own[slices.shown[own]], labels)
            yield events
        if arrows:
            yield self._arrow_events(timeline, arrows)
        self.written.steps.append(timeline.step)
        self._partial_steps += len(columns) < len(timeline.ranks)

    def note_gaps(self, wanted_steps: int) -> None:
        gaps = {
            "Steps left out for lack of span detail": wanted_steps - len(self.written.steps),
            "Steps in which some ranks have no span detail": self._partial_steps,
            "Messages with no arrow, as they seem to arrive before they are sent": self._backward_messages,
        }
        self.written.notes += [f"{what}: {count}." for what, count in gaps.items() if count]

    def _slices(self, row: int, timeline: Timeline) -> tuple[_Slices, _Slices]:
        spans = timeline.spans
        host_start_ms = timeline.begin_ms[timeline.column] + spans["host_start_ms"]
        times_ms = np.clip(
            [timeline.start_ms, timeline.end_ms, host_start_ms, host_start_ms + spans["host_ms"]],
            -_LONGEST_MS,
            _LONGEST_MS,
        )
        times_ms += self._clock.offset_ms(row, timeline, times_ms.min(), times_ms.max())
        # Whole microseconds are read back exactly, so what nests here nests in the viewer.
        times_us = np.rint(times_ms * 1e3).astype(np.int64)
        # On CPU the device's times would only repeat the host's.
        has_device = np.array([place.device.partition(":")[0] not in ("", "cpu") for place in timeline.ranks])

        def on(title: str, shown: Array, start_us: Array, end_us: Array) -> _Slices:
            unset = np.zeros(len(spans), dtype=np.int64)
            return _Slices(title, shown, start_us, np.maximum(end_us, start_us + 1), unset > 0, unset)

        return (
            on("Device", has_device[timeline.column] & ~timeline.on_host, times_us[0], times_us[1]),
            on("Host", np.ones(len(spans), dtype=bool), times_us[2], times_us[3]),
        )

    def _arrows(
        self, timeline: Timeline, device: _Slices, host: _Slices
    ) -> list[tuple[_Slices, int, _Slices, int]]:
        """From the slice that posts a send to the one in which its receive completes.

        Perfetto turns an arrow round if its head's slice began first. So where the receive was already
        waiting, the arrow goes to the slice after it, whose start is where the message arrived.
        """
        arrows = []
        messages = timeline.messages
        after_on_device, after_on_host = (_followers(timeline.column, slices) for slices in (device, host))
        for send, receive in zip(messages.send_posted.tolist(), messages.recv_done.tolist()):
            if receive < 0:
                continue
            source, target = (device if device.shown[span] else host for span in (send, receive))
            sent_us = source.start_us[send]
            if target.end_us[receive] < sent_us - _ROUNDING_US:
                self._backward_messages += 1
                continue
            head, after = receive, after_on_device if target is device else after_on_host
            while head >= 0 and target.start_us[head] <= sent_us:
                head = after[head]
            if head >= 0:
                source.sends[send] = True
                arrows.append((source, send, target, head))
        return arrows

    def _introduce(self, place: Rank) -> list[str]:
        if place.rank in self.written.ranks:
            return []
        self.written.ranks.add(place.rank)
        digits = len(str(place.world_size - 1))  # Viewers sort by name.
        host = f", {printable(place.host)}" if place.host else ""
        title = f"Rank {place.rank:0{digits}d} (stage {place.stage}{host})"
        return [_name_event("process_name", place, _pid(place), title)]

    def _slice_events(self, place: Rank, slices: _Slices, own: Array, labels: dict[int, str]) -> list[str]:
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
        self.written.slices += len(own)
        return events

    def _arrow_events(self, timeline: Timeline, arrows: list[tuple[_Slices, int, _Slices, int]]) -> list[str]:
        pids = np.array([_pid(place) for place in timeline.ranks])[timeline.column].tolist()
        events = []
        for source, send, target, head in arrows:
            self.written.arrows += 1
            shared = f'"name":"message","cat":"p2p","id":{self.written.arrows}'
            # A tail attaches to the slice around it, and a head to the next slice that begins.
            tail_us, head_us = source.start_us[send] + 0.25, target.start_us[head] - 0.25
            events += [
                f'{{"ph":"s",{shared},"pid":{pids[send]},"tid":{source.tid[send]},"ts":{tail_us}}}',
                f'{{"ph":"f",{shared},"pid":{pids[head]},"tid":{target.tid[head]},"ts":{head_us}}}',
            ]
        return events


def _followers(column: Array, slices: _Slices) -> list[int]:
    """For each span, the first of its rank's slices that begins once it has ended, or -1."""
    shown = np.flatnonzero(slices.shown)
    # Each rank's times get a range of their own, so that one search serves all ranks.
    base_us = column * (slices.end_us.max() - slices.start_us.min() + 1)
    starts_us = base_us + slices.start_us
    order = shown[np.argsort(starts_us[shown], kind="stable")]
    ends_us = np.maximum(base_us + slices.end_us - _ROUNDING_US, starts_us + 1)
    found = np.append(order, -1)[np.searchsorted(starts_us[order], ends_us)]
    return list(np.where(column[found] == column, found, -1).tolist())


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
            extras = "".join(f',"{k}":"{text}"' for k, text in (("peers", peers), ("marks", marks)) if text)
            openings[key] = (
                f'"name":{json.dumps(title)},"cat":"{category}","args":{{"step":{timeline.step}{extras}'
            )
        labels[span] = (
            openings[key]
            + (f',"microbatch":{microbatch}' if microbatch >= 0 else "")
            + (f',"chunk":{chunk}}}' if chunk >= 0 else "}")
        )
    return labels


def _pid(place: Rank) -> int:
    return place.rank + 1  # Perfetto keeps 0 for the kernel's idle task.


def _name_event(kind: str, place: Rank, tid: int, name: str) -> str:
    return json.dumps({"ph": "M", "name": kind, "pid": _pid(place), "tid": tid, "args": {"name": name}})
