"""Performance tools for Megatron-LM and MindSpeed. `import mindspeed_perf.patch` turns them on."""

import importlib
from typing import TYPE_CHECKING, Any, List

if TYPE_CHECKING:
    from mindspeed_perf.adapter.lifecycle import status, undo
    from mindspeed_perf.core_list import parse_core_list
    from mindspeed_perf.host.affinity import setup_cpu_affinity
    from mindspeed_perf.host.logs import log_system_info, setup_logging
    from mindspeed_perf.memory.tools import (
        clean_memory,
        clean_vram,
        detect_available_gpus,
        get_vram,
        monitor_gpu_memory,
    )
    from mindspeed_perf.microbatches import (
        build_num_microbatches_calculator,
        get_current_global_batch_size,
        get_num_microbatches,
        rebuild_num_microbatches_calculator,
        update_num_microbatches,
    )
    from mindspeed_perf.recording.metrics import MetricsCollector
    from mindspeed_perf.steps import record_step
    from mindspeed_perf.timing.context import TimerContext, TimerDecorator
    from mindspeed_perf.timing.registry import get_timers
    from mindspeed_perf.timing.timer import Timer
    from mindspeed_perf.toolbox import get_dummy_label, print_final_results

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
    "adapter.lifecycle": ("status", "undo"),
    "core_list": ("parse_core_list",),
    "host.affinity": ("setup_cpu_affinity",),
    "host.logs": ("log_system_info", "setup_logging"),
    "memory.tools": ("clean_memory", "clean_vram", "detect_available_gpus", "get_vram", "monitor_gpu_memory"),
    "microbatches": (
        "build_num_microbatches_calculator",
        "get_current_global_batch_size",
        "get_num_microbatches",
        "rebuild_num_microbatches_calculator",
        "update_num_microbatches",
    ),
    "recording.metrics": ("MetricsCollector",),
    "steps": ("record_step",),
    "timing.context": ("TimerContext", "TimerDecorator"),
    "timing.registry": ("get_timers",),
    "timing.timer": ("Timer",),
    "toolbox": ("get_dummy_label", "print_final_results"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> List[str]:
    return sorted({*globals(), *__all__})
