"""Reads chosen lines of a step file through its index, and rebuilds an index that does not fit the file."""

from __future__ import annotations

import json
import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Iterator

import numpy as np
from numpy.typing import NDArray

from mindspeed_perf.analysis.sources.figures import Figures, read_figures
from mindspeed_perf.analysis.sources.records import Json
from mindspeed_perf.schema.atomic_file import replacing
from mindspeed_perf.schema.index import (
    BLOCK_STEPS,
    ENTRY_FIELDS,
    INDEX_MAGIC,
    PIECE_STEPS,
    PIECES,
    IndexBuilder,
    is_step,
)

LONGEST_LINE_BYTES = 4 * 2**20
MOST_LINES_WITHOUT_A_STEP = 10_000
#: A smaller step file is indexed anew whenever it is opened, which is as quick as checking a stored index.
SMALL_FILE_BYTES = 2**16
_ENTRY = np.dtype([*((name, "<" + code) for name, code in ENTRY_FIELDS), ("checksum", "<I")])
_BUFFER_BYTES = 4096
_HEADER_START = b'{"type":"run",'


class StaleIndex(Exception):
    """The step file does not hold what its index says."""


def parse(text: bytes) -> Any:
    """None if it is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


class StepFile:
    def __init__(self, path: Path, index_path: Path, check_every_block: bool = False) -> None:
        self.path = path
        #: Where reading ended early, at a line that is too long or after too many that are no step.
        self.stopped_at: int | None = None
        # Of a small file, so that a job with thousands of ranks and few steps parses each line once.
        self._every_step: Figures | None = None
        with open(path, "rb") as file:
            entries = _entries(self._current_index(file, index_path, check_every_block))
        #: The index's entries for blocks of steps.
        self.blocks = entries[entries["steps"] > 0]
        self._others = entries[entries["steps"] == 0][["offset", "length"]].tolist()

    def _current_index(self, file: BinaryIO, index_path: Path, check_every_block: bool) -> bytes:
        size = os.fstat(file.fileno()).st_size
        if size <= SMALL_FILE_BYTES:
            lines: list[Json] = []
            index = self._extended(file, b"", lines)
            figures = read_figures(lines)
            self._every_step = None if figures.damaged or figures.timers else figures
            return index
        stored = _stored_index(file, index_path, check_every_block)
        if _end(stored) == size:
            return stored
        index = self._extended(file, _without_open_entries(stored))
        # A running job's index is always up to a block behind, and is the recorder's to write.
        if not stored or _entries(index)["steps"].sum() > _entries(stored)["steps"].sum() + 2 * BLOCK_STEPS:
            with suppress(OSError), replacing(index_path) as draft:
                draft.write(index)
        return index

    def _extended(self, file: BinaryIO, index: bytes, step_lines: list[Json] | None = None) -> bytes:
        builder, extended, without_a_step = IndexBuilder(index, _end(index)), bytearray(index), 0
        file.seek(_end(index))
        while text := file.readline(LONGEST_LINE_BYTES + 1):
            if len(text) > LONGEST_LINE_BYTES or without_a_step >= MOST_LINES_WITHOUT_A_STEP:
                self.stopped_at = file.tell() - len(text)
                break
            # A header is long, and the index needs nothing from it.
            line = {} if text.startswith(_HEADER_START) else parse(text)
            without_a_step = 0 if is_step(line) else without_a_step + 1
            if step_lines is not None and not without_a_step:
                step_lines.append(line)
            extended += builder.add(text, line)
        return bytes(extended + builder.finish())

    @property
    def step_count(self) -> int:
        return int(self.blocks["steps"].sum())

    @property
    def last_steps(self) -> NDArray[Any]:
        """Of each block."""
        return np.asarray(self.blocks["first_step"] + (self.blocks["steps"] - 1) * self.blocks["stride"])

    def step_numbers(self) -> NDArray[Any]:
        """In the order of the lines."""
        counts = self.blocks["steps"].astype(np.int64)
        places = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        first, stride = (np.repeat(self.blocks[name], counts) for name in ("first_step", "stride"))
        return np.asarray(first + places * stride)

    def other_lines(self) -> Iterator[bytes]:
        with open(self.path, "rb") as file:
            for offset, length in self._others:
                file.seek(offset)
                while length > 0 and (text := file.readline(min(length, LONGEST_LINE_BYTES))):
                    length -= len(text)
                    yield text

    def figures(self, steps: NDArray[Any]) -> Figures:
        """Of those steps, which must be sorted."""
        if self._every_step is None:
            return read_figures(self.lines(steps))
        numbers = self._every_step.column("step")
        wanted = steps.searchsorted(numbers, "right") > steps.searchsorted(numbers)
        return Figures(self._every_step.rows[wanted], {}, 0)

    def lines(self, steps: NDArray[Any]) -> Iterator[Json]:
        """Every line of those steps, which must be sorted, in the order of the file."""
        begins = np.searchsorted(steps, self.blocks["first_step"])
        ends = np.searchsorted(steps, self.last_steps, side="right")
        wanted = [
            (self.blocks[number], steps[begins[number] : ends[number]].tolist())
            for number in np.flatnonzero(ends > begins)
        ]
        with open(self.path, "rb", _BUFFER_BYTES) as file:
            _read_ahead(file, [_byte_range(block, own[0], own[-1]) for block, own in wanted])
            for block, own in wanted:
                yield from _block_lines(file, block, own)


def _byte_range(block: Any, first: int, last: int) -> tuple[int, int]:
    """The offset and length of the pieces that hold those steps."""
    first_piece, last_piece = (
        (step - int(block["first_step"])) // int(block["stride"]) // PIECE_STEPS for step in (first, last)
    )
    is_final = (last_piece + 1) * PIECE_STEPS >= block["steps"]
    begin, end = (
        int(block[f"piece_{first_piece}"]),
        int(block["length" if is_final else f"piece_{last_piece + 1}"]),
    )
    return int(block["offset"]) + begin, end - begin


def _read_ahead(file: BinaryIO, ranges: list[tuple[int, int]]) -> None:
    """Asks for scattered ranges all at once. Waiting for each in turn would take most of the time."""
    if len(ranges) > 1 and hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            for offset, length in ranges:
                os.posix_fadvise(file.fileno(), offset, length + _BUFFER_BYTES, os.POSIX_FADV_WILLNEED)


def _block_lines(file: BinaryIO, block: Any, steps: list[int]) -> Iterator[Json]:
    offset, first_step, stride = int(block["offset"]), int(block["first_step"]), int(block["stride"])
    next_place = None
    for step in steps:
        place, between = divmod(step - first_step, stride)
        if between:
            continue
        if place != next_place:
            piece, skipped = divmod(place, PIECE_STEPS)
            file.seek(offset + int(block[f"piece_{piece}"]))
            for _ in range(skipped):
                file.readline(LONGEST_LINE_BYTES)
        line, next_place = parse(file.readline(LONGEST_LINE_BYTES)), place + 1
        if not is_step(line) or line["step"] != step:
            raise StaleIndex
        yield line


def _entries(index: bytes) -> NDArray[Any]:
    return np.frombuffer(memoryview(index)[len(INDEX_MAGIC) :], _ENTRY)


def _end(index: bytes) -> int:
    """The offset in the step file up to which the index reaches."""
    return int(_entries(index)["length"].sum())


def _without_open_entries(index: bytes) -> bytes:
    """The file has grown since: its last line may have been half written, and so have ended a block early."""
    for _ in range(2):
        if index and _entries(index)[-1]["steps"] < BLOCK_STEPS:
            index = index[: -_ENTRY.itemsize] if len(_entries(index)) > 1 else b""
    return index


def _stored_index(file: BinaryIO, path: Path, check_every_block: bool) -> bytes:
    """Its whole entries, or nothing if it is missing, damaged or made from other lines."""
    steps_stat = os.fstat(file.fileno())
    try:
        index_stat = path.stat()
        if not path.is_file() or index_stat.st_size > 4 * steps_stat.st_size:
            return b""
        index = path.read_bytes()
    except OSError:
        return b""
    count = (len(index) - len(INDEX_MAGIC)) // _ENTRY.itemsize
    index = index[: len(INDEX_MAGIC) + count * _ENTRY.itemsize]
    if count < 1 or not index.startswith(INDEX_MAGIC) or not _is_sound(index, steps_stat.st_size):
        return b""

    # An edit that moves any line shows in the last block. One that moves none shows in the file's time.
    entries = _entries(index)
    edited = steps_stat.st_mtime_ns > index_stat.st_mtime_ns and _end(index) == steps_stat.st_size
    checked = (entries["steps"] == 0) | check_every_block | edited
    blocks = np.flatnonzero(entries["steps"] > 0)
    checked[blocks[:1]] = checked[blocks[-1:]] = True
    if not (check_every_block or edited):
        _read_ahead(file, entries[checked][["offset", "length"]].tolist())
    for offset, length, lines_crc in entries[checked][["offset", "length", "lines_crc"]].tolist():
        if _crc(file, offset, length) != lines_crc:
            return b""
    if edited:
        with suppress(OSError):
            os.utime(path)  # It was only copied, and needs no such check again.
    return index


def _is_sound(index: bytes, file_bytes: int) -> bool:
    entries = _entries(index)
    lengths = entries["length"]
    return bool(
        zlib.crc32(memoryview(index)[:-4]) == entries[-1]["checksum"]
        and ((lengths > 0) & (lengths <= file_bytes)).all()
        and lengths.sum() <= file_bytes
        and (entries["offset"] == lengths.cumsum() - lengths).all()
        and ((entries["steps"] <= BLOCK_STEPS) & (entries["stride"] > 0)).all()
        and all((entries[f"piece_{piece}"] < lengths).all() for piece in range(PIECES))
    )


def _crc(file: BinaryIO, offset: int, length: int) -> int:
    file.seek(offset)
    crc = 0
    for done in range(0, length, LONGEST_LINE_BYTES):
        crc = zlib.crc32(file.read(min(length - done, LONGEST_LINE_BYTES)), crc)
    return crc
