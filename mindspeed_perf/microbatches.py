"""One microbatch calculator API for every Megatron release, and for none."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.adapter import calculator as seam
from mindspeed_perf.adapter import job
from mindspeed_perf.batch_sizes import BatchSizeError, BatchSizes, BuiltInCalculator
from mindspeed_perf.errors import UserError

__all__ = [
    "build_num_microbatches_calculator",
    "get_current_global_batch_size",
    "get_num_microbatches",
    "rebuild_num_microbatches_calculator",
    "update_num_microbatches",
]

# Holds the calculator where Megatron has no global for it.
_rebuilt: Any = None
_last_built: Any = None
_last_update: tuple[Any, int] = (None, 0)


def build_num_microbatches_calculator(args: Any) -> Any:
    """Return a calculator for `args`, Megatron's own where there is one. The one in use stays."""
    global _last_built
    _last_built = _build(BatchSizes.of(args), position=None)
    return _last_built


def rebuild_num_microbatches_calculator(args: Any = None) -> Any:
    """Replace the calculator in use, keeping a ramp-up's position. If that fails, the old one stays."""
    global _rebuilt, _last_update
    if args is None:
        args = seam.current_arguments()
    if args is None:
        raise UserError("Megatron has no arguments yet: pass args to rebuild_num_microbatches_calculator")
    position = _position(args)
    calculator = _build(BatchSizes.of(args), position)
    _rebuilt = None if seam.install_calculator(calculator) else calculator
    _last_update = (calculator, position)
    return calculator


def get_num_microbatches() -> int:
    return int(_required().get())


def get_current_global_batch_size() -> int:
    return int(_required().get_current_global_batch_size())


def update_num_microbatches(consumed_samples: int, consistency_check: bool = True) -> None:
    """Move a ramp-up or a step schedule to `consumed_samples`."""
    global _last_update
    calculator = _required()
    calculator.update(consumed_samples, consistency_check)
    _last_update = (calculator, consumed_samples)


def _build(sizes: BatchSizes, position: int | None) -> Any:
    builder = seam.find_builder() or BuiltInCalculator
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
    return seam.installed_calculator() or _rebuilt or _last_built


def _required() -> Any:
    calculator = _in_use()
    if calculator is None:
        raise UserError(
            "there is no microbatch calculator yet: initialize Megatron, "
            "or call rebuild_num_microbatches_calculator(args)"
        )
    return calculator


def _position(args: Any) -> int:
    if counted := getattr(args, "consumed_train_samples", None) or job.consumed_samples():
        return int(counted)
    old = _in_use()
    updated, consumed = _last_update
    return max(consumed if updated is old else 0, seam.position_of(old))
