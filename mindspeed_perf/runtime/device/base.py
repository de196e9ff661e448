"""The device interface. The base class is the CPU, which has no queue and no allocator."""

from __future__ import annotations

import re
from typing import Any, Callable, NamedTuple

from mindspeed_perf.runtime.device.errors import device_call, is_job_error

GIB = 2**30
_KEEPS_NO_FIGURES = re.compile(r"pluggable|not (yet )?support|is not define", re.IGNORECASE)


class AllocatorStats(NamedTuple):
    allocated_bytes: int
    reserved_bytes: int
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    alloc_retries: int | None = None


class SpanCalls(NamedTuple):
    """What every span asks of the device."""

    event_class: Any
    is_capturing: Callable[[], bool]
    device_index: Callable[[], int]
    #: Takes that index, and gives a value that is equal for as long as the current stream stays the same.
    stream_key: Callable[[int], object]


class Device:
    """An index of None means the current device."""

    kind = "cpu"
    #: torch's module for this backend. Hot paths call it directly; None on CPU.
    api: Any = None
    #: Whether reading an event's time first waits for the host's launch queue to empty.
    reading_drains = False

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

    def uuid(self) -> str | None:
        """The current device's, as the vendor's tools print it."""
        return None

    def synchronize(self) -> None:
        pass

    def is_capturing(self) -> bool:
        return False

    def event_limit(self) -> int | None:
        """How many events we may hold on a device whose runtime has few to give."""
        return None

    def span_calls(self) -> SpanCalls:
        raise NotImplementedError("the CPU has no events")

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

    _event_base_name: str

    def __init__(self, api: Any, extension: Any) -> None:
        self.api = api
        self._extension = extension

    def count(self) -> int:
        return int(self.api.device_count())

    def is_initialized(self) -> bool:
        return bool(self.api.is_initialized())

    def is_inherited(self) -> bool:
        return bool(getattr(self.api, "_is_in_bad_fork", bool)())

    @device_call
    def index(self) -> int | None:
        return int(self.api.current_device()) if self.is_initialized() else None

    def name(self, index: int | None = None) -> str:
        return str(self._properties(index).name)

    def uuid(self) -> str | None:
        uuid = getattr(self._properties(None), "uuid", None)  # Older releases have none.
        return None if uuid is None else str(uuid)

    @device_call
    def synchronize(self) -> None:
        self.api.synchronize()

    @device_call
    def is_capturing(self) -> bool:
        # Early torch_npu releases cannot capture, and lack the check.
        check = getattr(self.api, "is_current_stream_capturing", None)
        return check is not None and self.is_initialized() and bool(check())

    @device_call
    def span_calls(self) -> SpanCalls:
        """The C extension's own, where it has them. torch's Python around them would double a span's cost."""
        self.api.current_device()  # Starts the runtime, which the extension expects.
        prefix, extension = f"_{self.kind}_", self._extension
        event_base = getattr(extension, self._event_base_name, None)
        is_capturing = getattr(self.api, "is_current_stream_capturing", bool)
        return SpanCalls(
            event_base if event_base in getattr(self.api.Event, "__bases__", ()) else self.api.Event,
            # From the wrapper's module: the extension of a CPU build has a dummy of this name.
            getattr(is_capturing, "__globals__", {}).get(prefix + "isCurrentStreamCapturing", is_capturing),
            getattr(extension, prefix + "getDevice", self.api.current_device),
            getattr(extension, prefix + "getCurrentStream", self._stream_key),
        )

    def _stream_key(self, index: int) -> object:
        # By number: hashing an NPU stream drains the launch queue.
        return index, self.api.current_stream(index).stream_id

    def total_bytes(self, index: int | None = None) -> int | None:
        return int(self._properties(index).total_memory)

    @device_call
    def driver_free_bytes(self) -> int | None:
        return int(self.api.mem_get_info()[0]) if self.is_initialized() else None

    @device_call
    def allocator_stats(self, index: int | None = None) -> AllocatorStats | None:
        if not self.is_initialized():
            return None
        # One call: memory_allocated and its siblings each rebuild this whole dictionary.
        try:
            stats = self.api.memory_stats_as_nested_dict(self.index() if index is None else index)
        except RuntimeError as error:
            # Some allocators that are plugged in keep no figures.
            if _KEEPS_NO_FIGURES.search(str(error)) and not is_job_error(error):
                return None
            raise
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

    @device_call
    def empty_cache(self) -> None:
        self.api.empty_cache()

    @device_call
    def _properties(self, index: int | None) -> Any:
        return self.api.get_device_properties(self.api.current_device() if index is None else index)


def is_out_of_memory(error: BaseException) -> bool:
    # torch_npu raised a plain RuntimeError before it adopted torch's class.
    return isinstance(error, RuntimeError) and (
        type(error).__name__ == "OutOfMemoryError" or "out of memory" in str(error)
    )
