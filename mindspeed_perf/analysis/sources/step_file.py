"""Reads chosen lines of a step file through its index, and rebuilds an index that does not fit the file."""

from __future__ import annotations

import abc
import itertools
import os
import stat
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Callable, Hashable, Iterator, TypeVar

import numpy as np
from numpy.typing import NDArray

from mindspeed_perf.analysis.sources.figures import Figures, StepLine, decode_step, parse_step, read_figures
from mindspeed_perf.analysis.sources.read_ahead import ask_for
from mindspeed_perf.analysis.sources.records import Json
from mindspeed_perf.schema.atomic_file import replacing
from mindspeed_perf.schema.index import (
    BLOCK_STEPS,
    ENTRY_FIELDS,
    INDEX_MAGIC,
    PIECE_STEPS,
    PIECES,
    IndexBuilder,
)

Line = TypeVar("Line")
LONGEST_LINE_BYTES = 4 * 2**20
MOST_LINES_WITHOUT_A_STEP = 10_000
_ENTRY = np.dtype([*((name, "<" + code) for name, code in ENTRY_FIELDS), ("checksum", "<I")])
_FIRST_PIECE = [name for name, _ in ENTRY_FIELDS].index("piece_0")
_BUFFER_BYTES = 4096
_HEADER_START = b'{"type":"run",'


class StaleIndex(Exception):
    """The step file does not hold what its index says."""


class StepFile(abc.ABC):
    """The step lines of one rank and launch."""

    path: Path
    #: How much of the file was there when it was opened.
    size: int
    #: If set, it is equal for files that have the same step numbers.
    numbering: Hashable = None
    #: Where reading ended early, at a line that is too long or after too many that are no step.
    stopped_at: int | None = None
    #: Whether `figures` answers from memory.
    holds_figures = False

    @property
    @abc.abstractmethod
    def blocks(self) -> NDArray[Any]:
        """The index's entries for blocks of steps."""

    @property
    @abc.abstractmethod
    def step_count(self) -> int: ...

    @property
    @abc.abstractmethod
    def evaluation_ms(self) -> float: ...

    @abc.abstractmethod
    def step_numbers(self) -> NDArray[Any]:
        """In the order of the lines."""

    @abc.abstractmethod
    def end_steps(self) -> set[int]:
        """The first, the last and the highest."""

    @abc.abstractmethod
    def _texts(self, steps: NDArray[Any]) -> Iterator[tuple[bytes, int]]:
        """What lies where the lines of those steps should, each with its step."""

    def lines(self, steps: NDArray[Any]) -> Iterator[Json]:
        """Every line of those steps, which must be sorted, in the order of the file."""
        return itertools.starmap(_content_of, self._texts(steps))

    def figures(self, steps: NDArray[Any]) -> Figures:
        """Of those steps, which must be sorted."""
        return read_figures(itertools.starmap(_figures_of, self._texts(steps)))

    @property
    def last_steps(self) -> NDArray[Any]:
        """Of each block."""
        return np.asarray(self.blocks["first_step"] + (self.blocks["steps"] - 1) * self.blocks["stride"])

    def _scan(
        self, file: BinaryIO, as_step: Callable[[bytes], Line | None]
    ) -> Iterator[tuple[bytes, Line | None]]:
        """Each line from here on, and its content if it is a step."""
        without_a_step = 0
        while text := file.readline(LONGEST_LINE_BYTES + 1):
            if len(text) > LONGEST_LINE_BYTES or without_a_step >= MOST_LINES_WITHOUT_A_STEP:
                self.stopped_at = file.tell() - len(text)
                return
            # A header is long, and is parsed by whoever needs it.
            line = None if text.startswith(_HEADER_START) else as_step(text)
            without_a_step = without_a_step + 1 if line is None else 0
            yield text, line

    def _extended(self, file: BinaryIO, index: bytes) -> bytes:
        builder, extended = IndexBuilder(index, index_end(index)), bytearray(index)
        file.seek(index_end(index))
        for text, line in self._scan(file, parse_step):
            extended += builder.add(text, line)
        return bytes(extended + builder.finish())


