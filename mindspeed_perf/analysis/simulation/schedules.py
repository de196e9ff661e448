"""The pipeline schedules that the analysis knows. Under any other, it gives no estimate and no formula."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from mindspeed_perf.analysis.numbers import ratio
from mindspeed_perf.schema.spans import SpanKind


class Action(NamedTuple):
    #: FORWARD or BACKWARD.
    kind: SpanKind
    chunk: int
    microbatch: int


@dataclass(frozen=True)
class Schedule:
    #: As a run's header has it.
    name: ClassVar[str]
    stages: int
    chunks: int = 1
    #: How many microbatches go through every chunk before the next ones start. None: as many as stages.
    microbatch_group: int | None = None

    @property
    def group_size(self) -> int:
        return self.microbatch_group or self.stages

    def actions(self, stage: int, microbatches: int) -> list[Action]:
        """In a rank's order: some forwards, then forwards and backwards in turn, then the rest."""
        order = [
            (chunk, microbatch)
            for first in range(0, microbatches, self.group_size)
            for chunk in range(self.chunks)
            for microbatch in range(first, min(first + self.group_size, microbatches))
        ]
        forwards = [Action(SpanKind.FORWARD, chunk, microbatch) for chunk, microbatch in order]
        backwards = [Action(SpanKind.BACKWARD, self.chunks - 1 - chunk, number) for chunk, number in order]
        warm_up = min(self.warm_up_forwards(stage), len(order))
        in_turn = [action for pair in zip(forwards[warm_up:], backwards) for action in pair]
        return forwards[:warm_up] + in_turn + backwards[len(order) - warm_up :]

    def bubble_fraction(self, microbatches: float) -> float:
        """The share of the schedule in which a stage is idle, with equal stages and free transfers."""
        return ratio(self.stages - 1, self.chunks * microbatches + self.stages - 1)

    def warm_up_forwards(self, stage: int) -> int:
        raise NotImplementedError


class NoPipeline(Schedule):
    name = "none"

    def bubble_fraction(self, microbatches: float) -> float:
        return 0.0

    def warm_up_forwards(self, stage: int) -> int:
        return 0


class OneForwardOneBackward(Schedule):
    name = "1f1b"

    def warm_up_forwards(self, stage: int) -> int:
        return self.stages - stage - 1


class Interleaved(Schedule):
    name = "interleaved"

    def warm_up_forwards(self, stage: int) -> int:
        return 2 * (self.stages - stage - 1) + (self.chunks - 1) * self.group_size


def schedule_named(name: str, stages: int, chunks: int) -> Schedule | None:
    for schedule in (NoPipeline, OneForwardOneBackward, Interleaved):
        if schedule.name == name:
            return schedule(stages, chunks)
    return None


def schedule_for(stages: int, chunks: int, microbatch_group: int | None = None) -> Schedule:
    """The one that Megatron picks."""
    if stages == 1:
        return NoPipeline(1)
    return Interleaved(stages, chunks, microbatch_group) if chunks > 1 else OneForwardOneBackward(stages)
