"""Megatron's own calculators: building one, and reading its arguments and position."""

from __future__ import annotations

import importlib
import sys
from types import SimpleNamespace
from typing import Any, Callable

from mindspeed_perf.runtime import notices
from mindspeed_perf.runtime.features.calculator.batch_sizes import BatchSizes
from mindspeed_perf.stacks import job_state, releases

# A failed import leaves modules half loaded for the life of the process, and is not tried again.
_unimportable: set[str] = set()


def warn_of_ignored_rampup(sizes: BatchSizes) -> None:
    if sizes.rampup_batch_size is None or sizes.step_batch_size_schedule is not None:
        return
    seq_length = sizes.seq_length or job_state.option("seq_length")
    steps = sizes.rampup_steps()
    schedule = " ".join(f"{samples * (seq_length or 1)}:{batch_size}" for samples, batch_size in steps)
    remedy = (
        f'For the same ramp, pass --step-batch-size-schedule "{schedule}" in place of it and of '
        f"--global-batch-size (thresholds in {'tokens' if seq_length else 'samples'})."
        if steps
        else "Use --step-batch-size-schedule."
    )
    notices.advise(
        "this Megatron ignores --rampup-batch-size and trains at a global batch size of "
        f"{sizes.global_batch_size} throughout. {remedy}"
    )


def current_arguments(at_start_up: dict[str, Any]) -> Any:
    """Megatron's arguments as its calculator would read them, or None."""
    arguments = job_state.arguments()
    config = job_state.megatron_global("_GLOBAL_RUN_CONFIG")
    if arguments is None or not hasattr(config, "get_batch_parallel_size"):
        return arguments
    # From 0.21 the run config rules, but an argument edited since start-up is what its editor means.
    merged = SimpleNamespace(**{**vars(arguments), "consumed_train_samples": job_state.consumed_samples()})
    for name in BatchSizes._fields:
        value = getattr(arguments, name, None)
        if value != at_start_up.get(name, getattr(config.train, name, value)):
            if name == "data_parallel_size":
                merged.batch_parallel_size = None
        elif name == "data_parallel_size":
            merged.batch_parallel_size = config.get_batch_parallel_size()
        else:
            setattr(merged, name, getattr(config.train, name, value))
    return merged


def find_builder(ml_version: str | None) -> Callable[[BatchSizes], Any] | None:
    """Megatron's own builder, imported if need be; None where the installation has none."""
    found = releases.installed()
    releases.check_ml_version(ml_version, found)
    if found is None or not found.has_module(found.layout.builder_module) or not _import(found.layout):
        return None
    layout = found.layout

    def build(sizes: BatchSizes) -> Any:
        values = {**sizes._asdict(), "args": SimpleNamespace(**sizes._asdict())}
        builder = getattr(sys.modules[layout.builder_module], layout.builder)
        calculator = builder(*(values[name] for name in layout.parameters))
        if layout.ignores_rampup:
            warn_of_ignored_rampup(sizes)
        elif sizes.step_batch_size_schedule is not None:
            notices.advise(f"Megatron {found.version} ignores step_batch_size_schedule, which came with 0.18")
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


def position_of(calculator: Any) -> int:
    """The fewest consumed samples at which a calculator would have its present batch size."""
    current = getattr(calculator, "current_global_batch_size", None)
    if hasattr(calculator, "schedule"):
        steps = calculator.schedule
    elif hasattr(calculator, "ramup_samples"):
        start = getattr(calculator, "start_global_batch_size", None) or calculator.start_batch_size
        ramp = (start, calculator.batch_size_increment, calculator.ramup_samples)
        steps = BatchSizes(calculator.global_batch_size, 1, 1, ramp).rampup_steps()
    else:
        return 0
    return next((int(samples) for samples, batch_size in steps if batch_size == current), 0)
