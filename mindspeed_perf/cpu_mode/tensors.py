"""Keeps on the CPU every tensor that is sent to, or made on, an accelerator."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any, Callable

import torch
import wrapt
from torch.jit import _builtins as script_builtins
from torch.utils import _device as default_device

from mindspeed_perf.cpu_mode.callers import called_by_torch

_ACCELERATORS = ("cuda", "npu")
_FACTORIES = (
    *("arange", "as_tensor", "asarray", "empty", "empty_like", "empty_strided", "eye", "full", "full_like"),
    *("linspace", "logspace", "normal", "ones", "ones_like", "rand", "rand_like", "randint", "randint_like"),
    *("randn", "randn_like", "randperm", "scalar_tensor", "tensor", "tril_indices", "triu_indices"),
    *("zeros", "zeros_like"),
)
_FACTORY_METHODS = ("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros")
_TYPED_TENSORS = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


def redirect() -> None:
    # `with torch.device(...)` knows factories by identity, from a table that it builds once.
    default_device._device_constructors()
    for name in _FACTORIES:
        factory = _making_on_cpu(getattr(torch, name))
        # TorchScript knows them by identity too, and cannot compile a wrapper.
        script_builtins._register_builtin(factory, f"aten::{name}")
        setattr(torch, name, factory)
    for name in _FACTORY_METHODS:
        setattr(torch.Tensor, name, _making_on_cpu(getattr(torch.Tensor, name)))
    for name in _TYPED_TENSORS:
        setattr(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
    torch.Tensor.to = _moving_to_cpu(torch.Tensor.to)
    torch.Tensor.type = _claiming_cuda(torch.Tensor.type)
    torch.Tensor.cuda = torch.Tensor.pin_memory = _stay
    torch.Tensor.record_stream = lambda tensor, stream: None
    wrapt.register_post_import_hook(_keep_meshes_on_cpu, "torch.distributed.device_mesh")


def _on_cpu(device: Any) -> Any:
    if isinstance(device, torch.device):
        accelerated = device.type in _ACCELERATORS
    elif isinstance(device, str):
        accelerated = device.startswith(_ACCELERATORS)
    else:
        accelerated = type(device) is int  # A bare index names an accelerator.
    return "cpu" if accelerated else device


def _making_on_cpu(factory: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(factory)
    def make(*args: Any, **options: Any) -> Any:
        if "device" in options:
            options["device"] = _on_cpu(options["device"])
        options.pop("pin_memory", None)
        return factory(*args, **options)

    return make


def _moving_to_cpu(move: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(move)
    def to(tensor: Any, /, *args: Any, **options: Any) -> Any:
        if args:
            args = (_on_cpu(args[0]), *args[1:])
        if "device" in options:
            options["device"] = _on_cpu(options["device"])
        return move(tensor, *args, **options)

    return to


def _keep_meshes_on_cpu(device_mesh: ModuleType) -> None:
    """FSDP puts its shards on the device that its mesh names."""
    initialize = device_mesh.DeviceMesh.__init__

    @functools.wraps(initialize)
    def initialize_on_cpu(mesh: Any, device_type: str, *args: Any, **options: Any) -> None:
        initialize(mesh, _on_cpu(device_type), *args, **options)

    device_mesh.DeviceMesh.__init__ = initialize_on_cpu


def _claiming_cuda(convert: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron's optimizers assert that a parameter's type is named `torch.cuda.*`."""

    @functools.wraps(convert)
    def type_(tensor: Any, dtype: Any = None, *args: Any, **options: Any) -> Any:
        if dtype is None:
            name = convert(tensor)
            claim = tensor.device.type == "cpu" and not called_by_torch()
            return name.replace("torch.", "torch.cuda.", 1) if claim else name
        if isinstance(dtype, str):
            dtype = dtype.replace(".cuda.", ".").replace(".npu.", ".")
        return convert(tensor, dtype, *args, **options)

    return type_


def _stay(tensor: Any, *args: Any, **options: Any) -> Any:
    return tensor
