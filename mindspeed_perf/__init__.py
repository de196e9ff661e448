"""Performance tools for Megatron-LM and MindSpeed. `import mindspeed_perf.patch` turns them on."""

import importlib
import sys
from typing import TYPE_CHECKING, Any, List

if TYPE_CHECKING:
    from mindspeed_perf.microbatches import (
        build_num_microbatches_calculator,
        get_current_global_batch_size,
        get_num_microbatches,
        rebuild_num_microbatches_calculator,
        update_num_microbatches,
    )
    from mindspeed_perf.runtime.session import status, undo
    from mindspeed_perf.runtime.timing.registry import get_timers
    from mindspeed_perf.runtime.timing.timer import Timer
    from mindspeed_perf.schema.core_list import parse_core_list
    from mindspeed_perf.toolbox.benchmark_loops import get_dummy_label, print_final_results
    from mindspeed_perf.toolbox.cores import setup_cpu_affinity
    from mindspeed_perf.toolbox.logs import log_system_info, setup_logging
    from mindspeed_perf.toolbox.memory import (
        clean_memory,
        clean_vram,
        detect_available_gpus,
        get_vram,
        monitor_gpu_memory,
    )
    from mindspeed_perf.toolbox.metrics import MetricsCollector
    from mindspeed_perf.toolbox.steps import record_step
    from mindspeed_perf.toolbox.timer_contexts import TimerContext, TimerDecorator

__version__ = "0.1.0"

__all__ = [
    "MetricsCollector",
    "Timer",
    "TimerContext",
    "TimerDecorator",
    "build_num_microbatches_calculator",
    "clean_memory",
    "clean_vram",
    "detect_available_gpus",
    "get_current_global_batch_size",
    "get_dummy_label",
    "get_num_microbatches",
    "get_timers",
    "get_vram",
    "log_system_info",
    "monitor_gpu_memory",
    "parse_core_list",
    "print_final_results",
    "rebuild_num_microbatches_calculator",
    "record_step",
    "setup_cpu_affinity",
    "setup_logging",
    "status",
    "undo",
    "update_num_microbatches",
]

_HOMES = {
    "runtime.session": ("status", "undo"),
    "runtime.timing.registry": ("get_timers",),
    "runtime.timing.timer": ("Timer",),
    "schema.core_list": ("parse_core_list",),
    "microbatches": (
        "build_num_microbatches_calculator",
        "get_current_global_batch_size",
        "get_num_microbatches",
        "rebuild_num_microbatches_calculator",
        "update_num_microbatches",
    ),
    "toolbox.benchmark_loops": ("get_dummy_label", "print_final_results"),
    "toolbox.cores": ("setup_cpu_affinity",),
    "toolbox.logs": ("log_system_info", "setup_logging"),
    "toolbox.memory": (
        "clean_memory",
        "clean_vram",
        "detect_available_gpus",
        "get_vram",
        "monitor_gpu_memory",
    ),
    "toolbox.metrics": ("MetricsCollector",),
    "toolbox.steps": ("record_step",),
    "toolbox.timer_contexts": ("TimerContext", "TimerDecorator"),
}
# A checkpoint may hold a pickled timer or collector, which names the module that its class was in.
_FORMER_HOMES = (
    "timing",
    "timing.timer",
    "timing.registry",
    "timing.context",
    "recording",
    "recording.metrics",
)
sys.modules.update({f"{__name__}.{home}": sys.modules[__name__] for home in _FORMER_HOMES})


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> List[str]:
    return sorted({*globals(), *__all__})
