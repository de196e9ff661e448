"""The device interface. The base class is the CPU, which has no queue and no allocator."""

from __future__ import annotations

from typing import Any, NamedTuple

GIB = 2**30


class AllocatorStats(NamedTuple):
    allocated_bytes: int
    reserved_bytes: int
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    alloc_retries: int | None = None


class Device:
    """An index of None means the current device."""

    kind = "cpu"
    #: torch's module for this backend. Hot paths call it directly; None on CPU.
    api: Any = None

    def count(self) -> int:
        return 0

    def is_initialized(self) -> bool:
        return False

    def is_inherited(self) -> bool:
        """Whether this process was forked from one that used the device, and so cannot use it."""
        return False

    def index(self) -> int | None:
        """The current device, if the job has started to use one."""
        return None

    def name(self, index: int | None = None) -> str:
        return "CPU"

    def synchronize(self) -> None:
        pass

    def is_capturing(self) -> bool:
        return False

    def event_limit(self) -> int | None:
        """How many events we may hold on a device whose runtime has few to give."""
        return None

    def total_bytes(self, index: int | None = None) -> int | None:
        return None

    def driver_free_bytes(self) -> int | None:
        return None

    def allocator_stats(self, index: int | None = None) -> AllocatorStats | None:
        return None

    def has_pluggable_allocator(self) -> bool:
        return False

    def empty_cache(self) -> None:
        pass

    def release_shared(self) -> None:
        """Let go of memory that other processes have finished borrowing."""

    def pinned_scalar(self, dtype: Any) -> Any:
        """Host memory that the device can copy into without the host waiting."""
        import torch

        return torch.empty((), dtype=dtype, device="cpu", pin_memory=True)

    def ranges(self) -> Any:
        """The vendor profiler's `range_start` and `range_end`, if it has them."""
        return None

    def toolkit(self) -> dict[str, str | None]:
        """The vendor's software and its version."""
        return {}


class Accelerator(Device):
    """What torch.cuda and torch.npu spell alike."""

    def __init__(self, api: Any) -> None:
        self.api = api

    def count(self) -> int:
        return int(self.api.device_count())

    def is_initialized(self) -> bool:
        return bool(self.api.is_initialized())

    def is_inherited(self) -> bool:
        return bool(getattr(self.api, "_is_in_bad_fork", bool)())

    def index(self) -> int | None:
        return int(self.api.current_device()) if self.is_initialized() else None

    def name(self, index: int | None = None) -> str:
        return str(self._properties(index).name)

    def synchronize(self) -> None:
        self.api.synchronize()

    def is_capturing(self) -> bool:
        # Early torch_npu releases cannot capture, and lack the check.
        check = getattr(self.api, "is_current_stream_capturing", None)
        return check is not None and self.is_initialized() and bool(check())

    def total_bytes(self, index: int | None = None) -> int | None:
        return int(self._properties(index).total_memory)

    def driver_free_bytes(self) -> int | None:
        return int(self.api.mem_get_info()[0]) if self.is_initialized() else None

    def allocator_stats(self, index: int | None = None) -> AllocatorStats | None:
        if not self.is_initialized():
            return None
        # One call: memory_allocated and its siblings each rebuild this whole dictionary.
        stats = self.api.memory_stats_as_nested_dict(self.index() if index is None else index)
        if not stats:
            return None
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        return AllocatorStats(
            allocated["current"],
            reserved["current"],
            allocated["peak"],
            reserved["peak"],
            stats["num_alloc_retries"],
        )

    def has_pluggable_allocator(self) -> bool:
        backend = getattr(self.api, "get_allocator_backend", None)
        return backend is not None and backend() == "pluggable"

    def empty_cache(self) -> None:
        self.api.empty_cache()

    def _properties(self, index: int | None) -> Any:
        return self.api.get_device_properties(self.api.current_device() if index is None else index)


def is_out_of_memory(error: BaseException) -> bool:
    # torch_npu raised a plain RuntimeError before it adopted torch's class.
    return isinstance(error, RuntimeError) and (
        type(error).__name__ == "OutOfMemoryError" or "out of memory" in str(error)
    )
