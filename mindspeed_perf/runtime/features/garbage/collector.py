"""Holding Python's garbage collector, and watching memory while it is held."""

from __future__ import annotations

import gc
import sys
import time
from typing import Callable, NamedTuple

from mindspeed_perf.runtime.device import Device
from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.runtime.host_memory import HostMemory

_HOST_ALLOWANCE_BYTES = 256 * 2**20
_DEVICE_ALLOWANCE_SHARE = 0.01
_LONGEST_BACK_OFF = 4
# Python 3.12 counts a few hundred immortal objects as frozen. A real freeze takes in many thousands.
_FROZEN_BY_PYTHON = 2000


class Collection(NamedTuple):
    elapsed_ms: float
    objects: int
    #: The memory that it freed, as a share of the growth that calls for an early collection.
    allowance_freed: float


class _Growth:
    """How far one kind of memory has grown since the last collection."""

    def __init__(self, read_bytes: Callable[[], int | None], allowance_bytes: float) -> None:
        self._read_bytes = read_bytes
        self._allowance_bytes = allowance_bytes
        self._back_off = 1
        self._lowest_bytes = self._latest_bytes = read_bytes() or 0

    def measure(self) -> None:
        self._latest_bytes = self._read_bytes() or 0
        self._lowest_bytes = min(self._lowest_bytes, self._latest_bytes)

    @property
    def too_much(self) -> bool:
        return self._latest_bytes - self._lowest_bytes > self._back_off * self._allowance_bytes

    def after_collection(self) -> float:
        """Returns the share of the allowance that was freed."""
        remaining_bytes = self._read_bytes() or 0
        freed = max(0, self._latest_bytes - remaining_bytes) / self._allowance_bytes
        if self.too_much:
            self._back_off = 1 if freed >= 0.5 else min(2 * self._back_off, _LONGEST_BACK_OFF)
        self._lowest_bytes = self._latest_bytes = remaining_bytes
        return freed


class Collector:
    """Holds Python's collector from `take_over` until `give_back`."""

    def __init__(self, device: Device, guard: Guard) -> None:
        self._device = device
        self._guard = guard
        self._was_enabled = gc.isenabled()
        self._was_frozen = gc.get_freeze_count() > _FROZEN_BY_PYTHON
        self._host = HostMemory()
        self._growths: list[_Growth] = []

    def take_over(self) -> None:
        self.collect()
        # What start-up leaves is there to stay, and walking it is most of a collection's cost.
        gc.freeze()
        gc.disable()
        self._growths = [_Growth(self._host_bytes, _HOST_ALLOWANCE_BYTES)]
        total_bytes = self._device.total_bytes() if self._device.is_initialized() else None
        if total_bytes:
            self._growths.append(_Growth(self._device_bytes, _DEVICE_ALLOWANCE_SHARE * total_bytes))

    def give_back(self) -> None:
        self.let_python_collect(True)
        # Python thaws all or nothing, and what the job froze itself must stay so.
        if not self._was_frozen:
            gc.unfreeze()
        self._host.close()

    def let_python_collect(self, allowed: bool) -> None:
        if allowed and self._was_enabled:
            gc.enable()
        else:
            gc.disable()

    def memory_has_grown(self) -> bool:
        for growth in self._growths:
            growth.measure()
        return any(growth.too_much for growth in self._growths)

    def collect(self) -> Collection:
        began_s = time.perf_counter()
        objects = gc.collect()
        elapsed_ms = (time.perf_counter() - began_s) * 1e3
        self._guard.count("collections")
        self._guard.count("collection_ms", elapsed_ms)
        self._guard.count("collected_objects", objects)
        freed = [growth.after_collection() for growth in self._growths]
        return Collection(elapsed_ms, objects, max(freed, default=0.0))

    def _host_bytes(self) -> int | None:
        resident = self._host.read()
        if resident is not None:
            return resident.total_bytes - resident.shared_bytes  # Mapped datasets only grow.
        if sys.platform == "win32":
            return None
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def _device_bytes(self) -> int | None:
        stats = self._device.allocator_stats()
        return None if stats is None else stats.allocated_bytes
