"""A module for each cause: its sentences, and its evidence under the keys that JSON has for it."""

import importlib
import pkgutil

from mindspeed_perf.report.causes.description import describe

__all__ = ["describe"]

# Each registers its wording with `describe`.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
