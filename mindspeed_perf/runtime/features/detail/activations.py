"""The memory that each part of a forward or a recomputation leaves allocated, by the allocator's counters."""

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


class RecomputedBytes:
    """What a forward would keep without recomputation. Each part is measured in one backward."""

    def __init__(self) -> None:
        self._backward_by_part: dict[tuple[str, int], Span] = {}
        #: The bytes allocated as the open part began, if it is being measured.
        self._before: int | None = None

    def begin_part(self, name: str, layer: int, backward: Span) -> None:
        if self._backward_by_part.setdefault((name, layer), backward) is backward:
            stats = device.current().allocator_stats()
            self._before = None if stats is None else stats.allocated_bytes

    def end_part(self, detail: Detail) -> None:
        before, self._before = self._before, None
        stats = None if before is None else device.current().allocator_stats()
        if before is not None and stats is not None:
            detail.bytes = max(0, stats.allocated_bytes - before)
