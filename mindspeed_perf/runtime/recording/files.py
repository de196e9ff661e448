"""One rank's files for one launch. Only the writer's thread comes here."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any

from mindspeed_perf.schema.files import (
    HEARTBEAT_SUFFIX,
    METRICS_COLUMNS,
    SPANS_SUFFIX,
    STEPS_SUFFIX,
    metrics_file_name,
    segment_name,
)
from mindspeed_perf.schema.spans import SPAN

_SEGMENTS_PER_CAP = 8
_LARGEST_SEGMENT_BYTES = 16 * 2**20
_to_json = json.JSONEncoder(separators=(",", ":"), default=str).encode


class _AppendOnly:
    """Unbuffered, so that a kill loses nothing written and a fork has nothing to write again."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor: int | None = None
        self.torn = False

    def write(self, data: bytes) -> None:
        if self._descriptor is None:
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        while data:
            data = data[os.write(self._descriptor, data) :]
            self.torn = bool(data)

    def write_lines(self, text: str) -> None:
        """After a write that failed halfway, start on a fresh line."""
        self.write((b"\n" if self.torn else b"") + text.encode())

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(descriptor)


class RankFiles:
    def __init__(self, folder: str, launch: str, model_name: str, cap_bytes: int) -> None:
        self._folder = folder
        self._launch = launch
        self._cap_bytes = cap_bytes
        self._segment_bytes = min(cap_bytes // _SEGMENTS_PER_CAP, _LARGEST_SEGMENT_BYTES)
        self._steps = _AppendOnly(os.path.join(folder, launch + STEPS_SUFFIX))
        self._metrics = _AppendOnly(os.path.join(folder, metrics_file_name(model_name, os.getpid())))
        self._metrics_begun = False
        self._segment: _AppendOnly | None = None
        self._segment_number = 0
        self._segment_used = 0

    def write_lines(self, *lines: dict[str, Any]) -> None:
        self._steps.write_lines("".join([_to_json(line) + "\n" for line in lines]))

    def write_spans(self, packed: bytes) -> list[int] | None:
        """Returns the segment, the first span's place in it and the count; None if they exceed the cap."""
        if not packed or len(packed) > self._cap_bytes:
            return None
        if self._segment is None or self._segment_used + len(packed) > self._segment_bytes:
            self._segment = self._next_segment(max(len(packed), self._segment_bytes))
        try:
            self._segment.write(packed)
        except OSError:
            # A torn record would shift all that follow it. An empty segment can be tried again.
            if self._segment_used or self._segment.torn:
                self._segment_used = self._cap_bytes
            raise
        first, self._segment_used = self._segment_used, self._segment_used + len(packed)
        return [self._segment_number, first // SPAN.size, len(packed) // SPAN.size]

    def _next_segment(self, room_bytes: int) -> _AppendOnly:
        if self._segment is not None:
            self._segment.close()
        os.makedirs(self._folder, exist_ok=True)
        # Names begin with the launch's time, so this order holds across restarts.
        old = sorted(
            (entry.path, entry.stat().st_size)
            for entry in os.scandir(self._folder)
            if entry.name.endswith(SPANS_SUFFIX)
        )
        excess = sum(size for _, size in old) + room_bytes - self._cap_bytes
        for path, size in old:
            if excess <= 0:
                break
            os.unlink(path)
            excess -= size
        self._segment_number += 1
        self._segment_used = 0
        return _AppendOnly(os.path.join(self._folder, segment_name(self._launch, self._segment_number)))

    def write_metrics(self, rows: list[list[Any]]) -> None:
        text = "".join(",".join(["" if cell is None else str(cell) for cell in row]) + "\r\n" for row in rows)
        if not self._metrics_begun:
            # In a container a restart often gets the same process id, and so adds to the same file.
            is_new = not os.path.exists(self._metrics.path) or not os.path.getsize(self._metrics.path)
            text = ",".join(METRICS_COLUMNS) + "\r\n" + text if is_new else text
        self._metrics.write_lines(text)
        self._metrics_begun = True

    def write_heartbeat(self, beat: dict[str, Any]) -> None:
        path = os.path.join(self._folder, self._launch + HEARTBEAT_SUFFIX)
        with open(path + ".tmp", "w", encoding="ascii") as draft:
            draft.write(_to_json(beat))
        os.replace(path + ".tmp", path)

    def close(self) -> None:
        for file in (self._steps, self._metrics, self._segment):
            if file is not None:
                file.close()
