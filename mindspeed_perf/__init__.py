"""Performance tools for Megatron-LM and MindSpeed. `import mindspeed_perf.patch` turns them on."""

import importlib
from typing import TYPE_CHECKING, Any, List

if TYPE_CHECKING:
    from mindspeed_perf.adapter.lifecycle import status, undo
    from mindspeed_perf.microbatches import (
        build_num_microbatches_calculator,
        get_current_global_batch_size,
        get_num_microbatches,
        rebuild_num_microbatches_calculator,
        update_num_microbatches,
    )
    from mindspeed_perf.timing.registry import get_timers

__version__ = "0.1.0"

__all__ = [
    "build_num_microbatches_calculator",
    "get_current_global_batch_size",
    "get_num_microbatches",
    "get_timers",
    "rebuild_num_microbatches_calculator",
    "status",
    "undo",
    "update_num_microbatches",
]

_HOMES = {
    "adapter.lifecycle": ("status", "undo"),
    "microbatches": (
        "build_num_microbatches_calculator",
        "get_current_global_batch_size",
        "get_num_microbatches",
        "rebuild_num_microbatches_calculator",
        "update_num_microbatches",
    ),
    "timing.registry": ("get_timers",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> List[str]:
    return sorted({*globals(), *__all__})
