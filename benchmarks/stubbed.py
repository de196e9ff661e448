"""Real Megatron timers on a device whose every call does nothing, so that only host cost is left."""

from __future__ import annotations

import importlib
from types import SimpleNamespace
from typing import Any

import torch

_STREAM = SimpleNamespace(device_index=0, stream_id=0)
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


def megatron_timers() -> Any:
    """Import Megatron's timers module, then stub the device."""
    timers = importlib.import_module("megatron.core.timers")
    vars(torch.cuda).update(
        Event=_Event,
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_current_stream_capturing=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: 1,
        current_stream=lambda device=None: _STREAM,
        synchronize=lambda device=None: None,
        get_device_properties=lambda index: SimpleNamespace(name="stub", total_memory=2**36),
        mem_get_info=lambda: (2**35, 2**36),
        memory_stats_as_nested_dict=lambda index: _STATS,
    )
    return timers
