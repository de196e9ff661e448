"""The times that a rank ran out of device memory."""

from __future__ import annotations

from dataclasses import dataclass

from mindspeed_perf.analysis.health.positions import is_fatal, simplified
from mindspeed_perf.analysis.sources.launches import RecordedLaunch
from mindspeed_perf.analysis.sources.records import OpenSpan


@dataclass(frozen=True)
class OutOfMemory:
    rank: int
    launch: str
    step: int | None
    open_spans: tuple[OpenSpan, ...]
    microbatches_in_flight: int
    memory: dict[str, int | None]
    requested_bytes: int | None
    is_fatal: bool

    @property
    def unused_bytes(self) -> int | None:
        """Reserved by the allocator, and in no tensor."""
        allocated, reserved = self.memory.get("allocated_bytes"), self.memory.get("reserved_bytes")
        return None if allocated is None or reserved is None else reserved - allocated


def out_of_memory_in(launch: RecordedLaunch) -> list[OutOfMemory]:
    return [
        OutOfMemory(
            rank,
            launch.name,
            event.step,
            simplified(event.open_spans),
            event.in_flight,
            event.memory,
            event.requested_bytes,
            is_fatal(event, log),
        )
        for rank, log in sorted(launch.logs.items())
        for event in log.events
        if event.type == "oom"
    ]


def deaths_in(launch: RecordedLaunch) -> list[OutOfMemory]:
    return [event for event in out_of_memory_in(launch) if event.is_fatal]
