"""Puts the simulated API where torch keeps the real one, and takes it away again."""

from __future__ import annotations

import contextlib
import sys
import time
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch

from .api import MemoryApi, RangeApi, RuntimeApi, native_calls

EPOCH_SECONDS = 1_700_000_000
_MISSING = object()


def _public_names(api, leave_out):
    return {name: getattr(api, name) for name in dir(api) if name[0] != "_" and name not in leave_out}


def _module(name, **attributes):
    module = ModuleType(name)
    vars(module).update(attributes, __spec__=ModuleSpec(name, loader=None))
    return module


def _replace(stack, namespace, values):
    def restore(name, original):
        if original is _MISSING:
            namespace.pop(name, None)
        else:
            namespace[name] = original

    for name, value in values.items():
        stack.callback(restore, name, namespace.get(name, _MISSING))
        namespace[name] = value


@contextlib.contextmanager
def installed(sim, epoch_s):
    memory = _public_names(MemoryApi(sim), sim.without)
    functions = {**_public_names(RuntimeApi(sim), sim.without), **memory}
    ranges = _public_names(RangeApi(sim), [name.partition("mstx.")[2] for name in sim.without])
    clocks = {
        "perf_counter": lambda: sim.host_ms / 1e3,
        "perf_counter_ns": lambda: round(sim.host_ms * 1e6),
        "time": lambda: epoch_s + sim.host_ms / 1e3,
    }
    with contextlib.ExitStack() as stack:
        _replace(stack, vars(time), clocks)
        if sim.is_npu:
            npu = _module("torch_npu.npu", memory=_module("torch_npu.npu.memory", **memory), **functions)
            npu._is_in_bad_fork = lambda: False
            if "mstx" not in sim.without:
                npu.mstx = _module("torch_npu.npu.mstx", **ranges)
            torch_npu = _module("torch_npu", npu=npu, __version__=torch.__version__.partition("+")[0])
            torch_npu._C = _module("torch_npu._C", **native_calls(sim))
            _replace(stack, vars(torch), {"npu": npu})
            _replace(stack, sys.modules, {"torch_npu": torch_npu, "torch_npu.npu": npu, "torch.npu": npu})
            if sim.transfer_to_npu:
                # The real one also leaves torch.cuda.nvtx and torch.cuda.memory alone.
                _replace(stack, vars(torch.cuda), functions)
        else:
            _replace(stack, vars(torch.cuda), functions)
            _replace(stack, vars(torch._C), native_calls(sim))
            _replace(stack, vars(torch.cuda.memory), memory)
            _replace(stack, vars(torch.cuda.nvtx), ranges)
        yield sim
