"""Finds Megatron's own builder of calculators."""

from __future__ import annotations

import importlib
from typing import Any, Callable

from mindspeed_perf.runtime import notices
from mindspeed_perf.stacks import calculators, releases
from mindspeed_perf.stacks.batch_sizes import BatchSizes

# A failed import leaves modules half loaded for the life of the process, and is not tried again.
_unimportable: set[str] = set()


def warn_of_what_is_ignored(found: releases.Installed | None, sizes: BatchSizes) -> None:
    if found is not None and (advice := calculators.what_is_ignored(found, sizes)):
        notices.advise(advice)


def find_builder(ml_version: str | None) -> Callable[[BatchSizes], Any] | None:
    """Megatron's own builder, imported if need be; None where the installation has none."""
    found = releases.installed()
    releases.check_ml_version(ml_version, found)
    if found is None or not found.has_module(found.layout.builder_module) or not _import(found.layout):
        return None

    def build(sizes: BatchSizes) -> Any:
        calculator = calculators.build(found.layout, sizes)
        warn_of_what_is_ignored(found, sizes)
        return calculator

    return build


def _import(layout: releases.CalculatorLayout) -> bool:
    if layout.holder_module in _unimportable:
        return False
    try:
        importlib.import_module(layout.builder_module)
        importlib.import_module(layout.holder_module)
    except ImportError as error:
        _unimportable.add(layout.holder_module)
        notices.advise(
            f"Megatron cannot be imported ({error}), so the built-in microbatch calculator is used"
        )
        return False
    return True