class IndexedStepFile(StepFile):
    def __init__(self, path: Path, file: BinaryIO, index_path: Path, check_every_block: bool) -> None:
        self.path = path
        entries = index_entries(self._current_index(file, index_path, check_every_block))
        self.size = int(entries["length"].sum())
        self._blocks = entries.compress(entries["steps"] > 0)
        self._others = _ranges(entries, entries["steps"] == 0)

    def _current_index(self, file: BinaryIO, index_path: Path, check_every_block: bool) -> bytes:
        size = os.fstat(file.fileno()).st_size
        stored = _stored_index(file, index_path, check_every_block)
        if index_end(stored) == size:
            return stored
        index = self._extended(file, without_open_entries(stored))
        # A running job's index is always up to a block behind, and is the recorder's to write.
        if not stored or _step_count(index) > _step_count(stored) + 2 * BLOCK_STEPS:
            with suppress(OSError), replacing(index_path) as draft:
                draft.write(index)
        return index

    @property
    def blocks(self) -> NDArray[Any]:
        return self._blocks

    @property
    def step_count(self) -> int:
        return int(self.blocks["steps"].sum())

    @property
    def evaluation_ms(self) -> float:
        return float(self.blocks["evaluate_ms"].sum())

    def end_steps(self) -> set[int]:
        last_steps = self.last_steps.tolist()
        return {int(self.blocks["first_step"][0]), last_steps[-1], max(last_steps)} if last_steps else set()

    def step_numbers(self) -> NDArray[Any]:
        counts = self.blocks["steps"].astype(np.int64)
        before = counts.cumsum() - counts
        starts = self.blocks["first_step"] - before
        if len(counts) and (self.blocks["stride"] == 1).all() and (starts == starts[0]).all():
            return np.arange(starts[0], starts[0] + counts.sum())  # No gap, as in nearly every file.
        places = np.arange(counts.sum()) - np.repeat(before, counts)
        first, stride = (np.repeat(self.blocks[name], counts) for name in ("first_step", "stride"))
        return np.asarray(first + places * stride)

    def other_lines(self) -> Iterator[bytes]:
        with open(self.path, "rb") as file:
            for offset, length in self._others:
                file.seek(offset)
                while length > 0 and (text := file.readline(min(length, LONGEST_LINE_BYTES))):
                    length -= len(text)
                    yield text

    def _texts(self, steps: NDArray[Any]) -> Iterator[tuple[bytes, int]]:
        begins = np.searchsorted(steps, self.blocks["first_step"])
        ends = np.searchsorted(steps, self.last_steps, side="right")
        chosen = np.flatnonzero(ends > begins)
        # As plain numbers, since numpy's scalars are slow to take apart.
        wanted = [
            (_Block(entry), steps[begin:end].tolist())
            for entry, begin, end in zip(self.blocks.take(chosen).tolist(), begins[chosen], ends[chosen])
        ]
        with open(self.path, "rb", _BUFFER_BYTES) as file:
            _read_ahead(file, [block.byte_range(own[0], own[-1]) for block, own in wanted])
            for block, own in wanted:
                yield from block.texts(file, own)


class _Block:
    """Where the lines of an index entry lie."""

    def __init__(self, entry: tuple[int, ...]) -> None:
        self.offset, self.length, _, self.steps, self.first_step, self.stride = entry[:_FIRST_PIECE]
        self.pieces = entry[_FIRST_PIECE : _FIRST_PIECE + PIECES]

    def byte_range(self, first: int, last: int) -> tuple[int, int]:
        """The offset and length of the pieces that hold those steps."""
        first_piece = (first - self.first_step) // self.stride // PIECE_STEPS
        next_piece = (last - self.first_step) // self.stride // PIECE_STEPS + 1
        end = self.length if next_piece * PIECE_STEPS >= self.steps else self.pieces[next_piece]
        return self.offset + self.pieces[first_piece], end - self.pieces[first_piece]

    def texts(self, file: BinaryIO, steps: list[int]) -> Iterator[tuple[bytes, int]]:
        next_place = None
        for step in steps:
            place, between = divmod(step - self.first_step, self.stride)
            if between:
                continue
            if place != next_place:
                piece, skipped = divmod(place, PIECE_STEPS)
                file.seek(self.offset + self.pieces[piece])
                for _ in range(skipped):
                    file.readline(LONGEST_LINE_BYTES)
            next_place = place + 1
            yield file.readline(LONGEST_LINE_BYTES), step


