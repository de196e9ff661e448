"""Says so when a job trains and no step is recorded, as in a loop that is not Megatron's."""

from __future__ import annotations

import collections
from types import ModuleType
from typing import Any

import wrapt

from mindspeed_perf.runtime import compiling, notices

# Megatron steps an optimizer once, before training, when it loads a checkpoint.
_STEPS_BEFORE_NOTICE = 3
_NOTICE = (
    "this job trains without Megatron's loop, so nothing is recorded; "
    "put `with mindspeed_perf.record_step():` around each training step"
)


class MissingLoopNotice:
    def __init__(self) -> None:
        self._watching = False
        self._handle: Any = None
        self._steps_of: collections.Counter[int] = collections.Counter()

    def watch(self) -> None:
        self._watching = True
        wrapt.register_post_import_hook(self._optimizers_loaded, "torch.optim.optimizer")

    def stop_watching(self) -> None:
        handle, self._watching, self._handle = self._handle, False, None
        if handle is not None:
            handle.remove()

    def _optimizers_loaded(self, module: ModuleType) -> None:
        if self._watching and hasattr(module, "register_optimizer_step_post_hook"):
            self._handle = module.register_optimizer_step_post_hook(self._optimizer_stepped)

    def _optimizer_stepped(self, optimizer: Any, args: object, kwargs: object) -> None:
        is_compiling = compiling.check()
        # A compiled step would be compiled again for each count.
        if is_compiling() or not self._watching:
            return
        self._steps_of[id(optimizer)] += 1
        if self._steps_of[id(optimizer)] >= _STEPS_BEFORE_NOTICE:
            self._watching = False  # The hook stays, since torch is iterating over its hooks.
            notices.advise(_NOTICE)
