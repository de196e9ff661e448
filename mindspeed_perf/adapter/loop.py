"""The training-loop seam: turns calls of Megatron's step, evaluation and checkpoint into signals."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from mindspeed_perf.adapter import job, signals
from mindspeed_perf.adapter.forward import ForwardStep
from mindspeed_perf.features import RECORDING, UPKEEP

Function = Callable[..., Any]
# A hook that was put back lies around its older self, so nested calls must count once.
_inside: set[str] = set()


class Loop:
    def __init__(self, before_step: Callable[[], None]) -> None:
        self._before_step = before_step
        self._iteration = 0
        self._quiet_timers: Any = None
        self.forward_step = ForwardStep()
        # Bound once: a hook knows its own wrappers by the identity of these.
        self.wrap_train_step = self._wrap_train_step
        self.wrap_schedule = self._wrap_schedule
        self.wrap_evaluate = functools.partial(self._wrap_phase, "evaluate")
        self.wrap_checkpoint = functools.partial(self._wrap_phase, "checkpoint")

    def begin_step(self, iteration: int | None = None) -> bool:
        """Returns False inside another step, which is then the one that counts."""
        if "step" in _inside:
            return False
        UPKEEP.attempt(self._before_step)
        if iteration is None:
            finished = UPKEEP.attempt(job.finished_iterations)
            iteration = (self._iteration if finished is None else finished) + 1
        self._iteration = iteration
        _inside.add("step")
        signals.step_began.emit(iteration)
        return True

    def end_step(self, loss: Any = None, error: BaseException | None = None) -> None:
        _inside.discard("step")
        if isinstance(error, Exception):
            signals.raised.emit(error)
        signals.step_ended.emit(self._iteration, loss)

    def _run_step(self, original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.begin_step():
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            self.end_step(error=error)
            raise
        self.end_step(RECORDING.attempt(_loss_of, result))
        return result

    def _wrap_train_step(self, original: Function) -> Function:
        @functools.wraps(original)
        def train_step(*args: Any, **kwargs: Any) -> Any:
            if "train_step" in _inside:
                return original(*args, **kwargs)
            args, kwargs = RECORDING.attempt(self._watch_forwards, args, kwargs) or (args, kwargs)
            _inside.add("train_step")
            try:
                return self._run_step(original, args, kwargs)
            finally:
                _inside.discard("train_step")

        return train_step

    def _wrap_schedule(self, original: Function) -> Function:
        """For a loop on megatron.core alone, which has no `train_step` and often no timers."""

        @functools.wraps(original)
        def schedule(*args: Any, **kwargs: Any) -> Any:
            if _inside - {"step"} or kwargs.get("forward_only"):
                return original(*args, **kwargs)
            args, kwargs = RECORDING.attempt(self._watch_forwards, args, kwargs) or (args, kwargs)
            lent_to = RECORDING.attempt(self._lend_timers, kwargs.get("model"))
            _inside.add("schedule")
            try:
                return self._run_step(original, args, kwargs)
            finally:
                _inside.discard("schedule")
                if lent_to is not None:
                    lent_to.timers = None

        return schedule

    def _watch_forwards(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        model = args[2] if len(args) > 2 else kwargs.get("model")
        if args and callable(args[0]):
            return (self.forward_step.around(args[0], model), *args[1:]), kwargs
        if "forward_step_func" in kwargs:
            return args, {
                **kwargs,
                "forward_step_func": self.forward_step.around(kwargs["forward_step_func"], model),
            }
        return args, kwargs

    def _lend_timers(self, model: Any) -> Any:
        """Returns the config that was lent timers, if it had none."""
        config = sys.modules["megatron.core.utils"].get_model_config(
            model[0] if isinstance(model, list) else model
        )
        module = sys.modules.get("megatron.core.timers")
        if config.timers is not None or module is None:
            return None
        self._quiet_timers = config.timers = self._quiet_timers or module.Timers(0, "minmax")
        return config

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


def _loss_of(result: Any) -> Any:
    """`train_step` returns its losses first, on the last stage."""
    losses = result[0] if isinstance(result, tuple) and result else None
    if not isinstance(losses, dict):
        return None
    return losses.get("lm loss", next((value for key, value in losses.items() if "loss" in str(key)), None))
