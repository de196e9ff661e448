"""The training-loop seam: turns calls of Megatron's step, evaluation and checkpoint into signals."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, Callable, Dict, Iterator, Tuple

from mindspeed_perf import run_format as rf
from mindspeed_perf.adapter import data, job, signals
from mindspeed_perf.adapter.forward import ForwardStep
from mindspeed_perf.features import RECORDING, UPKEEP
from mindspeed_perf.timing.stopwatch import Stopwatch

Function = Callable[..., Any]
Arguments = Tuple[Any, ...]
Keywords = Dict[str, Any]
# A hook that was put back lies around its older self, so nested calls must count once.
_inside: set[str] = set()
_GRAPH = Stopwatch("full-iteration-graph", essential=False, kind=rf.OTHER)


class Loop:
    def __init__(self, before_step: Callable[[], None]) -> None:
        self._before_step = before_step
        self._iteration = 0
        self._quiet_timers: Any = None
        self.forward_step = ForwardStep()
        # Bound once: a hook knows its own wrappers by the identity of these.
        self.wrap_train_step = self._wrap_train_step
        self.wrap_schedule = self._wrap_schedule
        self.wrap_graph = self._wrap_graph
        self.wrap_evaluate = functools.partial(self._wrap_phase, "evaluate")
        self.wrap_checkpoint = functools.partial(self._wrap_phase, "checkpoint")

    def begin_step(self, iteration: int | None = None, sees_loader: bool = False) -> bool:
        """Returns False inside another step, which is then the one that counts."""
        if "step" in _inside:
            return False
        with _announcing_errors():
            UPKEEP.attempt(self._before_step)
            if iteration is None:
                finished = UPKEEP.attempt(job.finished_iterations)
                iteration = (self._iteration if finished is None else finished) + 1
            self._iteration = iteration
            signals.step_began.emit(iteration, sees_loader)
        _inside.add("step")
        return True

    def end_step(self, loss: Any = None, error: BaseException | None = None) -> None:
        _inside.discard("step")
        if error is not None:
            signals.raised.emit(error)
            return
        with _announcing_errors():
            signals.step_ended.emit(self._iteration, loss)

    def _run_step(self, name: str, original: Function, args: Arguments, kwargs: Keywords) -> Any:
        """`train_step` and the schedules both begin with the forward function, the iterator and the model."""
        with contextlib.ExitStack() as at_end:
            _inside.add(name)
            at_end.callback(_inside.discard, name)
            sees_loader = name == "train_step" and bool(RECORDING.attempt(_gets_real_loader, args, kwargs))
            args, kwargs = RECORDING.attempt(self._watch_arguments, args, kwargs, at_end) or (args, kwargs)
            if name == "schedule":
                RECORDING.attempt(self._lend_timers, kwargs.get("model"), at_end)
            if not self.begin_step(sees_loader=sees_loader):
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
            return self._run_step("train_step", original, args, kwargs)

        return train_step

    def _wrap_schedule(self, original: Function) -> Function:
        """For a loop on megatron.core alone, which has no `train_step` and often no timers."""

        @functools.wraps(original)
        def schedule(*args: Any, **kwargs: Any) -> Any:
            return self._run_schedule(original, args, kwargs)

        return schedule

    def _run_schedule(self, original: Function, args: Arguments, kwargs: Keywords) -> Any:
        if _inside - {"step"} or kwargs.get("forward_only"):
            return original(*args, **kwargs)
        return self._run_step("schedule", original, args, kwargs)

    def _wrap_graph(self, original: Function) -> Function:
        """A full-iteration graph replays without calling the schedule, so its wrapper stands for that."""

        @functools.wraps(original)
        def call(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
            def run(*args: Any, **kwargs: Any) -> Any:
                result = _GRAPH.stop_after(_GRAPH.start(), original, wrapper, *args, **kwargs)
                RECORDING.attempt(_announce_replay, wrapper, kwargs)
                return result

            if kwargs.get("forward_only") or _GRAPH.span is not None:
                return original(wrapper, *args, **kwargs)
            return self._run_schedule(run, args, kwargs)

        return call

    def _watch_arguments(
        self, args: Arguments, kwargs: Keywords, at_end: contextlib.ExitStack
    ) -> tuple[Arguments, Keywords]:
        model = args[2] if len(args) > 2 else kwargs.get("model")
        positional, named = list(args), dict(kwargs)
        if args and callable(args[0]):
            positional[0] = self.forward_step.around(args[0], model)
        elif "forward_step_func" in kwargs:
            named["forward_step_func"] = self.forward_step.around(kwargs["forward_step_func"], model)
        if len(args) > 1:
            positional[1] = self.forward_step.iterators.for_step(args[1], at_end)
        elif "data_iterator" in kwargs:
            named["data_iterator"] = self.forward_step.iterators.for_step(kwargs["data_iterator"], at_end)
        return tuple(positional), named

    def _lend_timers(self, model: Any, at_end: contextlib.ExitStack) -> None:
        config = sys.modules["megatron.core.utils"].get_model_config(
            model[0] if isinstance(model, list) else model
        )
        module = sys.modules.get("megatron.core.timers")
        if config.timers is None and module is not None:
            self._quiet_timers = config.timers = self._quiet_timers or module.Timers(0, "minmax")
            at_end.callback(setattr, config, "timers", None)

    def _wrap_phase(self, phase: str, original: Function) -> Function:
        @functools.wraps(original)
        def run_phase(*args: Any, **kwargs: Any) -> Any:
            if phase in _inside:
                return original(*args, **kwargs)
            with _announcing_errors():
                _inside.add(phase)
                try:
                    signals.phase_began.emit(phase)
                    result = original(*args, **kwargs)
                finally:
                    _inside.discard(phase)
                signals.phase_ended.emit(phase)
                return result

        return run_phase


@contextlib.contextmanager
def _announcing_errors() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        signals.raised.emit(error)
        raise


def _gets_real_loader(args: Arguments, kwargs: Keywords) -> bool:
    """If so, a step that reads nothing has waited for nothing, as on a middle stage."""
    given = args[1] if len(args) > 1 else kwargs.get("data_iterator")
    return not any(map(data.is_preloaded, given if isinstance(given, list) else [given]))


def _announce_replay(wrapper: Any, kwargs: Keywords) -> None:
    if wrapper.cuda_graph["training"] is not None:  # Until then it warms up through the schedule.
        signals.graph_replayed.emit(kwargs.get("num_microbatches"))


def _loss_of(result: Any) -> Any:
    """`train_step` returns its losses first, on the last stage."""
    losses = result[0] if isinstance(result, tuple) and result else None
    if not isinstance(losses, dict):
        return None
    return losses.get("lm loss", next((value for key, value in losses.items() if "loss" in str(key)), None))
