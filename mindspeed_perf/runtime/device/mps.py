"""Apple's GPU, for the memory functions only. Megatron does not run on it."""

from __future__ import annotations

import torch

from mindspeed_perf.runtime.device.base import AllocatorStats, Device


class Mps(Device):
    kind = "mps"

    def count(self) -> int:
        return 1

    def total_bytes(self, index: int | None = None) -> int | None:
        limit = getattr(torch.mps, "recommended_max_memory", None)
        return None if limit is None else int(limit())

    def allocator_stats(self, index: int | None = None) -> AllocatorStats | None:
        return AllocatorStats(torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory())

    def empty_cache(self) -> None:
        torch.mps.empty_cache()


def find() -> Mps | None:
    return Mps() if torch.backends.mps.is_available() else None
