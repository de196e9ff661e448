"""One microbatch calculator API for every Megatron release, and for none."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.runtime import notices, session
from mindspeed_perf.runtime.features.calculator import ML_VERSION, Calculator, megatron
from mindspeed_perf.runtime.features.calculator.built_in import BuiltInCalculator
from mindspeed_perf.schema.errors import UserError
from mindspeed_perf.stacks import calculators, job_state
from mindspeed_perf.stacks.batch_sizes import BatchSizeError, BatchSizes

__all__ = [
    "build_num_microbatches_calculator",
    "get_current_global_batch_size",
    "get_num_microbatches",
    "rebuild_num_microbatches_calculator",
    "update_num_microbatches",
]


def build_num_microbatches_calculator(args: Any) -> Any:
    """Return a calculator for `args`, Megatron's own where there is one. The one in use stays."""
    calculator = _state().last_built = _build(args, position=None)
    return calculator


def rebuild_num_microbatches_calculator(args: Any = None) -> Any:
    """Replace the calculator in use, keeping a ramp-up's position. If that fails, the old one stays."""
    if args is None:
        args = calculators.current_arguments(_state().start_up_arguments)
    if args is None:
        raise UserError("Megatron has no arguments yet: pass args to rebuild_num_microbatches_calculator")
    position = _position(args)
    calculator = _build(args, position)
    _state().rebuilt = None if job_state.install_calculator(calculator) else calculator
    _state().last_update = (calculator, position)
    return calculator


def get_num_microbatches() -> int:
    return int(_required().get())


def get_current_global_batch_size() -> int:
    return int(_required().get_current_global_batch_size())


def update_num_microbatches(consumed_samples: int, consistency_check: bool = True) -> None:
    """Move a ramp-up or a step schedule to `consumed_samples`."""
    calculator = _required()
    calculator.update(consumed_samples, consistency_check)
    _state().last_update = (calculator, consumed_samples)


def _state() -> Calculator:
    return session.current().feature(Calculator)


def _build(args: Any, position: int | None) -> Any:
    sizes = BatchSizes.of(args, notices.rank())
    builder = megatron.find_builder(ML_VERSION.read()) or BuiltInCalculator
    try:
        calculator = builder(sizes)
        if position is not None:
            calculator.update(position, True)
    except BatchSizeError:
        raise
    except ZeroDivisionError as error:
        raise sizes.error("the ramp-up must start below the global size and last some samples") from error
    except (AssertionError, TypeError, ValueError) as error:
        raise sizes.error(error) from error
    return calculator


def _in_use() -> Any:
    return job_state.calculator() or _state().rebuilt or _state().last_built


def _required() -> Any:
    calculator = _in_use()
    if calculator is None:
        raise UserError(
            "there is no microbatch calculator yet: initialize Megatron, "
            "or call rebuild_num_microbatches_calculator(args)"
        )
    return calculator


def _position(args: Any) -> int:
    if counted := getattr(args, "consumed_train_samples", None) or job_state.consumed_samples():
        return int(counted)
    old = _in_use()
    updated, consumed = _state().last_update
    return max(consumed if updated is old else 0, calculators.position_of(old))
