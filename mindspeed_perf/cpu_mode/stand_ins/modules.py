"""Makes modules that exist only in memory."""

from __future__ import annotations

import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType


def provide_module(name: str, /, **attributes: object) -> ModuleType:
    """Make `name` importable with exactly these attributes. Its parent must have been provided first."""
    module = ModuleType(name, "A stand-in from mindspeed_perf's CPU mode.")
    # importlib.util.find_spec raises for a loaded module without a spec.
    vars(module).update(attributes, __spec__=ModuleSpec(name, _ReadyLoader(), is_package=True), __path__=[])
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
    return module


class _ReadyLoader(Loader):
    """Serves the import that was already under way when its module was provided."""

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return sys.modules[spec.name]

    def exec_module(self, module: ModuleType) -> None:
        """The module is complete, and has no code to run."""
