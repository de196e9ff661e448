"""A `torch.cuda` that claims one device, on which all work is finished as soon as it is queued."""

from __future__ import annotations

import collections
import contextlib
import os
import time
from types import SimpleNamespace
from typing import Any, Iterator

import torch

from mindspeed_perf.cpu_mode.callers import called_by_torch

_NAME = "CPU (mindspeed_perf CPU mode)"
# Ampere: recent enough for bf16, and too old for the kernels that have no fallback.
_CAPABILITY = (8, 0)

_INERT = (
    "_lazy_init",
    "empty_cache",
    "init",
    "ipc_collect",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_memory_stats",
    "set_device",
    "set_stream",
    "synchronize",
)
_MEMORY_READINGS = (
    "device_memory_used",
    "max_memory_allocated",
    "max_memory_reserved",
    "memory_allocated",
    "memory_reserved",
)


def redirect() -> None:
    stream = Stream()
    cpu = torch.device("cpu")
    replacements: dict[str, object] = {
        **dict.fromkeys(_INERT, _do_nothing),
        **dict.fromkeys(_MEMORY_READINGS, lambda device=None: 0),
        "is_available": _is_available,
        "device_count": _device_count,
        # Not 0, so that `device=current_device()` works wherever it is passed.
        "current_device": lambda: cpu,
        "device": _Scope,
        "stream": _Scope,
        "Event": Event,
        "Stream": Stream,
        "current_stream": lambda device=None: stream,
        "default_stream": lambda device=None: stream,
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": lambda including_emulation=True: True,
        "get_device_name": lambda device=None: _NAME,
        "get_device_capability": lambda device=None: _CAPABILITY,
        "get_device_properties": _properties,
        "memory_stats": lambda device=None: collections.defaultdict(int),
        "mem_get_info": lambda device=None: (_host_memory_bytes(), _host_memory_bytes()),
    }
    vars(torch.cuda).update(replacements)
    vars(torch.cuda.nvtx).update(
        range_push=_do_nothing, range_pop=_do_nothing, mark=_do_nothing, range=_nvtx_range
    )


class Event:
    def __init__(self, enable_timing: bool = False, *args: object, **options: object) -> None:
        self._recorded_s: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._recorded_s = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        if self._recorded_s is None or end_event._recorded_s is None:
            raise RuntimeError("elapsed_time needs two recorded events")
        return (end_event._recorded_s - self._recorded_s) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: Stream | None = None) -> None:
        """Nothing is ever pending."""

    def synchronize(self) -> None:
        """Nothing is ever pending."""


class _Scope:
    """Selects a device or a stream, of which there is only one."""

    def __init__(self, selected: object = None) -> None:
        self.selected = selected

    def __enter__(self) -> None:
        return None

    def __exit__(self, *error: object) -> None:
        return None


class Stream(_Scope):
    cuda_stream = 0

    def __init__(self, device: object = None, priority: int = 0, **options: object) -> None:
        super().__init__()
        self.device = torch.device("cpu")
        self.priority = priority

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def wait_event(self, event: Event) -> None:
        """Nothing is ever pending."""

    def wait_stream(self, stream: Stream) -> None:
        """Nothing is ever pending."""

    def synchronize(self) -> None:
        """Nothing is ever pending."""


def _is_available() -> bool:
    return not called_by_torch()


def _device_count() -> int:
    """One device for each process on this node, as launch code expects."""
    return 0 if called_by_torch() else int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _properties(device: object = None) -> SimpleNamespace:
    return SimpleNamespace(
        name=_NAME,
        major=_CAPABILITY[0],
        minor=_CAPABILITY[1],
        total_memory=_host_memory_bytes(),
        multi_processor_count=os.cpu_count() or 1,
    )


def _host_memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _do_nothing(*args: Any, **options: Any) -> None:
    return None


@contextlib.contextmanager
def _nvtx_range(*args: Any, **options: Any) -> Iterator[None]:
    yield
