"""Joins a configuration's flags, step time and memory into a prediction."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Sequence

from mindspeed_perf.analysis.details.breakdown import Breakdown
from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.planning.estimate import Estimate
from mindspeed_perf.analysis.planning.memory import Fit, MemoryModel
from mindspeed_perf.analysis.planning.recorded_job import RecordedJob, Unread, recorded_job
from mindspeed_perf.analysis.planning.time import TimeModel
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.stacks.configuration.choices import Configuration, Refusal
from mindspeed_perf.stacks.configuration.consequences import Consequences, consequences
from mindspeed_perf.stacks.configuration.flags import flags_for
from mindspeed_perf.stacks.configuration.growing_batch import full_batch_size
from mindspeed_perf.stacks.configuration.what_if import what_if
from mindspeed_perf.stacks.launch_options import FlagChange


@dataclass(frozen=True)
class Prediction:
    configuration: Configuration
    #: What turns the recorded launch into this one.
    flags: FlagChange
    step_ms: Estimate
    #: The share of a sample's time that is saved. Its low end is the slow one.
    gain: Estimate
    #: Allocated, by stage, on its fullest rank. None without memory figures.
    peak_bytes: list[Estimate] | None
    fit: Fit
    consequences: Consequences


class Planner:
    def __init__(self, job: RecordedJob, at_full_batch: bool = True) -> None:
        """While the batch size ramps up, it plans for the full size: most of the job will run with that."""
        self.job = job
        #: The job as it is, which gains and flags start from.
        self.configuration = job.configuration
        if at_full_batch:
            full = full_batch_size(job.options, job.configuration)
            self.configuration = replace(job.configuration, global_batch_size=full)
        self.time, self.memory = TimeModel(job), MemoryModel(job)
        self.runs_on_cpu = job.run.header.device_kind == "cpu"
        self._flags: dict[Configuration, FlagChange] = {}

    @property
    def notes(self) -> list[Note]:
        """What the models assumed."""
        return [*self.time.notes, *self.memory.notes]

    @cached_property
    def current(self) -> Prediction:
        (step_ms,) = self.time.step_ms([self.configuration])
        return self._prediction(self.configuration, FlagChange(), step_ms)

    def predict(self, configurations: Sequence[Configuration]) -> list[Prediction]:
        """Raises `Refusal` if the stack would refuse one of them."""
        flags = [self.flags(configuration) for configuration in configurations]
        return list(map(self._prediction, configurations, flags, self.time.step_ms(configurations)))

    def what_if(
        self, words: Sequence[str], devices: int | None = None, without: Sequence[str] = ()
    ) -> Prediction:
        """The launch with Megatron's flags in `words` laid over it, and those in `without` taken away."""
        job = self.job
        target, flags = what_if(job.options, job.run.layout, self.configuration, words, devices, without)
        return self._prediction(target, flags, self.time.step_ms([target])[0])

    def flags(self, configuration: Configuration) -> FlagChange:
        """Raises `Refusal`."""
        if configuration not in self._flags:
            job = self.job
            self._flags[configuration] = flags_for(
                job.options, job.run.layout, self.configuration, configuration
            )
        return self._flags[configuration]

    def accepts(self, configuration: Configuration) -> bool:
        """Whether the stack would run it."""
        try:
            self.flags(configuration)
        except Refusal:
            return False
        return True

    def is_safe(self, prediction: Prediction) -> bool:
        """It fits even at the high end of its range, or the run has nothing to check that with."""
        return prediction.fit in (Fit.YES, Fit.UNKNOWN)

    def _gain(self, configuration: Configuration, step_ms: Estimate) -> Estimate:
        current = self.configuration
        if configuration == current:
            return Estimate(0.0, 0.0, 0.0)
        now_ms = self.current.step_ms.value * configuration.global_batch_size / current.global_batch_size
        return Estimate(1 - step_ms.value / now_ms, 1 - step_ms.high / now_ms, 1 - step_ms.low / now_ms)

    def _prediction(self, configuration: Configuration, flags: FlagChange, step_ms: Estimate) -> Prediction:
        return Prediction(
            configuration,
            flags,
            step_ms,
            self._gain(configuration, step_ms),
            self.memory.peak_bytes(configuration),
            self.memory.fits(configuration),
            consequences(self.job.options, self.configuration, configuration),
        )


def planner_for(
    run: StepTable,
    rows: Array,
    graph: StepGraph | Unread | None = Unread.UNREAD,
    breakdown: Breakdown | Unread | None = Unread.UNREAD,
) -> Planner:
    """For the latest configuration and batch size. Raises `Refusal` for a run that cannot be planned."""
    return Planner(recorded_job(run, rows, graph, breakdown))
