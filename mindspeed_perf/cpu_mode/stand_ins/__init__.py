"""CPU stand-ins for the vendor libraries without which old Megatron and MindSpeed cannot be imported.

Nothing is provided until a stack that needs it starts to load. Newer Megatron picks its own
fallbacks by failing to import these libraries, so it must go on failing.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Sequence

import wrapt

# A MindSpeed script may import any of these first.
_MINDSPEED_ENTRIES = ("mindspeed", "mindspeed_llm", "modellink", "torch_npu")


def install() -> None:
    """Start watching imports. Call it before Megatron or MindSpeed loads; twice is the same as once."""
    if any(isinstance(finder, _StackWatcher) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _StackWatcher())
    wrapt.register_post_import_hook(_skip_kernel_build, "megatron.legacy.fused_kernels")


class _StackWatcher(MetaPathFinder):
    """A finder, because no other hook runs before a module does."""

    def __init__(self) -> None:
        self._saw_mindspeed = False
        self._saw_megatron = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _MINDSPEED_ENTRIES and not self._saw_mindspeed:
            # Set first, since the look-up comes back through this method.
            self._saw_mindspeed = True
            self._saw_mindspeed = importlib.util.find_spec("mindspeed") is not None
            if self._saw_mindspeed:
                from mindspeed_perf.cpu_mode.stand_ins import ascend

                ascend.provide()
                return sys.modules[name].__spec__ if name == "torch_npu" else None
        elif name == "megatron.core" and not self._saw_megatron:
            self._saw_megatron = True
            # MindSpeed brings its own substitutes for NVIDIA's libraries.
            if _predates_optional_apex(path or ()) and "mindspeed" not in sys.modules:
                from mindspeed_perf.cpu_mode.stand_ins import apex, transformer_engine

                apex.provide()
                transformer_engine.provide()
        return None


def _predates_optional_apex(megatron_folders: Sequence[str]) -> bool:
    """0.8 made apex optional, and is also the first release with the calculator in `core`."""
    for folder in megatron_folders:
        core = os.path.join(folder, "core")
        if os.path.isdir(core):
            return not os.path.exists(os.path.join(core, "num_microbatches_calculator.py"))
    return False


def _skip_kernel_build(fused_kernels: ModuleType) -> None:
    def load(args: object) -> None:
        """The original runs nvcc, for kernels that only a GPU can use."""

    vars(fused_kernels)["load"] = load
