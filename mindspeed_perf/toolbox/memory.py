"""The memory functions that users call."""

from __future__ import annotations

import gc
from typing import Any, Iterable

from mindspeed_perf.runtime import device as devices
from mindspeed_perf.runtime.device import GIB
from mindspeed_perf.runtime.features.cleaning.cache import is_small, release_cache


def detect_available_gpus() -> list[int]:
    """The indices of the accelerators, GPU or NPU."""
    return list(range(devices.current().count()))


def monitor_gpu_memory(gpu_ids: Iterable[Any] | int | str | None = None) -> dict[int, dict[str, float]]:
    """Print and return `total_gib`, `allocated_gib` and `reserved_gib` by device index."""
    if gpu_ids is None:
        gpu_ids = detect_available_gpus()
    named = list(gpu_ids) if isinstance(gpu_ids, Iterable) and not isinstance(gpu_ids, str) else [gpu_ids]
    if not named:
        print("No accelerator to report on.")
    readings = {}
    for name in named:
        backend, index = devices.resolve(name)
        total_bytes = backend.total_bytes(index)
        if total_bytes is None:
            print(f"Device {name}: not available")
            continue
        index = (backend.index() or 0) if index is None else index
        # An allocator that has not started holds nothing.
        stats = backend.allocator_stats(index) or devices.AllocatorStats(0, 0)
        readings[index] = reading = {
            "total_gib": total_bytes / GIB,
            "allocated_gib": stats.allocated_bytes / GIB,
            "reserved_gib": stats.reserved_bytes / GIB,
        }
        figures = ", ".join(f"{key[:-4]} {value:.2f} GiB" for key, value in reading.items())
        print(f"{backend.kind}:{index}: {figures}")
    return readings


def get_vram(device: Any) -> float | None:
    """Total memory in GiB; None for a device that is absent or has none of its own."""
    backend, index = devices.resolve(device)
    total_bytes = backend.total_bytes(index)
    return None if total_bytes is None else total_bytes / GIB


def clean_memory(device: Any = "cuda") -> int:
    """Collect garbage, release the device's cache, and return the bytes freed."""
    backend, index = devices.resolve(device)
    if backend.is_capturing():
        gc.collect()
        return 0
    return release_cache(backend, collect=True, index=index, shared=True)


def clean_vram(device: Any, vram_threshold: float = 8) -> int:
    """`clean_memory`, only on a device of at most `vram_threshold` GiB."""
    backend, index = devices.resolve(device)
    return clean_memory(device) if is_small(backend.total_bytes(index), vram_threshold) else 0
