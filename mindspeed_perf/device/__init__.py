"""CUDA, NPU and CPU behind one interface. The backend is chosen at first use."""

from __future__ import annotations

from mindspeed_perf.device.base import GIB, AllocatorStats, Device, is_out_of_memory

__all__ = ["GIB", "AllocatorStats", "Device", "current", "force_cpu", "forget", "is_out_of_memory"]

_current: Device | None = None


def current() -> Device:
    global _current
    if _current is None:
        from mindspeed_perf.device import cuda, npu

        # NPU first: MindSpeed copies its names onto torch.cuda, which then claims a device.
        _current = npu.find() or cuda.find() or Device()
    return _current


def force_cpu() -> None:
    """For CPU mode, in which torch.cuda claims a device that is not there."""
    global _current
    _current = Device()


def forget() -> None:
    """Choose the backend again at the next use."""
    global _current
    _current = None
