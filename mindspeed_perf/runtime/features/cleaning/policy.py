"""Decides, at each boundary of a training loop, whether cleaning is worth its cost."""

from __future__ import annotations

from mindspeed_perf.runtime import settings
from mindspeed_perf.runtime.device import GIB, Device
from mindspeed_perf.runtime.features.cleaning.cache import is_small, release_cache
from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.runtime.timing.stopwatch import Stopwatch
from mindspeed_perf.schema.spans import SpanKind

CLEAN = settings.choice("MINDSPEED_PERF_CLEAN", "auto", "always", "off")
SMALL_GIB = settings.number("MINDSPEED_PERF_CLEAN_SMALL_GIB", 8, float, 0, 65536, "GiB")
FREE_GIB = settings.number("MINDSPEED_PERF_CLEAN_FREE_GIB", 2, float, 0, 65536, "GiB")
CACHE_GIB = settings.number("MINDSPEED_PERF_CLEAN_CACHE_GIB", 0.5, float, 0, 65536, "GiB")
_LONGEST_BACK_OFF = 32
# Less than this would not hold one communicator's buffers.
_WORTHWHILE_BYTES = 32 * 2**20


class CleaningPolicy:
    def __init__(self, device: Device, guard: Guard) -> None:
        self._guard = guard
        self._device = device
        self.cleans_everywhere = CLEAN.read() == "always" or is_small(device.total_bytes(), SMALL_GIB.read())
        self._low_free_bytes = FREE_GIB.read() * GIB
        self._useful_cache_bytes = CACHE_GIB.read() * GIB
        self._back_off = 0
        self._chances_to_skip = 0
        self._watch = Stopwatch("memory-cleaning", on_device=False, essential=False, kind=SpanKind.CLEANING)

    def at_boundary(self) -> None:
        """A point that every steady step passes."""
        if self.cleans_everywhere and not self._device.is_capturing():
            self._clean(collect=False)

    def at_phase_change(self, collect: bool) -> None:
        """A point after which memory may be needed outside the allocator, as by a new communicator."""
        if self._device.is_capturing():
            return
        if self.cleans_everywhere:
            self._clean(collect)
        elif self._chances_to_skip:
            self._chances_to_skip -= 1
        elif self._under_pressure():
            helped = self._clean(collect) >= _WORTHWHILE_BYTES
            self._back_off = 0 if helped else min(2 * self._back_off or 1, _LONGEST_BACK_OFF)
            self._chances_to_skip = self._back_off

    def _under_pressure(self) -> bool:
        free_bytes = self._device.driver_free_bytes()
        if free_bytes is None or free_bytes >= self._low_free_bytes:
            return False
        stats = self._device.allocator_stats()
        return stats is not None and stats.reserved_bytes - stats.allocated_bytes >= self._useful_cache_bytes

    def _clean(self, collect: bool) -> int:
        span = self._watch.start()
        freed_bytes: int = self._watch.stop_after(span, release_cache, self._device, collect)
        self._guard.count("cleanings")
        self._guard.count("cleaning_ms", span.elapsed_ms)
        self._guard.count("freed_bytes", freed_bytes)
        return freed_bytes
