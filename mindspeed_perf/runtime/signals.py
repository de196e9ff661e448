"""What happens in a training loop, as the hooks announce it to the features that listen."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from typing import Any, Callable, List, Tuple

from mindspeed_perf.runtime.guard import Guard


class Signal(List[Tuple[Guard, Callable[..., Any]]]):
    """A list, so that a hot path can ask cheaply whether anyone listens."""

    def connect(self, guard: Guard, listener: Callable[..., Any]) -> None:
        self.append((guard, listener))

    def disconnect(self, guard: Guard) -> None:
        self[:] = [entry for entry in self if entry[0] is not guard]

    def emit(self, *arguments: Any) -> None:
        for guard, listener in self[:]:
            guard.attempt(listener, *arguments)


class StepCall:
    """A call of `train_step` or of a schedule that is about to run. Listeners may replace its arguments."""

    # Both functions begin with these.
    _PLACES = ("forward_step_func", "data_iterator", "model")

    def __init__(self, is_train_step: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.is_train_step = is_train_step
        self.args, self.kwargs = list(args), dict(kwargs)
        #: Runs when the call ends, however it ends.
        self.at_end = contextlib.ExitStack()

    def get(self, name: str) -> Any:
        place = self._PLACES.index(name)
        return self.args[place] if place < len(self.args) else self.kwargs.get(name)

    def replace(self, name: str, value: Any) -> None:
        place = self._PLACES.index(name)
        if place < len(self.args):
            self.args[place] = value
        elif name in self.kwargs:
            self.kwargs[name] = value


class Signals:
    def __init__(self) -> None:
        #: Megatron's set-up is far enough along to know the device and the ranks. Once per session.
        self.job_started = Signal()
        #: Megatron has made its timers anew, as at every start. An in-process restart does so again.
        self.set_up_began = Signal()
        #: Megatron has started afresh or loaded a checkpoint.
        self.job_resumed = Signal()
        #: With the `Recorder` of a launch that has just begun to be recorded.
        self.recording_began = Signal()
        #: With a StepCall. It comes before `step_began`, unless the job marks its own steps.
        self.step_called = Signal()
        #: With an ExitStack for its end: a schedule evaluates, between the steps of a loop on megatron.core.
        self.forward_only_called = Signal()
        #: With the iteration, counted from 1 as in Megatron's log.
        self.step_began = Signal()
        #: With the step's microbatches, inside a step that ran as one CUDA graph.
        self.graph_replayed = Signal()
        #: With a `recording.step.Detail` whose span has just started, to have it recorded with the step.
        self.detail_began = Signal()
        #: With what the detail step could not measure, and the seconds that its hooks took.
        self.detail_step_ended = Signal()
        #: With the iteration, and the step's loss if it has one: a number, or a tensor not yet read.
        self.step_ended = Signal()
        #: With "evaluate" or "checkpoint".
        self.phase_began = Signal()
        self.phase_ended = Signal()
        #: With the exception that left a step or a phase, in place of the signal for its end. A listener
        #: makes no device call, which could raise and hide that exception.
        self.raised = Signal()
        #: With one of Megatron's timers and its log level, at its first lookup and each one at level 0.
        self.timer_found = Signal()
        #: With the name and level of a timer that is above the log level, at its first lookup.
        self.timer_hidden = Signal()
        #: By timer name, with the span. These fire at every log level.
        self.timer_started: defaultdict[str, Signal] = defaultdict(Signal)
        self.timer_stopped: defaultdict[str, Signal] = defaultdict(Signal)
