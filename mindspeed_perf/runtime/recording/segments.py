"""A rank's span and detail files, which rotate together under one cap."""

from __future__ import annotations

import contextlib
import os

from mindspeed_perf.runtime.recording.files import appending, create, write_all
from mindspeed_perf.schema.details import DETAIL
from mindspeed_perf.schema.files import DETAILS_SUFFIX, SPANS_SUFFIX, segment_name
from mindspeed_perf.schema.spans import SPAN

_SEGMENTS_PER_CAP = 8
_LARGEST_SEGMENT_BYTES = 16 * 2**20
_RECORD_BYTES = {SPANS_SUFFIX: SPAN.size, DETAILS_SUFFIX: DETAIL.size}


class Segments:
    def __init__(self, folder: str, launch: str, cap_bytes: int) -> None:
        self._folder = folder
        self._launch = launch
        self._cap_bytes = cap_bytes
        self._segment_bytes = min(cap_bytes // _SEGMENTS_PER_CAP, _LARGEST_SEGMENT_BYTES)
        self._number = 0
        self._room_bytes = 0
        #: The kinds of file that each segment has: those that the launch has needed so far.
        self._suffixes = {SPANS_SUFFIX}

    def write(self, spans: bytes, details: bytes) -> tuple[list[int] | None, list[int] | None]:
        """For each: the segment, the first record's place in it and the count. None if it is not kept."""
        if len(spans) > self._cap_bytes:
            return None, None
        if len(spans) + len(details) > self._cap_bytes:
            details = b""
        size = len(spans) + len(details)
        if size > self._room_bytes:
            self._rotate(size)
        try:
            return self._append_both(spans, details)
        except FileNotFoundError:
            self._rotate(size)
            return self._append_both(spans, details)

    def _append_both(self, spans: bytes, details: bytes) -> tuple[list[int] | None, list[int] | None]:
        if details and DETAILS_SUFFIX not in self._suffixes:
            create(self._path(DETAILS_SUFFIX))
            self._suffixes.add(DETAILS_SUFFIX)
        return self._append(SPANS_SUFFIX, spans), self._append(DETAILS_SUFFIX, details)

    def _append(self, suffix: str, records: bytes) -> list[int] | None:
        if not records:
            return None
        record_bytes = _RECORD_BYTES[suffix]
        with appending(self._path(suffix)) as (descriptor, size):
            try:
                if size % record_bytes:  # A torn record would shift all that follow it.
                    size -= size % record_bytes
                    os.ftruncate(descriptor, size)
                write_all(descriptor, records)
            except OSError:
                with contextlib.suppress(OSError):
                    os.ftruncate(descriptor, size)
                raise
        self._room_bytes -= len(records)
        return [self._number, size // record_bytes, len(records) // record_bytes]

    def _rotate(self, needed_bytes: int) -> None:
        room_bytes = max(needed_bytes, self._segment_bytes)
        os.makedirs(self._folder, exist_ok=True)
        # Names begin with the launch's time, so this order holds across restarts.
        old = sorted(
            (entry.path, entry.stat().st_size)
            for entry in os.scandir(self._folder)
            if entry.name.endswith(tuple(_RECORD_BYTES))
        )
        excess = sum(size for _, size in old) + room_bytes - self._cap_bytes
        for path, size in old:
            if excess <= 0:
                break
            os.unlink(path)
            excess -= size
        self._number, self._room_bytes = self._number + 1, 0
        for suffix in self._suffixes:
            create(self._path(suffix))
        self._room_bytes = room_bytes

    def _path(self, suffix: str) -> str:
        return os.path.join(self._folder, segment_name(self._launch, self._number, suffix))
