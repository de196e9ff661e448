"""What a cause reports: where, the evidence in numbers, and what to change. `report/` puts it into words."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, Generic, Sequence, TypeVar

from mindspeed_perf.analysis.episodes import Episode
from mindspeed_perf.analysis.gains import Fix, share_in_steps
from mindspeed_perf.analysis.planning.planner import Prediction
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.schema.layout import Rank
from mindspeed_perf.stacks.launch_options import FlagChange


class Evidence:
    """Each cause has a dataclass of its own, beside the code that finds it."""

    #: The cause's name in JSON.
    cause: ClassVar[str]
    #: False for time that a job loses by design.
    is_fault: ClassVar[bool] = True
    #: False for time that is no part of any step's.
    is_inside_steps: ClassVar[bool] = True
    #: It makes some steps far longer than others, even while it lasts.
    varies_by_step: ClassVar[bool] = False

    @property
    def lengthens_steps(self) -> bool:
        return self.is_fault and self.is_inside_steps

    @property
    def explains_slow_compute(self) -> bool:
        """Whether it says why the forwards and backwards of its ranks take longer."""
        return False

    @property
    def reaches_next_step(self) -> bool:
        """Whether other ranks may wait for it in the step after its own."""
        return False


EvidenceT = TypeVar("EvidenceT", bound=Evidence, covariant=True)


@dataclass(frozen=True)
class Remedy:
    flags: FlagChange = FlagChange()  # noqa: RUF009 (a tuple cannot change)
    #: An environment variable, and the value to give it.
    setting: tuple[str, str] | None = None
    hosts_to_check: tuple[str, ...] = ()
    #: The job's checkpoint does not load after the change.
    convert_checkpoint: bool = False
    #: Of the job with the flags, if they are the planner's.
    prediction: Prediction | None = None
    #: The flags cannot be combined with those of the findings before this one.
    is_alternative: bool = False

    @classmethod
    def of(cls, prediction: Prediction) -> Remedy:
        convert = prediction.consequences.convert_checkpoint
        return cls(prediction.flags, convert_checkpoint=convert, prediction=prediction)


@dataclass(frozen=True)
class Finding(Generic[EvidenceT]):
    evidence: EvidenceT
    #: In order of rank. Empty where the whole job is concerned.
    places: Sequence[Rank]
    episode: Episode
    #: The share of its episode's time that fixing this alone would save. None if no estimate can be trusted.
    gain_fraction: float | None
    remedy: Remedy = Remedy()
    #: Orders a finding that has no estimated gain.
    rough_gain: float = 0.0
    fix: Fix | None = None
    #: The gain in its latest steps.
    latest_gain: float = 0.0
    #: The planner's gain for the remedy. It knows of no other fault, so it counts only where there is none.
    planned_gain: float | None = None
    #: The gain once the first finding is fixed, if that hides much of it.
    gain_after_first: float | None = None
    #: It has ended the job or soon will, so it comes before any gain.
    is_urgent: bool = False

    def over_all_time(self, run: StepTable) -> Finding[EvidenceT]:
        """A cause inside the steps gains nothing while the job saves or evaluates."""
        if not self.evidence.lengthens_steps:
            return self
        share = share_in_steps(run, self.episode.between)
        gain = None if self.gain_fraction is None else self.gain_fraction * share
        return replace(
            self, gain_fraction=gain, rough_gain=self.rough_gain * share, latest_gain=self.latest_gain * share
        )

    @property
    def best_estimate(self) -> float:
        return self.rough_gain if self.gain_fraction is None else self.gain_fraction

    @property
    def has_changed(self) -> bool:
        """Whether its latest steps lose clearly more, or less, than its episode does on average."""
        low, high = sorted((self.best_estimate, self.latest_gain))
        return self.continues and self.episode.is_lasting and low > 0 and high >= 1.3 * low + 0.02

    @property
    def continues(self) -> bool:
        return self.episode.continues

    @property
    def cause(self) -> str:
        return self.evidence.cause

    @property
    def ranks(self) -> list[int]:
        return [place.rank for place in self.places]

    @property
    def stage(self) -> int | None:
        """None unless all its ranks are on one stage."""
        stages = {place.stage for place in self.places}
        return stages.pop() if len(stages) == 1 else None


def hosts_of(places: Sequence[Rank]) -> tuple[str, ...]:
    return tuple(sorted({place.host for place in places} - {""}))
