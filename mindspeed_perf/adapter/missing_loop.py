"""Says so when a job trains and no step is recorded, as in a loop that is not Megatron's."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import wrapt

from mindspeed_perf import notices
from mindspeed_perf.adapter import compiling
from mindspeed_perf.features import RECORDING

# Megatron steps an optimizer once, before training, when it loads a checkpoint.
_STEPS_BEFORE_NOTICE = 3
NOTICE = (
    "this job trains without Megatron's loop, so nothing is recorded; "
    "put `with mindspeed_perf.record_step():` around each training step"
)

_watching = False
_handle: Any = None
_steps_of: dict[int, int] = {}


def watch() -> None:
    global _watching
    _watching = True
    wrapt.register_post_import_hook(_optimizers_loaded, "torch.optim.optimizer")


def stop_watching() -> None:
    global _watching, _handle
    handle, _watching, _handle = _handle, False, None
    _steps_of.clear()
    if handle is not None:
        handle.remove()


def _optimizers_loaded(module: ModuleType) -> None:
    global _handle
    if _watching and _handle is None and hasattr(module, "register_optimizer_step_post_hook"):
        _handle = module.register_optimizer_step_post_hook(_optimizer_stepped)


def _optimizer_stepped(optimizer: Any, args: object, kwargs: object) -> None:
    """The hook stays after the notice, since torch is iterating over its hooks."""
    global _watching
    # A compiled step would be compiled again for each count.
    if not _watching or compiling.check()():
        return
    steps = _steps_of[id(optimizer)] = _steps_of.get(id(optimizer), 0) + 1
    if steps >= _STEPS_BEFORE_NOTICE and RECORDING.active:
        _watching = False
        notices.advise(NOTICE)
