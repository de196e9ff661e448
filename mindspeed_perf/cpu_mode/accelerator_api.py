"""A `torch.accelerator` that describes the same device as the redirected `torch.cuda`."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch

from mindspeed_perf.cpu_mode.callers import called_by_torch

# Each name here, and the name of the function in `torch.cuda` that does its job.
_CUDA_NAMES = {
    "current_stream": "current_stream",
    "device_count": "device_count",
    "device_index": "device",
    "empty_cache": "empty_cache",
    "get_memory_info": "mem_get_info",
    "is_available": "is_available",
    "max_memory_allocated": "max_memory_allocated",
    "max_memory_reserved": "max_memory_reserved",
    "memory_allocated": "memory_allocated",
    "memory_reserved": "memory_reserved",
    "memory_stats": "memory_stats",
    "reset_accumulated_memory_stats": "reset_accumulated_memory_stats",
    "reset_peak_memory_stats": "reset_peak_memory_stats",
    "set_device_idx": "set_device",
    "set_device_index": "set_device",
    "set_stream": "set_stream",
    "synchronize": "synchronize",
}


def redirect() -> None:
    accelerator = getattr(torch, "accelerator", None)
    if accelerator is None:  # Before torch 2.6.
        return
    replacements: dict[str, Callable[..., Any]] = {
        **{name: functools.partial(_call_cuda, cuda_name) for name, cuda_name in _CUDA_NAMES.items()},
        # The CPU, since callers build tensors, device meshes and dispatch keys from its type.
        "current_accelerator": lambda check_available=False: torch.device("cpu"),
        "current_device_idx": lambda: 0,
        "current_device_index": lambda: 0,
        "empty_host_cache": lambda: None,
    }
    for module in filter(None, (accelerator, getattr(accelerator, "memory", None))):
        for name in replacements.keys() & vars(module).keys():
            setattr(module, name, _except_for_torch(getattr(module, name), replacements[name]))


def _call_cuda(name: str, *args: Any, **options: Any) -> Any:
    return getattr(torch.cuda, name)(*args, **options)


def _except_for_torch(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original, updated=())
    def call(*args: Any, **options: Any) -> Any:
        return (original if called_by_torch() else replacement)(*args, **options)

    return call
