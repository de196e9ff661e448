"""Each stage's peak under a configuration, with its range."""

from __future__ import annotations

import enum
from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.planning.memory.calibration import (
    Assumption,
    Calibrated,
    recorded_stages,
    totals,
)
from mindspeed_perf.analysis.planning.memory.footprint import Footprint, Footprints
from mindspeed_perf.analysis.planning.memory.formulas import Formulas
from mindspeed_perf.analysis.planning.memory.observed import Observed
from mindspeed_perf.analysis.planning.memory.sizes import EMBEDDING, part_sizes
from mindspeed_perf.analysis.planning.recorded_job import RecordedJob
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.stacks.configuration.choices import Configuration, Overlap, RecomputeMethod


class MemoryNote(Note, enum.Enum):
    #: Detail steps did not measure the layers' activations.
    FROM_SHAPE = enum.auto()
    #: The detail steps' bytes do not add up to the recorded totals.
    UNEXPLAINED = enum.auto()
    #: With the experts' routing, or with the lengths of the sequences.
    VARIES = enum.auto()
    #: No step after the first has finished.
    NO_STEADY_PEAK = enum.auto()


class _Errors(NamedTuple):
    """The shares by which the model may be wrong. They are our own estimates."""

    resident_change: float
    passes_change: float
    #: Of all activations on a stage where anything changes.
    passes: float


_MEASURED, _FROM_SHAPE = _Errors(0.02, 0.05, 0.04), _Errors(0.1, 0.25, 0.08)
#: Of the peak: small tensors come and go with any change.
JITTER = 0.002
_ROUTING_ERROR, _LENGTHS_ERROR = 0.08, 0.1
# Of what selective recomputation saves, and of a layer that was recomputed and not measured.
_CORE_ERROR, _UNSEEN_LAYER_ERROR = 0.2, 0.5
_OPTIMIZER_ERROR = 0.2
_VARYING_LENGTHS = ("variable_seq_lengths", "no_pad_to_seq_lengths")
# The first of each is the likeliest.
_MEASURED_ASSUMPTIONS = (
    Assumption(1, 1),
    Assumption(1, 1, assumes_most_temporaries=True),
    Assumption(0, 0, most_scale=1.15),
)
_OTHER_ASSUMPTIONS = (
    Assumption(0.05, 0.05),
    Assumption(1, 1, assumes_most_temporaries=True),
    Assumption(0, 0),
)
# The recorded totals over the modelled ones, between which measured parts count as adding up.
_LEAST_RATIO, _MOST_RATIO = 0.85, 1.4
# Transformer Engine keeps about so many buffers of a whole sequence to overlap TP's collectives.
_TENSOR_OVERLAP_BUFFERS = 12


class Peak(NamedTuple):
    """Bytes, by placement and stage."""

    value: Array
    low: Array
    high: Array
    #: Roughly its largest tensor.
    largest: Array


def _peak(footprint: Footprint) -> Array:
    return np.asarray(footprint.resident + np.maximum(footprint.passes, footprint.optimizer))


