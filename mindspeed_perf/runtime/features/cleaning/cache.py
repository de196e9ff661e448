"""Giving cached device memory back to the driver."""

from __future__ import annotations

import gc

from mindspeed_perf.runtime import settings
from mindspeed_perf.runtime.device import GIB, Device

VIRTUAL_VRAM_SIZE = settings.number("VIRTUAL_VRAM_SIZE", None, float, 0, 65536, "GiB")


def release_cache(device: Device, collect: bool, index: int | None = None, shared: bool = False) -> int:
    """Returns the bytes freed on one device, though the allocator empties the cache of each."""
    before = device.allocator_stats(index)
    if collect:
        gc.collect()  # First, so that tensors held by cycles are in the cache when it is emptied.
    if shared:
        device.release_shared()
    device.empty_cache()
    after = device.allocator_stats(index)
    return max(0, before.reserved_bytes - after.reserved_bytes) if before and after else 0


def is_small(total_bytes: int | None, threshold_gib: float) -> bool:
    """Rounded, because a device sold as 8 GiB reports a little more or less."""
    size_gib = VIRTUAL_VRAM_SIZE.read()
    if size_gib is None and total_bytes is not None:
        size_gib = round(total_bytes / GIB)
    return size_gib is not None and size_gib <= threshold_gib
