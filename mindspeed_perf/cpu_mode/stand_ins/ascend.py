"""torch_npu and CANN's Python modules, as far as MindSpeed needs them to train a dense model."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch

from mindspeed_perf.cpu_mode.stand_ins import operators
from mindspeed_perf.cpu_mode.stand_ins.modules import provide_module

# CPU mode has already redirected these on torch.cuda.
_SHARED_WITH_CUDA = (
    "Event",
    "Stream",
    "_lazy_call",
    "current_device",
    "current_stream",
    "default_generators",
    "default_stream",
    "device",
    "device_count",
    "empty_cache",
    "get_rng_state",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "memory_allocated",
    "set_device",
    "set_rng_state",
    "stream",
    "synchronize",
)


def provide() -> None:
    provide_module("acl")
    _provide_graph_compiler()
    provide_module(
        "torch_npu",
        __file__=__file__,  # MindSpeed's operator builders note its folder as they are constructed.
        unsupported_dtype=[],
        npu_apply_adam_w=operators.apply_adam_w,
        npu_rms_norm=operators.rms_norm,
        npu_swiglu=operators.swiglu,
        _C=SimpleNamespace(_distributed_c10d=SimpleNamespace(ProcessGroupHCCL=_ProcessGroupHCCL)),
    )
    provide_module("torch_npu.contrib")
    # The real one points torch.cuda at the NPU. Here it has to stay pointed at the CPU.
    provide_module("torch_npu.contrib.transfer_to_npu")
    provide_module("torch_npu.utils")
    provide_module("torch_npu.utils.collect_env", get_cann_version=lambda: "not known")
    shared = {name: getattr(torch.cuda, name) for name in _SHARED_WITH_CUDA}
    # Libraries that ask, this one included, must not take their NPU paths.
    torch.npu = provide_module("torch_npu.npu", is_available=lambda: False, **shared)
    torch.Tensor.npu = torch.nn.Module.npu = _stay_on_cpu


def _provide_graph_compiler() -> None:
    """MindSpeed registers graph converters for its operators at import. Eager mode never calls them."""
    provide_module("torchair", register_fx_node_ge_converter=lambda operator: lambda converter: converter)
    provide_module("torchair.ge", Tensor=object, TensorSpec=object, DataType=object)


class _ProcessGroupHCCL:
    Options = SimpleNamespace


def _stay_on_cpu(receiver: Any, *args: Any, **options: Any) -> Any:
    return receiver
