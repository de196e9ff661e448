"""Lets Megatron 0.18 and later load where Triton is not installed.

Only the modules that import it unguarded get a substitute. Everything else, torch included, must
go on failing to import it, because that is how fallbacks are chosen.
"""

from __future__ import annotations

import builtins
import importlib.util
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any, Callable, NoReturn, Sequence

# Where dense training meets such modules, as prefixes of their names.
_KERNEL_MODULES = (
    "megatron.core.transformer.moe.paged_stash",
    "megatron.core.transformer.moe.ops.paged_stash",
    "megatron.core.ssm.ops.",
)


def tolerate() -> None:
    if "triton" not in sys.modules and importlib.util.find_spec("triton") is None:
        sys.meta_path.insert(0, _Finder())


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(_KERNEL_MODULES) else None
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        # An indented import is a guarded one, with a fallback of its own.
        if b"\nimport triton" in self.get_data(self.path):
            vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import}
        super().exec_module(module)


class _Kernel:
    """Can be defined, but not launched."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = function.__name__

    def __getitem__(self, grid: object) -> NoReturn:
        raise RuntimeError(f"the kernel {self._name} needs Triton and a GPU")


def _jit(function: Callable[..., Any] | None = None, **options: object) -> Any:
    return _Kernel if function is None else _Kernel(function)


def _import(name: str, *args: Any, **options: Any) -> Any:
    if name in ("triton", "triton.language"):
        return SimpleNamespace(
            __version__="0",
            jit=_jit,
            autotune=lambda *args, **options: lambda kernel: kernel,
            Config=lambda *args, **options: None,
            language=SimpleNamespace(constexpr=object, int64=int),
        )
    return builtins.__import__(name, *args, **options)
