"""Marking the steps of a loop that does not use Megatron's `train_step`."""

from __future__ import annotations

import operator
from typing import Any

from mindspeed_perf.runtime import session


class record_step:
    """`with record_step() as step:` around one training step; set `step.loss` inside to record it.

    It does nothing unless `mindspeed_perf.patch` has been imported.
    """

    def __init__(self, iteration: int | None = None) -> None:
        self.loss: Any = None
        self._iteration = None if iteration is None else operator.index(iteration)
        self._steps: Any = None

    def __enter__(self) -> record_step:
        current = session.current()
        began = current.applied and current.steps().begin(self._iteration)
        self._steps = current.steps() if began else None
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._steps is not None:
            self._steps.end(self.loss, error)
