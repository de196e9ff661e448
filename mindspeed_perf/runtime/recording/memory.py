"""A step's device memory. Megatron logs the allocator's peaks, so we never reset them."""

from __future__ import annotations

from mindspeed_perf.runtime.device import AllocatorStats, Device
from mindspeed_perf.schema.step_figures import Memory


class StepMemory:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._before: AllocatorStats | None = None
        self._before_is_stale = True

    def begin_step(self) -> None:
        """In a steady job, the reading at the end of one step serves as the start of the next."""
        if self._before_is_stale:
            self._before, self._before_is_stale = self._device.allocator_stats(), False

    def note_phase(self) -> None:
        """An evaluation or a checkpoint may raise the peaks, and is no part of the next step."""
        self._before_is_stale = True

    def read(self) -> Memory | None:
        before, now = self._before, self._device.allocator_stats()
        self._before = now
        if now is None:
            return None
        if before is None:
            return Memory(*now)
        return Memory(
            *now,
            _own_peak(before.peak_allocated_bytes, now.peak_allocated_bytes, now.allocated_bytes),
            _own_peak(before.peak_reserved_bytes, now.peak_reserved_bytes, now.reserved_bytes),
        )


def _own_peak(peak_before: int | None, peak: int | None, current: int) -> int | None:
    """The process's peak is also the step's if the step raised it, or ends at it."""
    if peak is None or peak_before is None:
        return None
    return peak if peak > peak_before or current == peak == peak_before else None
