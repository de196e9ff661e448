"""torch_npu and CANN's Python modules, as far as MindSpeed needs them to train a dense model."""

from __future__ import annotations

import os
from types import ModuleType, SimpleNamespace
from typing import Any, Callable

import torch
import wrapt

from mindspeed_perf.cpu_mode.stand_ins import operators
from mindspeed_perf.cpu_mode.stand_ins.modules import provide_module
from mindspeed_perf.schema.errors import UserError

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
    # CANN's set_env.sh sets it, and the oldest MindSpeed fails without. Only a kernel build looks there.
    os.environ.setdefault("ASCEND_HOME_PATH", "/no/cann/in/cpu/mode")
    _provide_graph_compiler()
    wrapt.register_post_import_hook(_skip_kernel_builds, "mindspeed.op_builder.builder")
    wrapt.register_post_import_hook(_index_the_device, "mindspeed_llm.fsdp2.utils.device")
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
    types = dict.fromkeys(("Tensor", "TensorSpec", "DataType"), object)
    provide_module("torchair", register_fx_node_ge_converter=_ignore_converter)
    provide_module("torchair.ge", **types)
    # Where the MindSpeed that MindSpeed-LLM 1.0.RC2 asks for finds them.
    provide_module("torchair.ge_concrete_graph")
    provide_module("torchair.ge_concrete_graph.ge_apis")
    provide_module(
        "torchair.ge_concrete_graph.fx2ge_converter",
        register_fx_node_ge_converter=_ignore_converter,
        declare_supported=_ignore_converter,
    )
    builders = ("compat_as_bytes", "get_default_ge_graph", "get_invalid_desc", "next_unique_name")
    provide_module("torchair.ge_concrete_graph.ge_graph", **types, **dict.fromkeys(builders, _refuse_graph))


def _ignore_converter(operator: object) -> Callable[[Any], Any]:
    return lambda converter: converter


def _refuse_graph(*args: Any) -> None:
    raise UserError("Ascend's graph mode does not run in CPU mode")


def _skip_kernel_builds(builders: ModuleType) -> None:
    """MindSpeed compiles its kernels against CANN, old releases as they are imported."""
    builders.MindSpeedOpBuilder.load = lambda builder, *args, **options: _Kernels(builder.name)


def _index_the_device(device_utils: ModuleType) -> None:
    """The FSDP2 backend copies `current_device` into `torch.accelerator`, and needs an index from it."""

    def then_index(merge: Callable[..., Any], instance: None, args: Any, options: Any) -> None:
        merge(*args, **options)
        torch.accelerator.current_device = lambda: 0

    if hasattr(device_utils, "set_accelerator_compatible"):
        wrapt.wrap_function_wrapper(device_utils, "set_accelerator_compatible", then_index)


class _Kernels:
    def __init__(self, library: str) -> None:
        self._library = library

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_"):
            raise AttributeError(name)

        def refuse(*args: Any, **options: Any) -> None:
            raise UserError(
                f"the kernel {self._library}.{name} does not run in CPU mode: drop the flag that uses it"
            )

        return refuse


class _ProcessGroupHCCL:
    Options = SimpleNamespace


def _stay_on_cpu(receiver: Any, *args: Any, **options: Any) -> Any:
    return receiver
