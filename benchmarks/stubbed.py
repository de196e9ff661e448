"""A CUDA device made of stubs for torch's C calls alone. All of torch's Python runs as it does on a GPU.

The stubs on a span's path are builtins, about as cheap as a C call can be. The driver's own time is
therefore missing: what is measured over them is the Python of torch and of the code under test.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
from types import SimpleNamespace
from typing import Any, Callable

import torch

_LEVEL = {"all": {"current": 0, "peak": 0}}
_STATS = {"allocated_bytes": _LEVEL, "reserved_bytes": _LEVEL, "num_alloc_retries": 0}
_STREAM_ID, _DEVICE_INDEX, _DEVICE_TYPE_CUDA = 0, 0, 1


class _EventBase(float):
    """The number 1.0, since float has C methods of the right shapes. Every interval lasts 1 ms."""

    def __new__(cls, **flags: bool) -> _EventBase:
        return float.__new__(cls, 1.0)

    record = wait = float.__eq__
    query = synchronize = float.is_integer
    elapsed_time = float.__mul__
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__
    cuda_event = 0


class _StreamBase(SimpleNamespace):
    """SimpleNamespace takes the keywords in C, as the real class does."""

    stream_id, device_index, device_type = _STREAM_ID, _DEVICE_INDEX, _DEVICE_TYPE_CUDA
    cuda_stream, device = 0, torch.device("cuda", _DEVICE_INDEX)
    query = synchronize = object.__sizeof__


def _for_the_device(answer: Any) -> Callable[[int], Any]:
    """A builtin that answers for index 0, and for -1, which means the current device."""
    return [answer].__getitem__


def import_first(*modules: str) -> None:
    """Libraries probe the device as they load, and must see the real one. Absent ones are passed over."""
    for module in modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)


def install() -> None:
    vars(torch._C).update(
        _has_cuda=True,
        _CudaEventBase=_EventBase,
        _CudaStreamBase=_StreamBase,
        _cuda_getDeviceCount=(1).bit_length,
        _cuda_getDevice=int,
        _cuda_getCurrentStream=_for_the_device((_STREAM_ID, _DEVICE_INDEX, _DEVICE_TYPE_CUDA)),
        _cuda_isCurrentStreamCapturing=bool,
        _cuda_memoryStats=_for_the_device(_STATS),
        _cuda_getAllocatorBackend="native".lower,
        _cuda_synchronize=bool,
        _cuda_emptyCache=bool,
    )
    streams = importlib.reload(torch.cuda.streams)  # Its classes take their bases as the module runs.
    # These are C calls too, which torch keeps under names of its own.
    vars(torch.cuda.graphs).update(_cuda_isCurrentStreamCapturing=bool)
    vars(torch.cuda).update(
        Event=streams.Event,
        Stream=streams.Stream,
        _initialized=True,
        _cached_device_count=1,
        _is_in_bad_fork=bool,
        _exchange_device=abs,
        _maybe_exchange_device=abs,
        _get_device_properties=_for_the_device(SimpleNamespace(name="stub", total_memory=2**36)),
        _cudart=SimpleNamespace(cudaMemGetInfo=_for_the_device((2**35, 2**36))),
    )
    if "deepspeed" in sys.modules:  # It has chosen its accelerator by now.
        cuda = importlib.import_module("deepspeed.accelerator.cuda_accelerator").CUDA_Accelerator
        sys.modules["deepspeed.accelerator"].set_accelerator(cuda())
