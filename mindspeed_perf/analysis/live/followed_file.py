"""A step file that grows. Only its new lines are read, and only the figures of a few steps are held."""

from __future__ import annotations

import copy
import os
from typing import Iterable, Iterator

import numpy as np

from mindspeed_perf.analysis.sources.figures import (
    COLUMNS,
    Figures,
    StepLine,
    decode_step,
    evaluation_ms,
    parse_step,
    read_figures,
)
from mindspeed_perf.analysis.sources.json_text import parse
from mindspeed_perf.analysis.sources.rank_log import Array, OtherLines, RankLog
from mindspeed_perf.analysis.sources.small_step_file import SMALL_FILE_BYTES
from mindspeed_perf.analysis.sources.step_file import (
    LONGEST_LINE_BYTES,
    IndexedStepFile,
    StaleIndex,
    StepFile,
    index_end,
    index_entries,
    without_open_entries,
)
from mindspeed_perf.schema.index import IndexBuilder

#: With more, going through the index is quicker than parsing every new line.
_MOST_NEW_BYTES = 2**18
#: So many bytes before the new ones are read again, to tell a file that grew from one that was replaced.
_OVERLAP_BYTES = 192


class MustReopen(Exception):
    """The file was replaced or cut, or is too far ahead."""


class FollowedFile(IndexedStepFile):
    """Steps that are not held are read through the index, which is loaded only for a rank that needs it."""

    holds_figures = True
    numbering: tuple[range, ...]

    def __init__(self, log: RankLog, opened: StepFile, check_every_block: bool) -> None:
        """`opened` is the log's file as it was first read."""
        self.path, self.stopped_at = opened.path, opened.stopped_at
        #: Until the first table has been read from it.
        self.opened: StepFile | None = opened
        self.numbering = _as_ranges(opened.step_numbers())
        self._evaluation_ms = opened.evaluation_ms
        #: By step. None for a damaged line.
        self._rows: dict[int, Array | None] = {}
        self._timers: dict[int, dict[str, tuple[float, ...]]] = {}
        self.hold(Figures(log.figures, {}, 0))
        self._index_path, self._check_every_block = log.homes[0].index_path, check_every_block
        self._index, self._indexed_bytes = b"", 0
        self._builder: IndexBuilder | None = None
        #: Lines that were read through the index, by step: since the last `keep`, and before it.
        self._lines: dict[int, bytes] = {}
        self._earlier_lines: dict[int, bytes] = {}
        self._begin_at(opened.size, log)

    def _begin_at(self, size: int, log: RankLog) -> None:
        """A last line that was half written is read again once it is whole."""
        with open(self.path, "rb", buffering=0) as file:
            file.seek(max(0, size - _OVERLAP_BYTES))
            tail = file.read(min(size, _OVERLAP_BYTES))
            if not tail.endswith(b"\n"):
                file.seek(max(0, size - LONGEST_LINE_BYTES))
                tail = file.read(min(size, LONGEST_LINE_BYTES))
        unfinished = tail[tail.rfind(b"\n") + 1 :]
        if unfinished.strip() and parse(unfinished) is None:
            size, tail = size - len(unfinished), tail[: -len(unfinished)]
            log.damaged_lines = max(0, log.damaged_lines - 1)
        self.size, self._tail = size, tail[-_OVERLAP_BYTES:]

    def follow(self, log: RankLog) -> bool:
        """Reads the whole lines that are new into itself and its log. False if there are none."""
        with open(self.path, "rb", buffering=0) as file:
            new_bytes = os.fstat(file.fileno()).st_size - self.size
            if self.stopped_at is not None:
                new_bytes = min(new_bytes, 0)
            if not 0 <= new_bytes <= _MOST_NEW_BYTES:
                raise MustReopen
            file.seek(self.size - len(self._tail))
            content = file.read(len(self._tail) + new_bytes)
        if not content.startswith(self._tail):
            raise MustReopen
        end = content.rfind(b"\n") + 1
        if end <= len(self._tail):
            return False
        steps, others = [], OtherLines(log.names, log.groups, log.events)
        for text in content[len(self._tail) : end - 1].split(b"\n"):
            if (line := decode_step(text)) is None:
                others.add(text)
            else:
                steps.append(line)
        self.size, self._tail = self.size + end - len(self._tail), content[:end][-_OVERLAP_BYTES:]
        log.damaged_lines += others.damaged + self._add(steps)
        log.figures = self.figures(np.array(sorted(self.end_steps()), dtype=np.int64)).rows
        return True

    def _add(self, lines: list[StepLine]) -> int:
        """Returns how many were damaged."""
        ranges = list(self.numbering)
        for line in lines:
            if ranges and ranges[-1].stop == line.step:
                ranges[-1] = range(ranges[-1].start, line.step + 1)
            else:
                ranges.append(range(line.step, line.step + 1))
            self._evaluation_ms += evaluation_ms(line)
        self.numbering = tuple(ranges)
        figures = read_figures(lines)
        self.hold(figures, [line.step for line in lines])
        return figures.damaged

    def hold(self, figures: Figures, asked: Iterable[int] = ()) -> None:
        """Those of `asked` that have no figures are not looked for again."""
        self._rows.update(dict.fromkeys(asked))
        steps = figures.column("step").astype(np.int64).tolist()
        # Copies, since a row that is kept would keep all the others.
        self._rows.update(zip(steps, map(np.ndarray.copy, figures.rows)))
        self._timers.update((steps[row], timers) for row, timers in figures.timers.items())

    def keep(self, steps: set[int]) -> None:
        """Forgets the figures of the others, and the lines that nobody has asked for since the last call."""
        for step in self._rows.keys() - steps - self.end_steps():
            del self._rows[step]
            self._timers.pop(step, None)
        self._earlier_lines, self._lines, self.opened = self._lines, {}, None

    @property
    def held_steps(self) -> Array:
        return np.array(sorted(self._rows), dtype=np.int64)

    def lacking(self, steps: list[int]) -> list[int]:
        """Those that it has recorded and does not hold."""
        absent = [step for step in steps if step not in self._rows]
        return [step for step in absent if any(step in own for own in self.numbering)]

    def figures(self, steps: Array) -> Figures:
        wanted = steps.tolist()
        if lacking := self.lacking(wanted):
            self.hold(super().figures(np.array(lacking, dtype=np.int64)), lacking)
        held = [step for step in wanted if self._rows.get(step) is not None]
        rows = np.array([self._rows[step] for step in held], dtype=float).reshape(len(held), len(COLUMNS))
        timers = {row: self._timers[step] for row, step in enumerate(held) if step in self._timers}
        return Figures(rows, timers, 0)

    @property
    def step_count(self) -> int:
        return sum(map(len, self.numbering))

    @property
    def evaluation_ms(self) -> float:
        return self._evaluation_ms

    def step_numbers(self) -> Array:
        parts = [np.arange(own.start, own.stop, dtype=np.int64) for own in self.numbering]
        return np.concatenate([np.empty(0, dtype=np.int64), *parts])

    def end_steps(self) -> set[int]:
        ranges = self.numbering
        return {ranges[0][0], ranges[-1][-1], max(own[-1] for own in ranges)} if ranges else set()

    @property
    def blocks(self) -> Array:
        if self._builder is None or self._indexed_bytes < self.size:
            self._extend_index()
        return self._blocks

    def _extend_index(self) -> None:
        with open(self.path, "rb") as file:
            if self._builder is None:
                index = b""
                if self.size > SMALL_FILE_BYTES:
                    index = self._current_index(file, self._index_path, self._check_every_block)
                while index_end(index) > self.size:
                    index = index[: -index_entries(index).itemsize] if len(index_entries(index)) > 1 else b""
                self._index = without_open_entries(index)
                self._indexed_bytes = index_end(self._index)
                self._builder = IndexBuilder(self._index, self._indexed_bytes)
            file.seek(self._indexed_bytes)
            while self._indexed_bytes < self.size:
                if not (text := file.readline(self.size - self._indexed_bytes)):
                    raise StaleIndex
                self._index += self._builder.add(text, parse_step(text))
                self._indexed_bytes += len(text)
        entries = index_entries(self._index + copy.deepcopy(self._builder).finish())
        self._blocks = entries.compress(entries["steps"] > 0)

    def _texts(self, steps: Array) -> Iterator[tuple[bytes, int]]:
        wanted = steps.tolist()
        self._lines.update(
            (step, self._earlier_lines[step]) for step in wanted if step in self._earlier_lines
        )
        if unread := [step for step in wanted if step not in self._lines]:
            self._lines.update((step, text) for text, step in super()._texts(np.array(unread)))
        return ((self._lines[step], step) for step in wanted if step in self._lines)


def _as_ranges(steps: Array) -> tuple[range, ...]:
    parts = np.split(steps, np.flatnonzero(np.diff(steps) != 1) + 1)
    return tuple(range(int(part[0]), int(part[-1]) + 1) for part in parts if len(part))
