"""Runs unmodified Megatron on CPU and gloo. Nothing happens until `enable()` is called."""

from __future__ import annotations

import importlib
import os
import sys

from mindspeed_perf.runtime import device, notices
from mindspeed_perf.stacks.launch_options import needs_several_connections

_enabled = False


def enable() -> None:
    """Turn CPU mode on for the rest of the process. Call it before Megatron or MindSpeed is imported."""
    if not _enabled:
        _satisfy_connections_check()
        _turn_on()
        notices.announce("CPU mode is on: the CPU and gloo stand in for the accelerator and its collectives")


def _satisfy_connections_check() -> None:
    """The variable does nothing on a CPU, but Megatron demands 1 for many layouts, whatever the device."""
    if not needs_several_connections(sys.argv):
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")


def _turn_on() -> None:
    global _enabled
    if _enabled:  # A fork server that imported the script has passed it on.
        return
    # A dry run must not take a real GPU from someone else.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Compiling Megatron's fused functions takes longer than a dry run, and needs a C++ compiler.
    # TORCH_COMPILE_DISABLE is not enough: dynamo would still index the functions that we replace.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    # It builds tables of torch's functions as it loads, and must find the real ones.
    importlib.import_module("torch._dynamo")

    from mindspeed_perf.cpu_mode import (
        accelerator_api,
        children,
        collectives,
        cuda_api,
        randomness,
        stand_ins,
        tensors,
        wheels,
    )

    cuda_api.redirect()
    accelerator_api.redirect()
    tensors.redirect()
    randomness.redirect()
    collectives.redirect()
    children.redirect()
    wheels.prepare()
    device.force_cpu()
    stand_ins.install()
    _enabled = True


def is_enabled() -> bool:
    return _enabled
