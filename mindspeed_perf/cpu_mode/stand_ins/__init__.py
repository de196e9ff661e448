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
    for name in ("megatron.legacy.fused_kernels", "megatron.fused_kernels"):
        wrapt.register_post_import_hook(_skip_kernel_build, name)
    wrapt.register_post_import_hook(_shard_torch_adam, "megatron.core.optimizer.distrib_optimizer")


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
            mindspeed = importlib.util.find_spec("mindspeed")
            self._saw_mindspeed = mindspeed is not None
            if mindspeed is not None:
                _provide_for_mindspeed(mindspeed.submodule_search_locations or ())
                return sys.modules[name].__spec__ if name == "torch_npu" else None
        elif name == "megatron.core" and not self._saw_megatron:
            self._saw_megatron = True
            # MindSpeed has its own substitutes in place by now.
            if "mindspeed" not in sys.modules:
                _provide_for_megatron(path or ())
        return None


def _provide_for_mindspeed(folders: Sequence[str]) -> None:
    from mindspeed_perf.cpu_mode.stand_ins import apex, ascend

    ascend.provide()
    # Releases without this package, such as 2.0.0, expect Ascend's fork of apex to be installed.
    if not _contains(folders, "features_manager/megatron_basic"):
        apex.provide()


def _provide_for_megatron(folders: Sequence[str]) -> None:
    # 0.8 made both libraries optional, and is also the first release with the calculator in `core`.
    if _contains(folders, "core") and not _contains(folders, "core/num_microbatches_calculator.py"):
        from mindspeed_perf.cpu_mode.stand_ins import apex, transformer_engine

        apex.provide()
        transformer_engine.provide()


def _contains(folders: Sequence[str], relative_path: str) -> bool:
    return any(os.path.exists(os.path.join(folder, relative_path)) for folder in folders)


def _skip_kernel_build(fused_kernels: ModuleType) -> None:
    def load(args: object) -> None:
        """The original runs nvcc, for kernels that only a GPU can use."""

    vars(fused_kernels)["load"] = load


def _shard_torch_adam(distributed_optimizer: ModuleType) -> None:
    """Megatron 0.8 falls back to torch's AdamW everywhere but here. Later releases do so here too."""
    names = vars(distributed_optimizer)
    if names.get("HAVE_APEX_OR_TE") is False and "Adam" not in names:
        names.update(HAVE_APEX_OR_TE=True, Adam=sys.modules["torch"].optim.AdamW)
