"""CUDA, NPU and CPU behind one interface. The backend is chosen at first use."""

from __future__ import annotations

import re

from mindspeed_perf.runtime.device.base import GIB, AllocatorStats, Device, is_out_of_memory

__all__ = ["GIB", "AllocatorStats", "Device", "current", "force_cpu", "forget", "is_out_of_memory", "resolve"]

_current: Device | None = None


def current() -> Device:
    global _current
    if _current is None:
        from mindspeed_perf.runtime.device import cuda, npu

        # NPU first: MindSpeed copies its names onto torch.cuda, which then claims a device.
        _current = npu.find() or cuda.find() or Device()
    return _current


def resolve(name: object) -> tuple[Device, int | None]:
    """The backend and index that a user means. One that is absent resolves to the CPU."""
    match = re.fullmatch(r"(cuda|npu|mps|cpu|xpu|xla|meta)(?::([0-9]+))?|([0-9]+)", str(name).strip().lower())
    if match is None:
        raise ValueError(f"{name!r} names no device; use 'cuda', 'cuda:1', 'npu:0', 'mps', 'cpu' or an index")
    kind, ordinal = match[1] or "cuda", match[2] or match[3]
    backend = Device()
    if kind == "mps":
        from mindspeed_perf.runtime.device import mps

        backend = mps.find() or backend
    elif kind == "cuda" or (kind == "npu" and current().kind == "npu"):  # MindSpeed calls an NPU "cuda".
        backend = current()
    index = None if ordinal is None else int(ordinal)
    return (backend, index) if (index or 0) < backend.count() else (Device(), None)


def force_cpu() -> None:
    """For CPU mode, in which torch.cuda claims a device that is not there."""
    global _current
    _current = Device()


def forget() -> None:
    """Choose the backend again at the next use."""
    global _current
    _current = None
