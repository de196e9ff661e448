"""The microbatch calculator seam: the shim over Megatron's builder, and Megatron's global."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from types import SimpleNamespace
from typing import Any, Callable

from mindspeed_perf import notices
from mindspeed_perf.adapter import job, releases
from mindspeed_perf.batch_sizes import BatchSizes
from mindspeed_perf.features import MICROBATCHES

_GLOBAL = "_GLOBAL_NUM_MICROBATCHES_CALCULATOR"
_start_up_arguments: dict[str, Any] = {}
_unimportable: set[str] = set()


def wrap_builder(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def shim(*args: Any, **kwargs: Any) -> Any:
        found = MICROBATCHES.attempt(releases.installed)
        # Again here, in case someone swallowed the error that Megatron's import raised.
        releases.check_ml_version(found)
        calculator = original(*args, **kwargs)
        MICROBATCHES.attempt(_after_build, found)
        return calculator

    return shim


def wrap_configurer(original: Callable[..., Any]) -> Callable[..., Any]:
    """From 0.18 these accept a ramp-up and drop it before the builder sees it."""

    def check(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if given.get("rampup_batch_size") and not given.get("step_batch_size_schedule"):
            warn_of_ignored_rampup(BatchSizes.of(SimpleNamespace(**given)))

    @functools.wraps(original)
    def configure(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        MICROBATCHES.attempt(check, args, kwargs)
        return result

    return configure


def _after_build(found: releases.Installed | None) -> None:
    MICROBATCHES.count("builds")
    arguments = job.arguments()
    if arguments is None or installed_calculator() is not None:
        return
    _start_up_arguments.update({name: getattr(arguments, name, None) for name in BatchSizes._fields})
    if found is not None and found.layout.ignores_rampup and job.option("rampup_batch_size"):
        warn_of_ignored_rampup(BatchSizes.of(current_arguments()))


def warn_of_ignored_rampup(sizes: BatchSizes) -> None:
    if sizes.rampup_batch_size is None or sizes.step_batch_size_schedule is not None:
        return
    seq_length = sizes.seq_length or job.option("seq_length")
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


def current_arguments() -> Any:
    """Megatron's arguments as its calculator would read them, or None."""
    arguments = job.arguments()
    config = job.megatron_global("_GLOBAL_RUN_CONFIG")
    if arguments is None or not hasattr(config, "get_batch_parallel_size"):
        return arguments
    # From 0.21 the run config rules, but an argument edited since start-up is what its editor means.
    merged = SimpleNamespace(**{**vars(arguments), "consumed_train_samples": job.consumed_samples()})
    for name in BatchSizes._fields:
        value = getattr(arguments, name, None)
        if value != _start_up_arguments.get(name, getattr(config.train, name, value)):
            if name == "data_parallel_size":
                merged.batch_parallel_size = None
        elif name == "data_parallel_size":
            merged.batch_parallel_size = config.get_batch_parallel_size()
        else:
            setattr(merged, name, getattr(config.train, name, value))
    return merged


def loaded_holder() -> Any:
    """The module whose global Megatron's schedule reads, if it is loaded."""
    for layout in reversed(releases.LAYOUTS):
        # Later global_vars modules have a dead variable of the same name, but no builder module.
        if layout.builder_module in sys.modules and layout.holder_module in sys.modules:
            return sys.modules[layout.holder_module]
    return None


def installed_calculator() -> Any:
    return getattr(loaded_holder(), _GLOBAL, None)


def install_calculator(calculator: Any) -> bool:
    """Returns False where there is no Megatron global to hold it."""
    holder = loaded_holder()
    if holder is not None:
        setattr(holder, _GLOBAL, calculator)
    return holder is not None


def find_builder() -> Callable[[BatchSizes], Any] | None:
    """Megatron's own builder, imported if need be; None where the installation has none."""
    found = releases.installed()
    releases.check_ml_version(found)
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


def _import(layout: releases.Layout) -> bool:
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
