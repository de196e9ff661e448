"""Megatron's microbatch calculators: how each release builds one, what it ignores, and where it stands."""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any, Mapping

from mindspeed_perf.stacks import job_state
from mindspeed_perf.stacks.batch_sizes import STEP_SCHEDULE_SINCE, BatchSizes
from mindspeed_perf.stacks.releases import CalculatorLayout, Installed


def build(layout: CalculatorLayout, sizes: BatchSizes) -> Any:
    """The builder's module must have been imported."""
    values = {**sizes._asdict(), "args": SimpleNamespace(**sizes._asdict())}
    builder = getattr(sys.modules[layout.builder_module], layout.builder)
    return builder(*(values[name] for name in layout.parameters))


def asks_for_rampup(given: Mapping[str, Any]) -> bool:
    """Of the arguments of a call to Megatron, by name."""
    return bool(given.get("rampup_batch_size")) and not given.get("step_batch_size_schedule")


def what_is_ignored(found: Installed, sizes: BatchSizes) -> str | None:
    """A release has a ramp-up or a step schedule, and passes over the other."""
    if sizes.step_batch_size_schedule is not None and not found.layout.ignores_rampup:
        return (
            f"Megatron {found.version} ignores step_batch_size_schedule, "
            f"which came with {STEP_SCHEDULE_SINCE}"
        )
    has_only_rampup = sizes.rampup_batch_size is not None and sizes.step_batch_size_schedule is None
    if has_only_rampup and found.layout.ignores_rampup:
        return (
            "this Megatron ignores --rampup-batch-size and trains at a global batch size of "
            f"{sizes.global_batch_size} throughout. {_schedule_for_rampup(sizes)}"
        )
    return None


def _schedule_for_rampup(sizes: BatchSizes) -> str:
    steps = sizes.rampup_steps()
    if not steps:
        return "Use --step-batch-size-schedule."
    seq_length = sizes.seq_length or job_state.option("seq_length")
    schedule = " ".join(f"{samples * (seq_length or 1)}:{batch_size}" for samples, batch_size in steps)
    return (
        f'For the same ramp, pass --step-batch-size-schedule "{schedule}" in place of it and of '
        f"--global-batch-size (thresholds in {'tokens' if seq_length else 'samples'})."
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