def _figures_of(text: bytes, step: int) -> StepLine:
    line = decode_step(text)
    if line is None or line.step != step:
        raise StaleIndex
    return line


def _content_of(text: bytes, step: int) -> Json:
    line = parse_step(text)
    if line is None or line["step"] != step:
        raise StaleIndex
    return line


def _read_ahead(file: BinaryIO, ranges: list[tuple[int, int]]) -> None:
    if len(ranges) > 1:
        ask_for(file.fileno(), [(offset, length + _BUFFER_BYTES) for offset, length in ranges])


def index_entries(index: bytes) -> NDArray[Any]:
    return np.frombuffer(memoryview(index)[len(INDEX_MAGIC) :], _ENTRY)


def _step_count(index: bytes) -> int:
    return int(index_entries(index)["steps"].sum())


def _ranges(entries: NDArray[Any], chosen: NDArray[Any]) -> list[tuple[int, int]]:
    return list(zip(entries["offset"][chosen].tolist(), entries["length"][chosen].tolist()))


def index_end(index: bytes) -> int:
    """The offset in the step file up to which the index reaches."""
    return int(index_entries(index)["length"].sum())


def without_open_entries(index: bytes) -> bytes:
    """The file has grown since: its last line may have been half written, and so have ended a block early."""
    for _ in range(2):
        if index and index_entries(index)[-1]["steps"] < BLOCK_STEPS:
            index = index[: -_ENTRY.itemsize] if len(index_entries(index)) > 1 else b""
    return index


def _stored_index(file: BinaryIO, path: Path, check_every_block: bool) -> bytes:
    """Its whole entries, or nothing if it is missing, damaged or made from other lines."""
    steps_stat = os.fstat(file.fileno())
    try:
        index_stat = path.stat()
        if not stat.S_ISREG(index_stat.st_mode) or index_stat.st_size > 4 * steps_stat.st_size:
            return b""
        index = path.read_bytes()
    except OSError:
        return b""
    count = (len(index) - len(INDEX_MAGIC)) // _ENTRY.itemsize
    index = index[: len(INDEX_MAGIC) + count * _ENTRY.itemsize]
    if count < 1 or not index.startswith(INDEX_MAGIC) or not _is_sound(index, steps_stat.st_size):
        return b""

    # An edit that moves any line shows in the last block. One that moves none shows in the file's time.
    entries = index_entries(index)
    edited = steps_stat.st_mtime_ns > index_stat.st_mtime_ns and index_end(index) == steps_stat.st_size
    checked = (entries["steps"] == 0) | check_every_block | edited
    blocks = np.flatnonzero(entries["steps"] > 0)
    checked[blocks[:1]] = checked[blocks[-1:]] = True
    ranges = _ranges(entries, checked)
    if not (check_every_block or edited):
        _read_ahead(file, ranges)
    for (offset, length), lines_crc in zip(ranges, entries["lines_crc"][checked].tolist()):
        if _crc(file, offset, length) != lines_crc:
            return b""
    if edited:
        with suppress(OSError):
            os.utime(path)  # It was only copied, and needs no such check again.
    return index


def _is_sound(index: bytes, file_bytes: int) -> bool:
    entries = index_entries(index)
    lengths = entries["length"]
    return bool(
        zlib.crc32(memoryview(index)[:-4]) == entries[-1]["checksum"]
        and ((lengths > 0) & (lengths <= file_bytes)).all()
        and lengths.sum() <= file_bytes
        and (entries["offset"] == lengths.cumsum() - lengths).all()
        and ((entries["steps"] <= BLOCK_STEPS) & (entries["stride"] > 0)).all()
        and (np.array([entries[f"piece_{piece}"] for piece in range(PIECES)]) < lengths).all()
    )


def _crc(file: BinaryIO, offset: int, length: int) -> int:
    file.seek(offset)
    crc = 0
    for done in range(0, length, LONGEST_LINE_BYTES):
        crc = zlib.crc32(file.read(min(length - done, LONGEST_LINE_BYTES)), crc)
    return crc
