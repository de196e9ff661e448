"""Each stage's peak memory under another configuration, and whether it fits."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.planning.estimate import Estimate
from mindspeed_perf.analysis.planning.memory.calibration import Calibrated, Reading, recorded_stages, totals
from mindspeed_perf.analysis.planning.memory.footprint import Footprint, Footprints
from mindspeed_perf.analysis.planning.memory.formulas import Formulas
from mindspeed_perf.analysis.planning.memory.observed import Observed, observe
from mindspeed_perf.analysis.planning.memory.sizes import part_sizes
from mindspeed_perf.analysis.planning.recorded_job import RecordedJob
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.stacks.configuration.choices import Configuration, Overlap, RecomputeMethod

# Reserved over allocated memory: the 90th percentile of the ranks that SimuMax has published.
_RESERVED_SHARE = 0.07
# Shares of the device, which the context and the communicators take: at least, and what we leave for them.
_LEAST_OUTSIDE, _OUTSIDE = 0.01, 0.04
_NEARLY_FULL = 0.95
# Of the level at which the job ran out.
_SAFE_AFTER_DEATH = 0.93
_VARYING = ("variable_seq_lengths", "no_pad_to_seq_lengths")
# Transformer Engine keeps about so many whole-sequence buffers to overlap TP's collectives.
_TENSOR_OVERLAP_BUFFERS = 12


class Fit(enum.Enum):
    YES = "yes"
    MAYBE = "maybe"
    NO = "no"
    UNKNOWN = "unknown"


class MemoryNote(Note, enum.Enum):
    #: Detail steps did not measure the layers' activations.
    FROM_SHAPE = enum.auto()
    #: The detail steps' bytes do not add up to the recorded totals.
    UNEXPLAINED = enum.auto()
    #: With the experts' routing, or with the lengths of the sequences.
    VARIES = enum.auto()
    #: No step after the first has finished.
    NO_STEADY_PEAK = enum.auto()


@dataclass(frozen=True)
class MemoryGrows(Note):
    bytes_per_step: float


class _Errors(NamedTuple):
    """The shares by which a change in parameters or activations may be wrong, and those that stay."""

    resident_change: float
    passes_change: float
    passes: float


_MEASURED, _FROM_SHAPE = _Errors(0.02, 0.05, 0.04), _Errors(0.1, 0.25, 0.08)
_ROUTING_ERROR, _LENGTHS_ERROR, _SELECTIVE_ERROR, _UNSEEN_LAYER_ERROR = 0.08, 0.1, 0.3, 0.6
# The first is the likeliest.
_MEASURED_READINGS = (Reading(1, 1), Reading(0, 0, most_scale=1.15))
_OTHER_READINGS = (Reading(0.05, 0.05), Reading(1, 1), Reading(0, 0))
# The recorded totals over the modelled ones, between which measured parts count as adding up.
_ADDING_UP = (0.85, 1.4)


class MemoryModel:
    def __init__(self, job: RecordedJob) -> None:
        observed = observe(job)
        self._recorded = job.configuration
        self.notes: list[Note] = []
        self.device_bytes = int(observed.device) if observed.device > 0 else None
        #: It ran out of memory, or is nearly full.
        self.is_short = observed.has_died or bool((observed.peak >= _NEARLY_FULL * observed.device).any())
        self._has_died = observed.has_died
        has_figures = np.isfinite(observed.peak).any() or (
            observed.has_died and job.run.header.model.hidden_size
        )
        self._peaks = _Peaks(job, observed, self.notes) if has_figures else None
        self._room = _Room(job, observed, self.is_short)
        if np.isfinite(observed.leak_per_step).any():
            self.notes.append(MemoryGrows(float(np.nanmax(observed.leak_per_step))))

    def peak_bytes(self, configuration: Configuration) -> list[Estimate] | None:
        """Allocated memory by stage, on its fullest rank."""
        if self._peaks is None:
            return None
        peaks = self._peaks.of(configuration, np.array([configuration.placement.layers]))
        return [Estimate(*stage) for stage in np.concatenate(peaks).T.tolist()]

    def fits(self, configuration: Configuration) -> Fit:
        if self._has_died and configuration == self._recorded:
            return Fit.NO
        if self._peaks is None or self.device_bytes is None:
            return Fit.UNKNOWN
        _, low, high = self._peaks.of(configuration, np.array([configuration.placement.layers]))
        if self._room.excess_bytes(configuration, high).max() <= 0:
            return Fit.YES
        return Fit.NO if self._room.is_too_much(configuration, low[0]) else Fit.MAYBE

    def excess_bytes(self, configuration: Configuration, layers: Array) -> Array | None:
        """With each row of `layers` as its placement: by stage, how far it may lie above what surely fits."""
        if self._peaks is None or self.device_bytes is None:
            return None
        return self._room.excess_bytes(configuration, self._peaks.of(configuration, layers)[2])


class _Peaks:
    def __init__(self, job: RecordedJob, observed: Observed, notes: list[Note]) -> None:
        recorded = self._recorded = job.configuration
        formulas, layers = Formulas(job), np.array([recorded.placement.layers])
        sizes = part_sizes(job, formulas)
        footprints = Footprints(sizes, formulas, recorded.micro_batch_size)
        modelled = Footprint(*(values[0] for values in footprints.of(recorded, layers)))
        needed = totals(
            observed, modelled, formulas, (_MEASURED if sizes.is_measured else _FROM_SHAPE).passes_change * 2
        )
        explained = needed.resting / np.maximum(modelled.resident, 1)
        adds_up = bool(((explained > _ADDING_UP[0]) & (explained < _ADDING_UP[1])).all())
        adds_up &= bool((needed.passes >= _ADDING_UP[0] * modelled.passes).all())
        has_lengths = any(map(job.options.arguments.get, _VARYING))
        is_exact = sizes.is_measured and adds_up and not has_lengths
        readings = _MEASURED_READINGS if is_exact else _OTHER_READINGS
        self._models = [Calibrated(sizes, formulas, recorded, needed, reading) for reading in readings]
        self._now, self._doubt = self._models[0].footprint(recorded, layers), needed.doubt
        errors = _MEASURED if is_exact else _FROM_SHAPE
        varies = _ROUTING_ERROR * sizes.has_experts.mean() + _LENGTHS_ERROR * has_lengths
        self._errors = errors._replace(passes=errors.passes + varies)
        self._sizes = sizes
        self._overlap_bytes = _TENSOR_OVERLAP_BUFFERS * formulas.hidden_bytes * job.run.layout.tp_size
        applies = {
            MemoryNote.FROM_SHAPE: not sizes.is_measured,
            MemoryNote.UNEXPLAINED: sizes.is_measured and not adds_up,
            MemoryNote.VARIES: varies > 0,
            MemoryNote.NO_STEADY_PEAK: observed.steps < 2,
        }
        notes += [note for note, is_true in applies.items() if is_true]

    def of(self, configuration: Configuration, layers: Array) -> list[Array]:
        """The estimate, and the low and high end of its range. Each is by placement and stage."""
        footprints = [model.footprint(configuration, layers) for model in self._models]
        peaks = np.array([each.resident + np.maximum(each.passes, each.optimizer) for each in footprints])
        margin = self._margin(configuration, footprints[0])
        low = np.maximum(peaks.min(axis=0) - margin, peaks[0] / 4)
        high = peaks.max(axis=0) + margin + self._for_new_overlaps(configuration, footprints[0])
        return [np.rint(peaks[0]), np.rint(low), np.rint(high)]

    def _margin(self, configuration: Configuration, new: Footprint) -> Array:
        """Zero on a stage where nothing changes."""
        recorded, errors, sizes = self._recorded, self._errors, self._sizes
        like = recorded_stages(recorded.stages, configuration.stages)
        resident, passes = self._now.resident[:, like], self._now.passes[:, like]
        methods = {recorded.recomputation.method, configuration.recomputation.method}
        error = errors.passes_change
        if len(methods) > 1 and RecomputeMethod.SELECTIVE in methods and not sizes.is_selective_measured:
            error = max(error, _SELECTIVE_ERROR / (1 + (len(methods - {RecomputeMethod.NONE}) > 1) * 2))
        if recorded.recomputation.whole_layers(1) and not sizes.is_measured:
            error = _UNSEEN_LAYER_ERROR if configuration.recomputation != recorded.recomputation else error
        change = np.abs(new.passes - passes)
        has_changed = (change > 1) | (configuration.stages != recorded.stages)
        return np.asarray(
            errors.resident_change * np.abs(new.resident - resident)
            + np.where(
                new.passes > passes, error * change, np.minimum(error * change, 2 * error * new.passes)
            )
            + errors.passes * new.passes * has_changed
            + self._doubt[like] * np.maximum(new.passes / np.maximum(passes, 1), 0.5)
        )

    def _for_new_overlaps(self, configuration: Configuration, new: Footprint) -> Array:
        added = configuration.overlaps - self._recorded.overlaps
        scale = configuration.micro_batch_size / self._recorded.micro_batch_size
        # Overlapping the experts' transfers takes one more forward in flight.
        one_forward = new.passes / (configuration.chunks * min(configuration.stages, 2))
        return np.asarray(
            (Overlap.TENSOR in added) * scale * self._overlap_bytes + (Overlap.EXPERT in added) * one_forward
        )


class _Room:
    """How much allocated memory a stage can hold."""

    def __init__(self, job: RecordedJob, observed: Observed, is_short: bool) -> None:
        self._recorded, self._observed, self._is_short = job.configuration, observed, is_short
        steps_left = (job.options.planned_steps or 0) - observed.last_step
        self._leak_bytes = np.nan_to_num(observed.leak_per_step) * max(steps_left, 0)
        if steps_left <= 0:  # Without a known end, a leak fills any device.
            self._leak_bytes = np.where(np.isnan(observed.leak_per_step), 0, observed.device)
        self._death_bytes = float(np.fmin.reduce(np.fmin(observed.refused, np.inf)))

    def excess_bytes(self, configuration: Configuration, high: Array) -> Array:
        observed, recorded = self._observed, self._recorded
        like = recorded_stages(recorded.stages, configuration.stages)
        is_same_size = configuration.stages == recorded.stages
        high = high + (self._leak_bytes if is_same_size else self._leak_bytes.max())
        # What a rank that ran out had reserved says only how large the device is.
        unused = np.where(np.isnan(observed.refused), observed.unused, np.nan)[like]
        unused = np.fmax(unused * np.maximum(high / observed.peak[like], 1), _RESERVED_SHARE * high)
        excess = high + unused - (1 - _OUTSIDE) * observed.device
        excess = np.maximum(excess, high - _SAFE_AFTER_DEATH * self._death_bytes)
        keeps_its_groups = is_same_size and configuration.dp_size == recorded.dp_size
        if keeps_its_groups and not observed.has_died and (not self._is_short or configuration == recorded):
            excess = np.fmin(excess, high - observed.peak)
        return np.asarray(excess)

    def is_too_much(self, configuration: Configuration, low: Array) -> bool:
        observed = self._observed
        if configuration.stages == self._recorded.stages and (low >= observed.refused).any():
            return True
        return bool(low.max() > (1 - _LEAST_OUTSIDE) * observed.device)
