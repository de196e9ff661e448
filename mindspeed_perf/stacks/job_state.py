"""Where each release keeps a running job's arguments, progress and calculator. It imports none of them."""

from __future__ import annotations

import sys
from typing import Any

from mindspeed_perf.stacks import releases
from mindspeed_perf.stacks.arguments import RUN_CONFIG_PARTS
from mindspeed_perf.stacks.hook_targets import GLOBAL_VARS_MODULES

_CALCULATOR = "_GLOBAL_NUM_MICROBATCHES_CALCULATOR"


def megatron_global(name: str) -> Any:
    for module in GLOBAL_VARS_MODULES:
        value = getattr(sys.modules.get(module), name, None)
        if value is not None:
            return value
    return None


def arguments() -> Any:
    """Megatron's parsed arguments; None before they are set, and in a loop on megatron.core alone."""
    return megatron_global("_GLOBAL_ARGS")


def option(name: str, default: Any = None) -> Any:
    """One setting, by its argument name. From 0.21 the run config overrules the arguments."""
    config = megatron_global("_GLOBAL_RUN_CONFIG")
    for source in (*(getattr(config, part, None) for part in RUN_CONFIG_PARTS), arguments()):
        value = getattr(source, name, None)
        if value is not None:
            return value
    return default


def finished_iterations() -> int | None:
    """From 0.21 a train state does the counting, and the arguments stand still."""
    state = megatron_global("_GLOBAL_TRAIN_STATE")
    count = getattr(state, "iteration", getattr(arguments(), "curr_iteration", None))
    return count if isinstance(count, int) else None


def consumed_samples() -> int | None:
    state = megatron_global("_GLOBAL_TRAIN_STATE") or arguments()
    return getattr(state, "consumed_train_samples", None)


def calculator() -> Any:
    """The microbatch calculator that Megatron's schedule reads, if there is one."""
    return getattr(_calculator_holder(), _CALCULATOR, None)


def microbatches() -> int | None:
    return getattr(calculator(), "num_micro_batches", None)


def install_calculator(replacement: Any) -> bool:
    """Returns False where there is no Megatron global to hold it."""
    holder = _calculator_holder()
    if holder is not None:
        setattr(holder, _CALCULATOR, replacement)
    return holder is not None


def _calculator_holder() -> Any:
    for layout in reversed(releases.LAYOUTS):
        # Later global_vars modules have a dead variable of the same name, but no builder module.
        if layout.builder_module in sys.modules and layout.holder_module in sys.modules:
            return sys.modules[layout.holder_module]
    return None


def group_roles() -> dict[int, list[str]]:
    """By the id of a process group, the globals in which Megatron keeps it, as `data_parallel_gloo`."""
    roles: dict[int, list[str]] = {}
    for name, value in list(getattr(sys.modules.get("megatron.core.parallel_state"), "__dict__", {}).items()):
        if name.startswith("_") and "_GROUP" in name:
            role = name.replace("_GROUPS", "").replace("_GROUP", "").strip("_").lower()
            for group in value if isinstance(value, list) else [value]:
                roles.setdefault(id(group), []).append(role)
    return roles


def has_training_graph(wrapper: Any) -> bool:
    """Until `FullCudaGraphWrapper` has one, it warms up through the schedule."""
    return wrapper.cuda_graph["training"] is not None


def loss_of(result: Any) -> Any:
    """`train_step` returns its losses first, on the last stage."""
    losses = result[0] if isinstance(result, tuple) and result else None
    if not isinstance(losses, dict):
        return None
    if "lm loss" in losses:
        return losses["lm loss"]
    return next((value for key, value in losses.items() if "loss" in str(key)), None)
