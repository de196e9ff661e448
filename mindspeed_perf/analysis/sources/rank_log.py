"""One rank's files for one launch. Whatever is undamaged is kept."""

from __future__ import annotations

import dataclasses
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.sources.figures import COLUMNS as COLUMNS
from mindspeed_perf.analysis.sources.folders import FoundStepFile, original_name
from mindspeed_perf.analysis.sources.heartbeat import parse_heartbeat
from mindspeed_perf.analysis.sources.records import (
    LARGEST_WORLD,
    Event,
    Header,
    Heartbeat,
    Json,
    parse_event,
    parse_group,
    parse_header,
)
from mindspeed_perf.analysis.sources.run_notes import FileCutOff, OversizedHeartbeat
from mindspeed_perf.analysis.sources.step_file import LONGEST_LINE_BYTES, StepFile, parse
from mindspeed_perf.schema import stack_dumps
from mindspeed_perf.schema.details import DETAIL_FIELDS, Group
from mindspeed_perf.schema.files import (
    DETAILS_SUFFIX,
    FORMAT_VERSION,
    HEARTBEAT_SUFFIX,
    SPANS_SUFFIX,
    segment_name,
)
from mindspeed_perf.schema.layout import Rank
from mindspeed_perf.schema.spans import SPAN_FIELDS

Array = NDArray[Any]
SPAN_DTYPE = np.dtype([(name, "<" + code) for name, code in SPAN_FIELDS])
DETAIL_DTYPE = np.dtype([(name, "<" + code) for name, code in DETAIL_FIELDS])
LARGEST_HEARTBEAT_BYTES = 2**20
_MOST_SPANS_IN_A_STEP = 2**20
_MOST_NAMES = 2**16
_HEARTBEAT_READS, _HEARTBEAT_RETRY_S, _LIVE_HEARTBEAT_S = 5, 0.005, 60


class UnreadableLog(Exception):
    """The file holds no header that this release understands."""


@dataclass
class RankLog:
    path: Path
    header: Header
    names: list[str]
    #: A column for each of COLUMNS. Of a recorded rank, only its first, last and highest step have a row.
    figures: Array
    events: list[Event]
    heartbeat: Heartbeat | None
    #: None for a rank of a public trace.
    file: StepFile | None = None
    #: The process groups that detail spans count in.
    groups: list[Group] = field(default_factory=list)
    #: Where to look for its segments: beside its step file, and beside any copy of that.
    homes: list[FoundStepFile] = field(default_factory=list)
    damaged_lines: int = 0
    notes: list[Note] = field(default_factory=list)

    @property
    def place(self) -> Rank:
        return self.header.place

    @property
    def step_count(self) -> int:
        return len(self.figures) if self.file is None else self.file.step_count

    @property
    def evaluation_ms(self) -> float:
        return 0.0 if self.file is None else float(self.file.blocks["evaluate_ms"].sum())

    def step_numbers(self) -> Array:
        return self.column("step").astype(np.int64) if self.file is None else self.file.step_numbers()

    def column(self, name: str) -> Array:
        return self.figures[:, COLUMNS.index(name)]

    def spans(self, segment: float, first: float, count: float) -> Array | None:
        """One step's spans; None if they have been rotated away or are torn."""
        spans = self._records(SPANS_SUFFIX, SPAN_DTYPE, segment, first, count)
        if spans is None:
            return None
        start_ms, length_ms = spans["host_start_ms"], spans["host_ms"]
        sound = np.isfinite(start_ms) & np.isfinite(length_ms) & (length_ms >= 0)
        return spans if sound.all() else np.asarray(spans[sound])

    def details(self, segment: float, first: float, count: float) -> Array | None:
        """One step's detail spans, all of them, since they name their parents by position."""
        return self._records(DETAILS_SUFFIX, DETAIL_DTYPE, segment, first, count)

    def _records(self, suffix: str, dtype: Any, segment: float, first: float, count: float) -> Array | None:
        if not (segment >= 0 and first >= 0 and 0 < count <= _MOST_SPANS_IN_A_STEP):
            return None
        for path in self.files_named(segment_name("", int(segment), suffix)):
            try:
                with open(path, "rb", buffering=0) as file:
                    file.seek(int(first) * dtype.itemsize)
                    records = file.read(int(count) * dtype.itemsize)
            except (OSError, OverflowError):
                continue
            if len(records) == int(count) * dtype.itemsize:
                return np.frombuffer(records, dtype)
        return None

    def files_named(self, ending: str) -> list[str]:
        """Every copy of the launch's file with that ending."""
        return [
            path
            for home in self.homes
            for launch in dict.fromkeys((home.launch, original_name(self.header.launch)))
            for path in home.listing.get(launch + ending, ())
        ]


