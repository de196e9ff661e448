"""What one look at a running job gives. A figure that is not known is None."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from mindspeed_perf.analysis.accounting.parts import Parts
from mindspeed_perf.analysis.diagnosis import Diagnosis
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.summary import Summary
from mindspeed_perf.analysis.verdict import Verdict
from mindspeed_perf.schema.layout import Rank


class Phase(str, enum.Enum):
    """What the job is doing. A job that hangs or died stays in the phase in which that happened."""

    #: No run has been seen yet.
    WAITING = "waiting"
    #: Until the latest launch has finished a step.
    STARTUP = "startup"
    TRAINING = "training"
    CHECKPOINT = "checkpoint"
    EVALUATION = "evaluation"
    #: Every rank finished in good order.
    ENDED = "ended"
    UNREADABLE = "unreadable"


@dataclass(frozen=True)
class Step:
    number: int
    #: The median over the ranks.
    step_ms: float | None
    #: None also if it was no finite number.
    loss: float | None
    #: When it ended, on the job's clock.
    end_s: float | None


@dataclass(frozen=True)
class MemoryHeadroom:
    """Of the device with the least room."""

    place: Rank
    peak_allocated_bytes: int
    peak_reserved_bytes: int | None

    @property
    def free_bytes(self) -> int | None:
        total_bytes = self.place.total_bytes
        return max(0, total_bytes - self.peak_allocated_bytes) if total_bytes else None

    @property
    def free_fraction(self) -> float | None:
        return None if self.free_bytes is None else self.free_bytes / (self.place.total_bytes or 1)


@dataclass(frozen=True)
class RankPace:
    place: Rank
    #: Forwards and backwards, in a step.
    compute_ms: float
    #: Over the median of its stage's ranks; of all ranks if it has its stage to itself. 0.2 is 20% slower.
    excess_fraction: float


@dataclass(frozen=True)
class Snapshot:
    #: Where there is a summary, this is `judge(summary, diagnosis)`. Otherwise it is inconclusive.
    verdict: Verdict
    phase: Phase
    #: How long the phase has lasted, as far as is known.
    phase_s: float = 0.0
    #: Why there is no run, while waiting or unreadable.
    problem: str | None = None
    #: These four are None while waiting or unreadable.
    run: StepTable | None = None
    rows: Array | None = None
    summary: Summary | None = None
    diagnosis: Diagnosis | None = None
    #: The latest steps, the oldest first. They are kept while the directory is unreadable.
    history: list[Step] = field(default_factory=list)
    #: Over the latest few steps.
    samples_per_second: float | None = None
    tokens_per_second: float | None = None
    mfu_fraction: float | None = None
    #: Of the whole job.
    goodput_fraction: float | None = None
    time_fractions: Parts | None = None
    #: The job's last step, and the time until then at its present speed.
    planned_steps: int | None = None
    time_left_s: float | None = None
    memory: MemoryHeadroom | None = None
    #: A few, the slowest first. Being listed does not make a rank a suspect.
    slowest_ranks: list[RankPace] = field(default_factory=list)

    @property
    def last_step(self) -> Step | None:
        return self.history[-1] if self.history else None
