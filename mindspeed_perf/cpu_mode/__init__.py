"""Runs unmodified Megatron on CPU and gloo. Nothing happens until `enable()` is called."""

from __future__ import annotations

import importlib
import os

from mindspeed_perf import device, notices

_enabled = False


def enable() -> None:
    """Turn CPU mode on for the rest of the process. Call it before Megatron or MindSpeed is imported."""
    global _enabled
    if _enabled:
        return
    # A dry run must not take a real GPU from someone else.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Megatron refuses tensor parallelism without this, whatever the device.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    # Compiling Megatron's fused functions takes longer than a dry run, and needs a C++ compiler.
    # TORCH_COMPILE_DISABLE is not enough: dynamo would still index the functions that we replace.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    # It builds tables of torch's functions as it loads, and must find the real ones.
    importlib.import_module("torch._dynamo")

    from mindspeed_perf.cpu_mode import collectives, cuda_api, randomness, stand_ins, tensors, wheels

    cuda_api.redirect()
    tensors.redirect()
    randomness.redirect()
    collectives.redirect()
    wheels.mend()
    device.force_cpu()
    stand_ins.install()
    _enabled = True
    notices.announce("CPU mode is on: the CPU and gloo stand in for the accelerator and its collectives")


def is_enabled() -> bool:
    return _enabled