def read_rank_log(found: FoundStepFile, check_every_block: bool, neighbour: Header | None) -> RankLog:
    file = StepFile(found.path, found.index_path, check_every_block)
    header_line: Json | None = None
    names: list[str] = []
    groups: list[Group] = []
    events, damaged = [], 0
    for text in file.other_lines():
        line = parse(text)
        try:
            if line["type"] == "run":
                header_line = _checked(line)
            elif line["type"] == "names":
                _number_from(line["first"], names, [str(name) for name in line["names"]], "?")
            elif line["type"] == "groups":
                _number_from(
                    line["first"], groups, [parse_group(group) for group in line["groups"]], parse_group({})
                )
            elif line["type"] == "step":
                damaged += 1  # The index found no number or no start in it.
            else:
                events.append(parse_event(line))
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
            damaged += bool(text.strip())
    if header_line is None:
        too_long = (
            f", in lines of up to {LONGEST_LINE_BYTES >> 20} MiB" if file.stopped_at is not None else ""
        )
        raise UnreadableLog(f"it has no readable header{too_long}")

    last_steps = file.last_steps.tolist()
    ends = {*file.blocks["first_step"][:1].tolist(), *last_steps[-1:], *sorted(last_steps)[-1:]}
    figures = file.figures(np.array(sorted(ends), dtype=np.int64)).rows
    header = _sharing(parse_header(header_line), neighbour)
    log = RankLog(found.path, header, names, figures, events, None, file, groups, [found], damaged)
    if file.stopped_at is not None:
        log.notes.append(FileCutOff(found.path, file.stopped_at))
    log.heartbeat = read_heartbeat(log)
    return log


def _checked(header: Json) -> Json:
    if header["format"] > FORMAT_VERSION:
        raise UnreadableLog(
            f"it has format {header['format']}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade mindspeed-perf"
        )
    if not (isinstance(header["rank"], int) and 0 <= header["rank"] < LARGEST_WORLD):
        raise ValueError("rank")
    return header


def _number_from(first: Any, numbered: list[Any], new: list[Any], unknown: Any) -> None:
    first = min(int(first), _MOST_NAMES)
    numbered[first:] = [unknown] * (first - len(numbered)) + new


def _sharing(header: Header, neighbour: Header | None) -> Header:
    """Ten thousand ranks must not hold ten thousand copies of several hundred arguments."""
    if neighbour is None or (header.arguments, header.accepts) != (neighbour.arguments, neighbour.accepts):
        return header
    return dataclasses.replace(header, arguments=neighbour.arguments, accepts=neighbour.accepts)


def read_heartbeat(log: RankLog) -> Heartbeat | None:
    beats = []
    for path in log.files_named(HEARTBEAT_SUFFIX):
        try:
            if os.path.getsize(path) <= LARGEST_HEARTBEAT_BYTES:
                beats.append(_read_whole_beat(path))
            elif OversizedHeartbeat(Path(path)) not in log.notes:
                log.notes.append(OversizedHeartbeat(Path(path)))
        except OSError:
            continue
    return latest_heartbeat(beats)


def read_stack_dumps(log: RankLog, thread: int | None) -> stack_dumps.StackDumps:
    texts = [""]
    for path in log.files_named(stack_dumps.STACKS_SUFFIX):
        with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
            texts.append(file.read(LARGEST_HEARTBEAT_BYTES))
    return stack_dumps.parse(max(texts, key=len), thread)


def latest_heartbeat(beats: list[Heartbeat | None]) -> Heartbeat | None:
    return max(filter(None, beats), key=lambda beat: beat.time_s or 0.0, default=None)


def _read_whole_beat(path: str) -> Heartbeat | None:
    """The recorder overwrites it in place, so a read can see parts of two."""
    for _ in range(_HEARTBEAT_READS):
        beat = parse(Path(path).read_bytes())
        if isinstance(beat, dict) and beat.get("beat") == beat.get("beat_end"):
            return parse_heartbeat(beat, os.path.getmtime(path))
        if time.time() - os.path.getmtime(path) < _LIVE_HEARTBEAT_S:
            time.sleep(_HEARTBEAT_RETRY_S)
    return None
