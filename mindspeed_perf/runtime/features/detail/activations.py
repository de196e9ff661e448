"""The memory that each part of a forward leaves allocated, from the allocator's counters on the host."""

from __future__ import annotations

from mindspeed_perf.runtime import device
from mindspeed_perf.runtime.recording.step import Detail
from mindspeed_perf.runtime.timing.span import Span


class RetainedBytes:
    """Only the first sampled forward of each chunk is measured, since reading the counters is slow."""

    def __init__(self) -> None:
        self._measured_chunks: set[int] = set()
        #: Each part of the forward that is being measured, with the bytes allocated as it began.
        self._parts: list[tuple[Detail, int]] | None = None

    def begin_forward(self, forward: Span) -> None:
        self._parts = None if forward.chunk in self._measured_chunks else []
        self._measured_chunks.add(forward.chunk)

    def begin_part(self, detail: Detail) -> None:
        if self._parts is not None:
            stats = device.current().allocator_stats()
            if stats is not None:
                self._parts.append((detail, stats.allocated_bytes))

    def end_forward(self) -> None:
        parts, self._parts = self._parts, None
        stats = device.current().allocator_stats() if parts else None
        if not parts or stats is None:
            return
        after = stats.allocated_bytes
        for detail, allocated in reversed(parts):
            before = min(allocated, after)  # What a later part freed was not retained.
            detail.bytes, after = after - before, before
