"""What is installed around us, found from files and metadata without importing any of it."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import sys


def package_folder(name: str) -> str | None:
    if name in sys.modules:
        folders = getattr(sys.modules[name], "__path__", None)
    else:
        spec = importlib.util.find_spec(name)
        folders = spec.submodule_search_locations if spec else None
    return next(iter(folders or ()), None)


def package_version(name: str) -> str | None:
    """None if the package is absent. A checkout on the path has no version to give."""
    if package_folder(name) is None:
        return None
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def mindspeed_llm_version() -> str | None:
    return package_version("mindspeed_llm") or package_version("modellink")


def apex() -> str:
    """Which implementation of the fused optimizers Megatron would get."""
    folder = package_folder("apex")
    if folder is None:
        return "stand-in" if package_folder("mindspeed") else "absent"
    return "real" if os.path.isdir(os.path.join(folder, "optimizers")) else "unrelated"
