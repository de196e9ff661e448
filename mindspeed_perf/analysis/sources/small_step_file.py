"""A step file of few lines, read whole. A job with thousands of ranks then parses each line once."""

from __future__ import annotations

import io
from functools import cached_property
from pathlib import Path
from typing import Any, Iterator

import numpy as np
from numpy.typing import NDArray

from mindspeed_perf.analysis.sources.figures import Figures, decode_step, evaluation_ms, read_figures
from mindspeed_perf.analysis.sources.step_file import LONGEST_LINE_BYTES, StepFile, index_entries

#: Up to this size, reading every line is as quick as checking a stored index.
SMALL_FILE_BYTES = 2**16


class SmallStepFile(StepFile):
    def __init__(self, path: Path, content: bytes, other_lines: list[bytes]) -> None:
        """Adds the lines that are no step to `other_lines`."""
        self.path, self.size = path, len(content)
        lines, offset = [], 0
        self._offsets: list[int] = []
        for text, line in self._scan(io.BytesIO(content), decode_step):
            if line is None:
                other_lines.append(text)
            else:
                lines.append(line)
                self._offsets.append(offset)
            offset += len(text)
        self._steps = np.array([line.step for line in lines], dtype=np.int64)
        self._evaluation_ms = sum(map(evaluation_ms, lines))
        figures = read_figures(lines)
        # Timers would take much memory, and damage is counted among the steps that are asked for.
        self._rows = None if figures.damaged or figures.timers else figures.rows
        self.holds_figures = self._rows is not None

    @cached_property
    def blocks(self) -> NDArray[Any]:
        """Only the overview of a long run needs them."""
        with open(self.path, "rb") as file:
            entries = index_entries(self._extended(io.BytesIO(file.read(self.size)), b""))
        return np.asarray(entries[entries["steps"] > 0])

    @property
    def step_count(self) -> int:
        return len(self._steps)

    @property
    def evaluation_ms(self) -> float:
        return self._evaluation_ms

    def step_numbers(self) -> NDArray[Any]:
        return self._steps

    def end_steps(self) -> set[int]:
        steps = self._steps.tolist()
        return {steps[0], steps[-1], max(steps)} if steps else set()

    def _texts(self, steps: NDArray[Any]) -> Iterator[tuple[bytes, int]]:
        with open(self.path, "rb") as file:
            for place in np.flatnonzero(self._among(steps)):
                file.seek(self._offsets[place])
                yield file.readline(LONGEST_LINE_BYTES), int(self._steps[place])

    def figures(self, steps: NDArray[Any]) -> Figures:
        if self._rows is None:
            return super().figures(steps)
        return Figures(self._rows[self._among(steps)], {}, 0)

    def _among(self, steps: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(steps.searchsorted(self._steps, "right") > steps.searchsorted(self._steps))
