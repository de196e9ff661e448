"""Where finished steps go."""

from __future__ import annotations

from typing import ClassVar, NamedTuple, Protocol, Sequence

from mindspeed_perf.schema.details import Group
from mindspeed_perf.schema.step_figures import StepFigures


class FinishedStep(NamedTuple):
    figures: StepFigures
    #: Packed records.
    spans: bytes = b""
    details: bytes = b""
    #: The launch's span names and process groups so far. The records hold places in these.
    names: Sequence[str] = ()
    groups: Sequence[Group] = ()


class Sink(Protocol):
    """Called on the writer's thread. An error turns off only the sink that raised it."""

    #: How a warning names it.
    name: ClassVar[str]

    def write(self, steps: Sequence[FinishedStep]) -> None: ...

    def close(self) -> None: ...
