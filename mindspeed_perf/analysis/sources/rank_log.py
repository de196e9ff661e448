"""One rank's files for one launch. Whatever is undamaged is kept."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterable, Sequence, Tuple

import numpy as np
from numpy.typing import NDArray

from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.sources.figures import COLUMNS as COLUMNS
from mindspeed_perf.analysis.sources.figures import Figure
from mindspeed_perf.analysis.sources.folders import FoundStepFile, original_name
from mindspeed_perf.analysis.sources.heartbeat import parse_heartbeat
from mindspeed_perf.analysis.sources.json_text import parse
from mindspeed_perf.analysis.sources.read_ahead import ask_for_file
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
from mindspeed_perf.analysis.sources.small_step_file import SMALL_FILE_BYTES, SmallStepFile
from mindspeed_perf.analysis.sources.step_file import LONGEST_LINE_BYTES, IndexedStepFile, StepFile
from mindspeed_perf.schema import stack_dumps
from mindspeed_perf.schema.details import DETAIL_FIELDS, Group
from mindspeed_perf.schema.files import (
    DETAILS_SUFFIX,
    FORMAT_VERSION,
    HEARTBEAT_SUFFIX,
    SPANS_SUFFIX,
    STEPS_SUFFIX,
    segment_name,
)
from mindspeed_perf.schema.index import INDEX_SUFFIX
from mindspeed_perf.schema.layout import Rank
from mindspeed_perf.schema.spans import SPAN_FIELDS

Array = NDArray[Any]
#: Where a step's records lie: the segment, the first record and their count, as in the step table.
Place = Tuple[float, float, float]
SPAN_DTYPE = np.dtype([(name, "<" + code) for name, code in SPAN_FIELDS])
DETAIL_DTYPE = np.dtype([(name, "<" + code) for name, code in DETAIL_FIELDS])
LARGEST_HEARTBEAT_BYTES = 2**20
_MOST_SPANS_IN_A_STEP = 2**20
_MOST_SPANS_IN_A_SEGMENT = 2**36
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
    #: For how long a reader that follows the rank has seen no beat and no new line. None at a first look.
    silent_s: float | None = None

    @property
    def place(self) -> Rank:
        return self.header.place

    @property
    def step_count(self) -> int:
        return len(self.figures) if self.file is None else self.file.step_count

    @property
    def evaluation_ms(self) -> float:
        return 0.0 if self.file is None else self.file.evaluation_ms

    def step_numbers(self) -> Array:
        return self.column("step").astype(np.int64) if self.file is None else self.file.step_numbers()

    def column(self, name: Figure) -> Array:
        return self.figures[:, COLUMNS.index(name)]

    def spans(self, segment: float, first: float, count: float) -> Array | None:
        """One step's spans; None if they have been rotated away or are torn."""
        (records,) = self.span_records([(segment, first, count)])
        spans = np.frombuffer(records, SPAN_DTYPE)
        return spans[are_sound(spans)] if records else None

    def span_records(self, places: Sequence[Place]) -> list[bytes]:
        """For each of several steps, its spans as stored, unsound ones too. Empty where `spans` is None."""
        return self._records(SPANS_SUFFIX, SPAN_DTYPE.itemsize, places)

    def ask_for_spans(self, places: Sequence[Place]) -> None:
        for segment, ranges in _ranges_by_segment(places, SPAN_DTYPE.itemsize).items():
            for path in self.files_named(segment_name("", segment))[:1]:
                ask_for_file(path, ranges.values())

    def details(self, segment: float, first: float, count: float) -> Array | None:
        """One step's detail spans, all of them, since they name their parents by position."""
        (records,) = self._records(DETAILS_SUFFIX, DETAIL_DTYPE.itemsize, [(segment, first, count)])
        return np.frombuffer(records, DETAIL_DTYPE) if records else None

    def _records(self, suffix: str, record_bytes: int, places: Sequence[Place]) -> list[bytes]:
        found = [b""] * len(places)
        for segment, ranges in _ranges_by_segment(places, record_bytes).items():
            for path in self.files_named(segment_name("", segment, suffix)):
                with suppress(OSError), open(path, "rb", buffering=0) as file:
                    for index, (offset, length) in ranges.items():
                        if not found[index]:
                            file.seek(offset)
                            records = file.read(length)
                            found[index] = records if len(records) == length else b""
        return found

    def files_named(self, ending: str) -> list[str]:
        """Every copy of the launch's file with that ending."""
        return [
            path
            for home in self.homes
            for launch in dict.fromkeys((home.launch, original_name(self.header.launch)))
            for path in home.listing.get(launch + ending, ())
        ]


