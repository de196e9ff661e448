"""What happens in a training loop, as announced by the seams to the features that listen."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Callable, List, Tuple

from mindspeed_perf.features import Feature


class Signal(List[Tuple[Feature, Callable[..., Any]]]):
    """A list, so that a hot path can ask cheaply whether anyone listens."""

    def connect(self, feature: Feature, listener: Callable[..., Any]) -> None:
        self.append((feature, listener))

    def disconnect(self, feature: Feature) -> None:
        self[:] = [entry for entry in self if entry[0] is not feature]

    def emit(self, *arguments: Any) -> None:
        for feature, listener in self[:]:
            feature.attempt(listener, *arguments)


#: Megatron's set-up is far enough along to know the device and the ranks. Once per process.
job_started = Signal()
#: Megatron has started afresh or loaded a checkpoint.
job_resumed = Signal()
#: With the iteration, counted from 1 as in Megatron's log, and whether we hold all of the step's loaders.
step_began = Signal()
#: With the iteration, and the step's loss if it has one: a number, or a tensor not yet read.
step_ended = Signal()
#: With the step's microbatches, inside a step that ran as one CUDA graph.
graph_replayed = Signal()
#: With the exception that left a step or a phase, in place of the signal for its end. A listener makes no
#: device call, which could raise and hide that exception.
raised = Signal()
#: With "evaluate" or "checkpoint".
phase_began = Signal()
phase_ended = Signal()
#: By timer name, with the span. These fire at every log level.
timer_started: defaultdict[str, Signal] = defaultdict(Signal)
timer_stopped: defaultdict[str, Signal] = defaultdict(Signal)


def everything() -> list[Signal]:
    named = [value for value in globals().values() if isinstance(value, Signal)]
    return [*named, *timer_started.values(), *timer_stopped.values()]
