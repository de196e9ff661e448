"""A device whose every call does nothing, so that only host cost is left."""

from __future__ import annotations

import contextlib
import importlib
import sys
from types import SimpleNamespace
from typing import Any

import torch

_STREAM = SimpleNamespace(device_index=0, stream_id=0, wait_event=lambda event: None)
_LEVEL = {"all": {"current": 0, "peak": 0}}
_STATS = {"allocated_bytes": _LEVEL, "reserved_bytes": _LEVEL, "num_alloc_retries": 0}


class _Event:
    def __init__(self, enable_timing: bool = False) -> None:
        pass

    def record(self, stream: Any = None) -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, other: Any) -> float:
        return 1.0


def import_first(*modules: str) -> None:
    """Libraries probe the device as they load, and must see the real one. Absent ones are passed over."""
    for module in modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)


def install(only_synchronize: bool = False) -> None:
    vars(torch.cuda).update(synchronize=lambda device=None: None)
    if only_synchronize:
        return
    vars(torch.cuda).update(
        Event=_Event,
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_current_stream_capturing=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: 1,
        get_allocator_backend=lambda: "native",
        current_stream=lambda device=None: _STREAM,
        get_device_properties=lambda index: SimpleNamespace(name="stub", total_memory=2**36),
        mem_get_info=lambda: (2**35, 2**36),
        memory_stats_as_nested_dict=lambda index: _STATS,
    )
    if "deepspeed" in sys.modules:  # It has chosen its accelerator by now.
        cuda = importlib.import_module("deepspeed.accelerator.cuda_accelerator").CUDA_Accelerator
        sys.modules["deepspeed.accelerator"].set_accelerator(cuda())