def are_sound(spans: Array) -> Array:
    start_ms, length_ms = spans["host_start_ms"], spans["host_ms"]
    return np.asarray(np.isfinite(start_ms) & np.isfinite(length_ms) & (length_ms >= 0))


def _ranges_by_segment(places: Sequence[Place], record_bytes: int) -> dict[int, dict[int, tuple[int, int]]]:
    """By segment and index in `places`: an offset and a length. Absurd places are left out."""
    ranges: dict[int, dict[int, tuple[int, int]]] = {}
    for index, (segment, first, count) in enumerate(places):
        if segment >= 0 and 0 <= first < _MOST_SPANS_IN_A_SEGMENT and 1 <= count <= _MOST_SPANS_IN_A_STEP:
            ranges.setdefault(int(segment), {})[index] = int(first) * record_bytes, int(count) * record_bytes
    return ranges


def ask_for_rank_log(found: FoundStepFile) -> None:
    """For what `read_rank_log` reads first."""
    for suffix in (STEPS_SUFFIX, INDEX_SUFFIX, HEARTBEAT_SUFFIX):
        for path in found.listing.get(found.launch + suffix, ())[:1]:
            ask_for_file(path, [(0, SMALL_FILE_BYTES)])


def _open_step_file(found: FoundStepFile, check_every_block: bool) -> tuple[StepFile, Iterable[bytes]]:
    """With its lines that are no step."""
    with open(found.path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size <= SMALL_FILE_BYTES:
            other_lines: list[bytes] = []
            return SmallStepFile(found.path, file.read(size), other_lines), other_lines
        indexed = IndexedStepFile(found.path, file, found.index_path, check_every_block)
        return indexed, indexed.other_lines()


@dataclass
class OtherLines:
    """Gathers what the lines that are no step say."""

    names: list[str]
    groups: list[Group]
    events: list[Event]
    header: Json | None = None
    damaged: int = 0

    def add(self, text: bytes) -> None:
        line = parse(text)
        try:
            if line["type"] == "run":
                self.header = _checked(line)
            elif line["type"] == "names":
                _number_from(line["first"], self.names, [str(name) for name in line["names"]], "?")
            elif line["type"] == "groups":
                groups = [parse_group(group) for group in line["groups"]]
                _number_from(line["first"], self.groups, groups, parse_group({}))
            elif line["type"] == "step":
                self.damaged += 1  # The index found no number or no start in it.
            else:
                self.events.append(parse_event(line))
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
            self.damaged += bool(text.strip())


def read_rank_log(found: FoundStepFile, check_every_block: bool, neighbour: Header | None) -> RankLog:
    file, other_lines = _open_step_file(found, check_every_block)
    lines = OtherLines([], [], [])
    for text in other_lines:
        lines.add(text)
    if lines.header is None:
        too_long = (
            f", in lines of up to {LONGEST_LINE_BYTES >> 20} MiB" if file.stopped_at is not None else ""
        )
        raise UnreadableLog(f"it has no readable header{too_long}")

    figures = file.figures(np.array(sorted(file.end_steps()), dtype=np.int64)).rows
    header = parse_header(lines.header, neighbour)
    log = RankLog(
        found.path,
        header,
        lines.names,
        figures,
        lines.events,
        None,
        file,
        lines.groups,
        [found],
        lines.damaged,
    )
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


def read_heartbeat(log: RankLog, reads: int = _HEARTBEAT_READS) -> Heartbeat | None:
    beats = []
    for path in log.files_named(HEARTBEAT_SUFFIX):
        try:
            if os.path.getsize(path) <= LARGEST_HEARTBEAT_BYTES:
                beats.append(_read_whole_beat(path, reads))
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


def _read_whole_beat(path: str, reads: int) -> Heartbeat | None:
    """The recorder overwrites it in place, so a read can see parts of two."""
    for left in reversed(range(reads)):
        with open(path, "rb", buffering=0) as file:
            beat, written_s = parse(file.readall()), os.fstat(file.fileno()).st_mtime
        if isinstance(beat, dict) and beat.get("beat") == beat.get("beat_end"):
            return parse_heartbeat(beat, written_s)
        if left and time.time() - written_s < _LIVE_HEARTBEAT_S:
            time.sleep(_HEARTBEAT_RETRY_S)
    return None
