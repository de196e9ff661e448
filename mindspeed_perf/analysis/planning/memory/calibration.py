"""Makes the model agree with the recorded totals, and predicts from it.

The model never explains a total to the byte. What is left may stay on its stage, as a workspace does, or
may follow the layers. One run cannot tell, so each assumption is calibrated, and the range covers them all.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.planning.memory.footprint import Footprint, Footprints
from mindspeed_perf.analysis.planning.memory.formulas import Formulas
from mindspeed_perf.analysis.planning.memory.observed import Observed
from mindspeed_perf.analysis.planning.memory.sizes import EMBEDDING, OUTPUT, PartSizes
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.stacks.configuration.choices import Configuration

# From this share of what lies between the resting memory and the peak, the optimizer step may be the peak.
_OPTIMIZER_EXPLAINS = 0.75
# The most that a backward needs for a moment: so many of a layer's widest activation, or of the logits.
_MOST_WIDEST_ACTIVATIONS, _MOST_LOGITS = 6, 2
# Of the first, where no stage peaks in a layer.
_UNSEEN_SHARE = 1 / 3
# Of the activations: the most by which the model may exceed them before it is scaled down.
_MOST_BELOW = 0.15
_FAR_OFF = 1.7
# Added to one part so that the peak is surely there, and then subtracted again.
_HUGE_BYTES = 2.0**48


class Totals(NamedTuple):
    """What the recorded configuration needs in a steady step: bytes by stage, with no gap."""

    resting: Array
    passes: Array
    peak: Array
    #: How much more than `passes` it may need, where the run did not show that.
    margin: Array


def totals(observed: Observed, modelled: Footprint, moments_share: float, error: float) -> Totals:
    """`error` is the share by which the modelled activations may be wrong."""
    resting = _filled(observed.resting, modelled.resident)
    # Under a leak, an early step's peak lay on less than rests now.
    is_known = np.isfinite(observed.step_peak) & np.isnan(observed.leak_per_step)
    most = np.maximum(np.where(is_known, observed.step_peak, observed.peak) - resting, 0)
    in_optimizer = modelled.optimizer >= np.maximum(_OPTIMIZER_EXPLAINS * most, modelled.passes)
    least = np.where(in_optimizer, 0, most)
    if observed.steps == 1:  # The optimizer's moments did not exist yet, unless a checkpoint had them.
        most = most + moments_share * resting
        least = np.where((least > 0) & (observed.last_step == 1), most, least)
    failed_at = np.where(np.isinf(observed.failed_at), observed.device, observed.failed_at) - resting
    least, most = np.fmax(least, failed_at), np.maximum(most, np.nan_to_num(failed_at))
    guess = _filled(np.where(least == most, least, np.nan), modelled.passes)
    least, most = np.fmax(least, 0), np.where(np.isnan(most), np.inf, most)
    passes = np.clip(guess, least, most)
    margin = np.where(np.isinf(most), error * passes, np.minimum(most - passes, passes))
    margin += np.isnan(observed.resting) * error * resting / 2
    return Totals(resting, passes, np.fmax(observed.peak, resting + passes), margin)


def _filled(measured: Array, modelled: Array) -> Array:
    """A stage without a figure differs from the model as the others do."""
    known = np.isfinite(measured)
    scale = measured[known].sum() / modelled[known].sum() if modelled[known].sum() > 0 else 1
    return np.where(known, measured, scale * modelled)


class Assumption(NamedTuple):
    """Of what the model does not explain: the most that stays on its stage, as a share of the total."""

    resting_share: float
    passes_share: float
    #: The most by which the activations may be larger than modelled. The rest is a peak outside the passes.
    most_scale: float = np.inf
    #: Whether what is needed for a moment, and was hidden below the peak, is as much as it can be.
    assumes_most_temporaries: bool = False


class Calibrated:
    """The model under one assumption. For the recorded configuration it gives the totals."""

    def __init__(
        self,
        sizes: PartSizes,
        formulas: Formulas,
        recorded: Configuration,
        needed: Totals,
        assumption: Assumption,
    ) -> None:
        self._formulas, self._recorded = formulas, recorded
        before = self._modelled(sizes)
        parameters = _scale(needed.resting, before.resident, 0, assumption.resting_share)
        below = min(assumption.passes_share, _MOST_BELOW)
        scale = _scale(needed.passes, before.passes, below, assumption.passes_share)
        if assumption.passes_share:
            parameters, scale = _pooled(parameters), _pooled(scale)
        parameters, activations = (
            parameters[sizes.stage],
            np.minimum(scale, assumption.most_scale)[sizes.stage],
        )
        sizes = replace(
            sizes,
            dense_parameters=sizes.dense_parameters * parameters,
            expert_parameters=sizes.expert_parameters * parameters,
            whole_bytes=sizes.whole_bytes * activations,
            selective_bytes=sizes.selective_bytes * activations,
            working_bytes=sizes.working_bytes * activations,
            attention_working_bytes=sizes.attention_working_bytes * activations,
        )
        if assumption.passes_share:
            sizes = self._with_working_bytes(sizes, needed.passes, assumption.assumes_most_temporaries)
        self._footprints = Footprints(sizes, formulas, recorded.micro_batch_size)
        after = self._footprints.of_placement(recorded)
        self._fixed = needed.resting - after.resident
        self._extra = np.where(scale > assumption.most_scale, 0, needed.passes - after.passes)

        rise = needed.peak - needed.resting
        # Unless the optimizer step was the peak, it may be fused, and need nothing.
        share = rise / np.maximum(after.optimizer, 1)
        is_peak = (rise > needed.passes + 1) & (share <= 1 / _OPTIMIZER_EXPLAINS)
        self._optimizer_scale = np.where(is_peak, share, np.minimum(share, bool(assumption.passes_share)))
        explained = np.maximum(after.passes + self._extra, after.optimizer * self._optimizer_scale)
        # What else raised the peak, such as a checkpoint, grows with the parameters.
        outside = np.where(rise > explained + 1, rise, 0)
        if assumption.assumes_most_temporaries and formulas.may_use_torchs_optimizer:
            outside = np.maximum(
                outside, np.minimum(rise, needed.resting * formulas.moments_share(recorded) / 2)
            )
        self._outside_share = outside / np.maximum(needed.resting, 1)

    def footprint(self, configuration: Configuration, layers: Array) -> Footprint:
        recorded_stage = recorded_stages(self._recorded.stages, configuration.stages)
        resident, passes, optimizer = self._footprints.of(configuration, layers)
        resident = np.maximum(resident + self._fixed[recorded_stage], 0)
        scale = configuration.micro_batch_size / self._recorded.micro_batch_size
        outside = np.maximum(
            optimizer * self._optimizer_scale[recorded_stage], resident * self._outside_share[recorded_stage]
        )
        return Footprint(resident, np.maximum(passes + scale * self._extra[recorded_stage], 0), outside)

    def _modelled(self, sizes: PartSizes) -> Footprint:
        return Footprints(sizes, self._formulas, self._recorded.micro_batch_size).of_placement(self._recorded)

    def _with_working_bytes(
        self, sizes: PartSizes, passes: Array, assumes_most_temporaries: bool
    ) -> PartSizes:
        """A stage peaks in a layer's backward or in the output layer. The other one is only bounded."""
        is_output = np.arange(len(sizes.stage)) == len(sizes.stage) + OUTPUT
        is_layer = ~is_output
        is_layer[EMBEDDING] = False

        in_attention = sizes.attention_working_bytes[is_layer].max() > sizes.working_bytes[is_layer].max()

        def raised(in_layers: float, in_output: float) -> PartSizes:
            more = in_layers * is_layer
            return replace(
                sizes,
                working_bytes=np.maximum(
                    sizes.working_bytes + more * (not in_attention) + in_output * is_output, 0
                ),
                attention_working_bytes=sizes.attention_working_bytes + more * in_attention,
            )

        # By stage: how much more each can need before the stage has its peak there.
        layer_room = passes - self._modelled(raised(_HUGE_BYTES, 0)).passes + _HUGE_BYTES
        output_room = passes[-1] - self._modelled(raised(0, _HUGE_BYTES)).passes[-1] + _HUGE_BYTES
        most = max(
            _MOST_WIDEST_ACTIVATIONS * sizes.working_bytes[is_layer].max(), 2 * self._formulas.scores_bytes
        )
        peaks_in_a_layer = (layer_room[:-1] < _HUGE_BYTES / 2).any() or (
            output_room > 0 and layer_room[-1] <= most
        )
        in_layers = min(
            layer_room.min(), most if peaks_in_a_layer or assumes_most_temporaries else most * _UNSEEN_SHARE
        )
        # The output layer explains the last stage's peak if that takes little more than a layer would.
        peaks_in_output = output_room < 2 * (layer_room[-1] - in_layers)
        most = (
            _MOST_LOGITS * self._formulas.logits_bytes if peaks_in_output or assumes_most_temporaries else 0
        )
        return raised(in_layers, min(output_room, most))


def _scale(total: Array, modelled: Array, below: float, above: float) -> Array:
    """What is left of the difference, once those shares of the total stay on the stage, scales the model."""
    staying = np.clip(total - modelled, -below * total, above * total)
    return np.where(modelled > 0, (total - staying) / np.maximum(modelled, 1), 1)


def _pooled(scales: Array) -> Array:
    """Layers count as equal, unless a stage is far off. The last stage says least about them."""
    usual = np.median(scales[: max(1, len(scales) - 1)])
    return np.where((scales < usual * _FAR_OFF) & (usual < scales * _FAR_OFF), usual, scales)


def recorded_stages(recorded: int, stages: int) -> Array:
    """For each stage, the recorded one that is most like it. Only the last has the output layer."""
    recorded_stage = np.arange(stages) * (recorded - 1) // max(1, stages - 1)
    recorded_stage[-1] = recorded - 1
    return recorded_stage