class Peaks:
    def __init__(self, job: RecordedJob, observed: Observed) -> None:
        recorded = self._recorded = job.configuration
        formulas = self._formulas = Formulas(job)
        sizes = self._sizes = part_sizes(job, formulas)
        self._tp_size = job.run.layout.tp_size
        modelled = Footprints(sizes, formulas, recorded.micro_batch_size).of_placement(recorded)
        error = 2 * (_MEASURED if sizes.is_measured else _FROM_SHAPE).passes_change
        needed = totals(observed, modelled, formulas.moments_share(recorded), error)
        ratios = needed.resting / np.maximum(modelled.resident, 1)
        adds_up = ratios.min() > _LEAST_RATIO and ratios.max() < _MOST_RATIO
        adds_up = adds_up and (needed.passes >= _LEAST_RATIO * modelled.passes).all()
        has_lengths = any(map(job.options.arguments.get, _VARYING_LENGTHS))
        is_exact = sizes.is_measured and adds_up and not has_lengths
        assumptions, errors = (
            (_MEASURED_ASSUMPTIONS, _MEASURED) if is_exact else (_OTHER_ASSUMPTIONS, _FROM_SHAPE)
        )
        self._models = [
            Calibrated(sizes, formulas, recorded, needed, assumption) for assumption in assumptions
        ]
        self._now = self._footprints(recorded, np.array([recorded.placement.layers]))
        self._unseen_bytes = needed.margin
        varies = _ROUTING_ERROR * sizes.has_experts.mean() + _LENGTHS_ERROR * has_lengths
        self._errors = errors._replace(passes=errors.passes + varies)
        applies = {
            MemoryNote.FROM_SHAPE: not sizes.is_measured,
            MemoryNote.UNEXPLAINED: sizes.is_measured and not adds_up,
            MemoryNote.VARIES: varies > 0,
            MemoryNote.NO_STEADY_PEAK: observed.steps < 2,
        }
        self.notes = [note for note, is_true in applies.items() if is_true]

    def of(self, configuration: Configuration, layers: Array | None = None) -> Peak:
        """Each row of `layers` stands in for the configuration's own layers by position."""
        layers = np.array([configuration.placement.layers]) if layers is None else layers
        new = self._footprints(configuration, layers)
        peaks = _peak(new)
        margin, jitter = self._margin(configuration, new), JITTER * peaks * (configuration != self._recorded)
        low = np.maximum((_peak(Footprint(*np.subtract(new, margin))) - jitter).min(axis=0), peaks[0] / 4)
        high = _peak(Footprint(*np.add(new, margin))) + jitter + self._for_new_overlaps(configuration, new)
        largest = self._largest_bytes(configuration, new.resident[0])
        return Peak(np.rint(peaks[0]), np.rint(low), np.rint(high.max(axis=0)), largest)

    def _footprints(self, configuration: Configuration, layers: Array) -> Footprint:
        """By assumption, placement and stage."""
        return Footprint(
            *map(np.array, zip(*(model.footprint(configuration, layers) for model in self._models)))
        )

    def _margin(self, configuration: Configuration, new: Footprint) -> Footprint:
        """Zero on a stage where nothing changes."""
        errors, error = self._errors, self._activation_error(configuration)
        like = recorded_stages(self._recorded.stages, configuration.stages)
        now = Footprint(*(values[..., like] for values in self._now))
        change = Footprint(*np.abs(np.subtract(new, now)))
        share = errors.passes * ((change.passes > 1) | (configuration.stages != self._recorded.stages))
        return Footprint(
            errors.resident_change * change.resident,
            # The little that is left after a large saving is not wrong by a share of the saving.
            error * np.minimum(change.passes, 2 * new.passes)
            + (share + _CORE_ERROR * self._core_share(configuration)) * new.passes
            + self._unseen_bytes[like] * np.maximum(new.passes / np.maximum(now.passes, 1), 0.5),
            _OPTIMIZER_ERROR * np.minimum(change.optimizer + change.resident, new.optimizer),
        )

    def _activation_error(self, configuration: Configuration) -> float:
        before, after = self._recorded.recomputation, configuration.recomputation
        if before.whole_layers(1) and after != before and not self._sizes.is_measured:
            return _UNSEEN_LAYER_ERROR
        return self._errors.passes_change

    def _core_share(self, configuration: Configuration) -> float:
        """If selective recomputation is turned on or off: what it saves, over what is kept."""
        before, after = (
            each.recomputation.method is RecomputeMethod.SELECTIVE for each in (self._recorded, configuration)
        )
        whole, selective = (
            self._sizes.whole_bytes[:EMBEDDING].sum(),
            self._sizes.selective_bytes[:EMBEDDING].sum(),
        )
        return 0.0 if before == after else float((whole - selective) / max(selective if after else whole, 1))

    def _for_new_overlaps(self, configuration: Configuration, new: Footprint) -> Array:
        added = configuration.overlaps - self._recorded.overlaps
        sequence_bytes = self._scale(configuration) * self._formulas.hidden_bytes * self._tp_size
        buffers = _TENSOR_OVERLAP_BUFFERS * sequence_bytes if Overlap.TENSOR in added else 0
        # Overlapping the experts' transfers takes one more forward in flight.
        return np.asarray(buffers + (Overlap.EXPERT in added) * new.passes / configuration.chunks)

    def _largest_bytes(self, configuration: Configuration, resident: Array) -> Array:
        """An activation, or a chunk's buffer of gradients: at most a third of its resident memory."""
        formulas = self._formulas
        widest = max(formulas.logits_bytes, formulas.scores_bytes, self._sizes.working_bytes.max())
        return np.asarray(
            np.maximum(self._scale(configuration) * widest, resident / (3 * configuration.chunks))
        )

    def _scale(self, configuration: Configuration) -> float:
        return configuration.micro_batch_size / self._recorded.micro_batch_size
