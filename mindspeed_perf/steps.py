"""Marking the steps of a loop that does not use Megatron's `train_step`."""

from __future__ import annotations

import operator
from typing import Any

from mindspeed_perf.adapter import lifecycle


class record_step:
    """`with record_step() as step:` around one training step; set `step.loss` inside to record it.

    It does nothing unless `mindspeed_perf.patch` has been imported.
    """

    def __init__(self, iteration: int | None = None) -> None:
        self.loss: Any = None
        self._iteration = None if iteration is None else operator.index(iteration)
        self._loop: Any = None

    def __enter__(self) -> record_step:
        loop = lifecycle.loop()
        self._loop = loop if loop is not None and loop.begin_step(self._iteration) else None
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._loop is not None:
            self._loop.end_step(self.loss, error)
