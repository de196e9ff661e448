"""Each stage's peak memory under another configuration, and whether it fits."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.planning.estimate import Estimate
from mindspeed_perf.analysis.planning.memory.failures import failed_launches
from mindspeed_perf.analysis.planning.memory.observed import observe
from mindspeed_perf.analysis.planning.memory.peaks import MemoryNote as MemoryNote
from mindspeed_perf.analysis.planning.memory.peaks import Peaks
from mindspeed_perf.analysis.planning.memory.room import Room
from mindspeed_perf.analysis.planning.recorded_job import RecordedJob
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.stacks.configuration.choices import Configuration


class Fit(enum.Enum):
    #: Even at the high end of its range.
    YES = "yes"
    MAYBE = "maybe"
    NO = "no"
    #: The run has no memory figures.
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class MemoryGrows(Note):
    bytes_per_step: float


class MemoryModel:
    def __init__(self, job: RecordedJob) -> None:
        observed = observe(job)
        self.device_bytes = int(observed.device) if observed.device > 0 else None
        #: It ran out of memory, or is nearly full.
        self.is_short = observed.is_short
        self._failed = failed_launches(job)
        self.notes: list[Note] = [*self._failed]
        self._too_large = job.configuration if observed.has_died else None
        self._peaks: Peaks | None = None
        self._room: Room | None = None
        if np.isfinite(observed.peak).any() or (observed.has_died and job.run.header.model.hidden_size):
            self._peaks = Peaks(job, observed)
            self.notes += self._peaks.notes
            failed = [self._peaks.of(each.configuration) for each in self._failed]
            self._room = Room(job, observed, self._peaks.of(job.configuration), failed)
        if np.isfinite(observed.leak_per_step).any():
            self.notes.append(MemoryGrows(float(np.nanmax(observed.leak_per_step))))

    def peak_bytes(self, configuration: Configuration) -> list[Estimate] | None:
        """Allocated memory by stage, on its fullest rank."""
        if self._peaks is None:
            return None
        peak = self._peaks.of(configuration)
        return [Estimate(*stage) for stage in np.concatenate((peak.value, peak.low, peak.high)).T.tolist()]

    def fits(self, configuration: Configuration) -> Fit:
        if configuration == self._too_large or any(each.ran_with(configuration) for each in self._failed):
            return Fit.NO
        if self._peaks is None or self._room is None:
            return Fit.MAYBE if self.is_short else Fit.UNKNOWN
        peak, layers = self._peaks.of(configuration), np.array([configuration.placement.layers])
        if self._room.excess_bytes(configuration, peak, layers).max() <= 0:
            return Fit.YES
        return Fit.NO if self._room.is_too_much(configuration, peak) else Fit.MAYBE

    def excess_bytes(self, configuration: Configuration, layers: Array) -> Array | None:
        """With each row of `layers` as its placement: by stage, how far it may lie above what surely fits."""
        if self._peaks is None or self._room is None:
            return None
        return self._room.excess_bytes(configuration, self._peaks.of(configuration, layers), layers)
