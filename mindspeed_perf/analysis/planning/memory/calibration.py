"""Makes the model agree with the recorded totals, and predicts from it.

The model never explains a total to the byte. What is left may stay on its stage, as a workspace does, or
may follow the layers. One run cannot tell, so each reading is calibrated, and the range covers them all.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.planning.memory.footprint import Footprint, Footprints
from mindspeed_perf.analysis.planning.memory.formulas import Formulas
from mindspeed_perf.analysis.planning.memory.observed import Observed
from mindspeed_perf.analysis.planning.memory.sizes import Sizes
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.stacks.configuration.choices import Configuration

# From this share of what lies between the resting memory and the peak, the optimizer step may be the peak.
_OPTIMIZER_EXPLAINS = 0.95


class Totals(NamedTuple):
    """What the recorded configuration needs in a steady step: bytes by stage, with no gap."""

    resting: Array
    passes: Array
    peak: Array
    #: How much more than `passes` it may need, where the run did not show that.
    doubt: Array


def totals(observed: Observed, modelled: Footprint, formulas: Formulas, error: float) -> Totals:
    """`error` is the share by which the modelled activations may be wrong."""
    resting = _filled(observed.resting, modelled.resident)
    step_peak = np.where(np.isnan(observed.step_peak), observed.peak, observed.step_peak)
    if np.isfinite(observed.leak_per_step).any():  # An early step's peak lay on less.
        step_peak = np.where(np.isnan(observed.leak_per_step), step_peak, observed.peak)
    least = most = np.maximum(step_peak - resting, 0)
    if observed.steps == 1:  # The optimizer's moments did not exist yet.
        most = most + resting * formulas.moment_bytes / formulas.bytes_per_parameter(1)
    least = np.where(modelled.optimizer >= _OPTIMIZER_EXPLAINS * most, 0, least)
    refused = np.where(np.isinf(observed.refused), observed.device, observed.refused) - resting
    least, most = np.fmax(least, refused), np.maximum(most, np.nan_to_num(refused))
    guess = _filled(np.where(least == most, least, np.nan), modelled.passes)
    least, most = np.nan_to_num(least), np.where(np.isnan(most), np.inf, most)
    passes = np.clip(guess, least, most)
    doubt = np.minimum(most - passes, error * passes) + np.isnan(observed.resting) * error * resting / 2
    return Totals(resting, passes, np.fmax(observed.peak, resting + passes), doubt)


def _filled(measured: Array, modelled: Array) -> Array:
    """A stage without a figure differs from the model as the others do."""
    known = np.isfinite(measured)
    scale = measured[known].sum() / modelled[known].sum() if modelled[known].sum() > 0 else 1
    return np.where(known, measured, scale * modelled)


class Reading(NamedTuple):
    """Of what the model does not explain: the most that stays on its stage, as a share of the total."""

    resting_share: float
    passes_share: float
    #: The most by which the activations may be larger than modelled. The rest is a peak outside the passes.
    most_scale: float = np.inf


class Calibrated:
    def __init__(
        self, sizes: Sizes, formulas: Formulas, recorded: Configuration, needed: Totals, reading: Reading
    ) -> None:
        self._recorded, layers = recorded, np.array([recorded.placement.layers])

        def modelled(footprints: Footprints) -> Footprint:
            return Footprint(*(values[0] for values in footprints.of(recorded, layers)))

        before = modelled(Footprints(sizes, formulas, recorded.micro_batch_size))
        parameters = _scale(needed.resting, before.resident, 0, reading.resting_share)[sizes.stage]
        scale = _scale(needed.passes, before.passes, min(reading.passes_share, 0.15), reading.passes_share)
        activations = np.minimum(scale, reading.most_scale)[sizes.stage]
        scaled = replace(
            sizes,
            dense_parameters=sizes.dense_parameters * parameters,
            expert_parameters=sizes.expert_parameters * parameters,
            whole_bytes=sizes.whole_bytes * activations,
            selective_bytes=sizes.selective_bytes * activations,
            working_bytes=sizes.working_bytes * activations,
            selective_working_bytes=sizes.selective_working_bytes * activations,
        )
        self._footprints = Footprints(scaled, formulas, recorded.micro_batch_size)
        after = modelled(self._footprints)
        self._fixed = needed.resting - after.resident
        self._extra = np.where(scale > reading.most_scale, 0, needed.passes - after.passes)
        rise = needed.peak - needed.resting
        self._optimizer_scale = np.minimum(rise / np.maximum(after.optimizer, 1), 1)
        # A checkpoint or the optimizer step: it grows with the parameters.
        self._outside_share = np.where(rise > after.passes + self._extra + 1, rise, 0) / np.maximum(
            needed.resting, 1
        )

    def footprint(self, configuration: Configuration, layers: Array) -> Footprint:
        like = recorded_stages(self._recorded.stages, configuration.stages)
        resident, passes, optimizer = self._footprints.of(configuration, layers)
        resident = resident + self._fixed[like]
        scale = configuration.micro_batch_size / self._recorded.micro_batch_size
        outside = np.maximum(optimizer * self._optimizer_scale[like], resident * self._outside_share[like])
        return Footprint(resident, np.maximum(passes + scale * self._extra[like], 0), outside)


def _scale(total: Array, modelled: Array, below: float, above: float) -> Array:
    """What is left of the difference, once those shares of the total stay on the stage, scales the model."""
    staying = np.clip(total - modelled, -below * total, above * total)
    return np.where(modelled > 0, (total - staying) / np.maximum(modelled, 1), 1)


def recorded_stages(recorded: int, stages: int) -> Array:
    """For each stage, the recorded one that is most like it. Only the last has the output layer."""
    like = np.arange(stages) * (recorded - 1) // max(1, stages - 1)
    like[-1] = recorded - 1
    return like
