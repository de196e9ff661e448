"""The training-loop seam: turns calls of Megatron's step, evaluation and checkpoint into signals."""

from __future__ import annotations

import functools
from typing import Any, Callable

from mindspeed_perf.adapter import job, signals

Function = Callable[..., Any]
# A hook that was put back lies around its older self, so nested calls must count once.
_inside: set[str] = set()


class Loop:
    def __init__(self, before_step: Callable[[], None]) -> None:
        self._before_step = before_step
        self._iteration = 0
        self.wrap_train_step = self._wrap_train_step
        self.wrap_evaluate = functools.partial(self._wrap_phase, "evaluate")
        self.wrap_checkpoint = functools.partial(self._wrap_phase, "checkpoint")

    def _wrap_train_step(self, original: Function) -> Function:
        @functools.wraps(original)
        def train_step(*args: Any, **kwargs: Any) -> Any:
            if "step" in _inside:
                return original(*args, **kwargs)
            self._before_step()
            finished = job.finished_iterations()
            self._iteration = (self._iteration if finished is None else finished) + 1
            _inside.add("step")
            result = None
            try:
                signals.step_began.emit(self._iteration)
                result = original(*args, **kwargs)
                return result
            except Exception as error:
                signals.raised.emit(error)
                raise
            finally:
                _inside.discard("step")
                signals.step_ended.emit(self._iteration, result)

        return train_step

    def _wrap_phase(self, phase: str, original: Function) -> Function:
        @functools.wraps(original)
        def run_phase(*args: Any, **kwargs: Any) -> Any:
            if phase in _inside:
                return original(*args, **kwargs)
            _inside.add(phase)
            try:
                signals.phase_began.emit(phase)
                return original(*args, **kwargs)
            except Exception as error:
                signals.raised.emit(error)
                raise
            finally:
                _inside.discard(phase)
                signals.phase_ended.emit(phase)

        return run_phase
