"""The pipeline schedules that the analysis knows. Under any other, it gives no estimate and no formula."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from mindspeed_perf.analysis.numbers import ratio


@dataclass(frozen=True)
class Schedule:
    #: As a run's header has it.
    name: ClassVar[str]
    stages: int
    chunks: int = 1

    def bubble_fraction(self, microbatches: float) -> float:
        """The share of the schedule in which a stage is idle, with equal stages and free transfers."""
        raise NotImplementedError


class NoPipeline(Schedule):
    name = "none"

    def bubble_fraction(self, microbatches: float) -> float:
        return 0.0


class OneForwardOneBackward(Schedule):
    name = "1f1b"

    def bubble_fraction(self, microbatches: float) -> float:
        return ratio(self.stages - 1, microbatches + self.stages - 1)


class Interleaved(Schedule):
    name = "interleaved"

    def bubble_fraction(self, microbatches: float) -> float:
        return ratio(self.stages - 1, self.chunks * microbatches + self.stages - 1)


def schedule_named(name: str, stages: int, chunks: int) -> Schedule | None:
    for schedule in (NoPipeline, OneForwardOneBackward, Interleaved):
        if schedule.name == name:
            return schedule(stages, chunks)
    return None
