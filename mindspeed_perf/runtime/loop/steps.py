"""Turns calls of Megatron's step, evaluation and checkpoint into signals."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any, Callable, Iterator

from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.runtime.loop.timer_lookup import TimerLookup
from mindspeed_perf.runtime.signals import Signals, StepCall
from mindspeed_perf.runtime.timing.stopwatch import Stopwatch
from mindspeed_perf.schema.spans import SpanKind
from mindspeed_perf.stacks import job_state

Function = Callable[..., Any]


class Steps:
    def __init__(
        self, signals: Signals, upkeep: Guard, lookup: TimerLookup, before_step: Callable[[], None]
    ) -> None:
        self._signals = signals
        self._upkeep = upkeep
        self._lookup = lookup
        self._before_step = before_step
        self._iteration = 0
        self._in_step = False
        self._thread: int | None = None
        # The hooked functions that are running. A hook that was put back lies around its older self.
        self._inside: set[str] = set()
        self._graph_watch = Stopwatch("full-iteration-graph", essential=False, kind=SpanKind.OTHER)

    def begin(self, iteration: int | None = None) -> bool:
        """Returns False inside another step, which is then the one that counts."""
        if self._in_step:
            return False
        with self._announcing_errors():
            self._upkeep.attempt(self._before_step)
            if iteration is None:
                finished = self._upkeep.attempt(job_state.finished_iterations)
                iteration = (self._iteration if finished is None else finished) + 1
            self._iteration = iteration
            self._signals.step_began.emit(iteration)
        self._in_step, self._thread = True, threading.get_ident()
        return True

    def end(self, loss: Any = None, error: BaseException | None = None) -> None:
        self._in_step = False
        if error is not None:
            self._announce(error)
            return
        with self._announcing_errors():
            self._upkeep.attempt(self._lookup.close_shadows)
            self._signals.step_ended.emit(self._iteration, loss)

    def wrap_train_step(self, original: Function) -> Function:
        @functools.wraps(original)
        def train_step(*args: Any, **kwargs: Any) -> Any:
            if "train_step" in self._inside:
                return original(*args, **kwargs)
            return self._run_step(original, StepCall(True, args, kwargs))

        return train_step

    def wrap_schedule(self, original: Function) -> Function:
        """For a loop on megatron.core alone, which has no `train_step`."""

        @functools.wraps(original)
        def schedule(*args: Any, **kwargs: Any) -> Any:
            return self._run_schedule(original, args, kwargs)

        return schedule

    def wrap_graph(self, original: Function) -> Function:
        """A full-iteration graph replays without calling the schedule, so its wrapper stands for that."""

        @functools.wraps(original)
        def call(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("forward_only") or self._graph_watch.span is not None:
                return self._run_schedule(functools.partial(original, wrapper), args, kwargs)
            return self._run_schedule(functools.partial(self._run_graph, original, wrapper), args, kwargs)

        return call

    def wrap_phase(self, phase: str, original: Function) -> Function:
        @functools.wraps(original)
        def run_phase(*args: Any, **kwargs: Any) -> Any:
            # A checkpoint that is saved in the background pauses nothing.
            if phase in self._inside or self._thread not in (None, threading.get_ident()):
                return original(*args, **kwargs)
            with self._announcing_errors():
                self._inside.add(phase)
                try:
                    self._signals.phase_began.emit(phase)
                    result = original(*args, **kwargs)
                finally:
                    self._inside.discard(phase)
                self._signals.phase_ended.emit(phase)
                return result

        return run_phase

    def _run_schedule(self, original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._inside:
            return original(*args, **kwargs)
        if not kwargs.get("forward_only"):
            return self._run_step(original, StepCall(False, args, kwargs))
        with contextlib.ExitStack() as at_end:
            if not self._in_step:
                self._signals.forward_only_called.emit(at_end)
            return original(*args, **kwargs)

    def _run_graph(self, original: Function, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        watch = self._graph_watch
        result = watch.stop_after(watch.start(), original, wrapper, *args, **kwargs)
        if self._upkeep.attempt(job_state.has_training_graph, wrapper):
            self._signals.graph_replayed.emit(kwargs.get("num_microbatches"))
        return result

    def _run_step(self, original: Function, call: StepCall) -> Any:
        name = "train_step" if call.is_train_step else "schedule"
        with call.at_end:
            self._inside.add(name)
            call.at_end.callback(self._inside.discard, name)
            self._signals.step_called.emit(call)
            if not self.begin():
                return original(*call.args, **call.kwargs)
            try:
                result = original(*call.args, **call.kwargs)
            except BaseException as error:
                self.end(error=error)
                raise
            self.end(self._upkeep.attempt(job_state.loss_of, result))
            return result

    @contextlib.contextmanager
    def _announcing_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._announce(error)
            raise

    def _announce(self, error: BaseException) -> None:
        self._signals.raised.emit(error)
        self._upkeep.attempt(self._lookup.interrupt_shadows)  # Listeners first note which spans were open.
