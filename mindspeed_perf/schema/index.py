"""The index of a step file: where each block of lines lies, and its roll-up. docs/long-runs.md describes it.

It depends on the step file's bytes alone, so the recorder and a later rebuild give the same one.
"""

from __future__ import annotations

import math
import struct
import zlib
from typing import Any

from mindspeed_perf.schema.rollups import LARGEST_FIGURE, ROLLUP_FIELDS, Rollup, figure

INDEX_SUFFIX = ".steps.index"
#: A change to the entry needs another value here. Readers then rebuild the index.
INDEX_MAGIC = b"msperf-index-1\n\0"
BLOCK_STEPS = 128
#: An entry says where every 16th of its lines begins, so that a few steps can be read without the rest.
PIECE_STEPS = 16
PIECES = BLOCK_STEPS // PIECE_STEPS
#: Names and `struct` codes. An entry with no steps covers other lines: headers, names, events or damage.
ENTRY_FIELDS = (
    ("offset", "q"),
    ("length", "q"),
    ("lines_crc", "I"),
    ("steps", "I"),
    ("first_step", "q"),
    ("stride", "q"),
    *((f"piece_{piece}", "I") for piece in range(PIECES)),
    *ROLLUP_FIELDS,
)
_ENTRY = struct.Struct("<" + "".join(code for _, code in ENTRY_FIELDS))


def is_step(line: Any) -> bool:
    """Whether a parsed line is a step with a number and a start."""
    return (
        isinstance(line, dict)
        and line.get("type") == "step"
        and isinstance(line.get("step"), int)
        and abs(line["step"]) < LARGEST_FIGURE
        and not math.isnan(figure(line, "start_s"))
    )


class IndexBuilder:
    """Give it every line of the step file in order, and append whatever it returns to the index file.

    If a write to either file fails, stop: readers index the rest themselves.
    To continue an index, pass what it holds so far and the offset at which its last entry ends.
    """

    def __init__(self, index: bytes = b"", offset: int = 0) -> None:
        self._prefix = b"" if index else INDEX_MAGIC
        self._index_crc = zlib.crc32(index)
        self._offset, self._length = offset, 0
        self._begin_block()

    def _begin_block(self) -> None:
        self._offset += self._length
        self._length = self._lines_crc = self._steps = self._first_step = self._stride = 0
        self._pieces = [0] * PIECES
        self._rollup = Rollup()

    def add(self, text: bytes, line: Any) -> bytes:
        """`text` is one line as stored, with its newline, and `line` the same parsed, or None."""
        step = line["step"] if is_step(line) else None
        entry = b"" if self._continues_block(step) else self.finish()
        if step is not None:
            if self._steps == 0:
                self._first_step = step
            elif self._steps == 1:
                self._stride = step - self._first_step
            if self._steps % PIECE_STEPS == 0:
                self._pieces[self._steps // PIECE_STEPS] = self._length
            self._steps += 1
            self._rollup.add(line)
        self._length += len(text)
        self._lines_crc = zlib.crc32(text, self._lines_crc)
        return entry + self.finish() if self._steps == BLOCK_STEPS else entry

    def _continues_block(self, step: int | None) -> bool:
        """A block's step numbers rise evenly, so that a step's line is found by arithmetic."""
        if step is None or self._steps == 0:
            return step is None and self._steps == 0
        if self._steps == 1:
            return step > self._first_step
        return step == self._first_step + self._steps * self._stride

    def finish(self) -> bytes:
        """Ends the open block. Call it when the step file is closed."""
        if not self._length:
            return b""
        place = (self._offset, self._length, self._lines_crc)
        steps = (self._steps, self._first_step, self._stride or 1)
        entry = self._prefix + _ENTRY.pack(*place, *steps, *self._pieces, *self._rollup.values())
        # Each entry ends with the checksum of all that is before it in the index.
        checksum = zlib.crc32(entry, self._index_crc).to_bytes(4, "little")
        self._prefix, self._index_crc = b"", zlib.crc32(entry + checksum, self._index_crc)
        self._begin_block()
        return entry + checksum
