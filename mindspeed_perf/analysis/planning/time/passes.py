"""The forwards and backwards of any configuration. The last axis of every array here is the case."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.planning.recorded_job import RecordedJob
from mindspeed_perf.analysis.planning.time.cases import Cases, Uncertainty
from mindspeed_perf.analysis.planning.time.layers import (
    EMBEDDING_ROW,
    MTP_ROW,
    OUTPUT_ROW,
    ModelCosts,
    PartCost,
    Parts,
    end_positions,
    layer_stages,
    recomputed,
    recomputes_mtp,
)
from mindspeed_perf.analysis.planning.time.measured import Measured
from mindspeed_perf.analysis.planning.time.sizes import by_position, by_stage
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.stacks.configuration.choices import Configuration, Overlap, RecomputeMethod

# A stage that differs from its parts by less than this share differs by noise, or by its device.
_LEAST_EXTRA = 0.02
_LAYER_OVERLAPS = {Overlap.TENSOR: "tp", Overlap.EXPERT: "ep"}


class Passes:
    def __init__(self, job: RecordedJob, measured: Measured, parts: Parts, cases: Cases) -> None:
        self._current, self._cases, self._measured = job.configuration, cases, measured
        current, stages = job.configuration, job.configuration.stages
        self._layers = parts.layers[..., None] * cases[Uncertainty.LAYERS]
        self._recompute = (
            parts.recompute[:, None] * cases[Uncertainty.LAYERS] * cases[Uncertainty.RECOMPUTATION]
        )
        self._selective = parts.selective[:, None] * cases[Uncertainty.SELECTIVE_RECOMPUTATION]
        self._ends = parts.ends[..., None] * (1 - cases[Uncertainty.ENDS_IN_LAYERS])
        self._ends[OUTPUT_ROW] *= cases[Uncertainty.OUTPUT_LAYER]
        self._fixed = parts.fixed + cases[Uncertainty.PASS_COST] * parts.layers[:, 0].mean()
        self._exposed = {overlap: _exposed_share(job, axis) for overlap, axis in _LAYER_OVERLAPS.items()}

        # Every case must give the recorded stages their measured time.
        layers = self._with_recomputation(current, self._layers)
        in_layers_ms = by_stage(by_position(layers, current.placement), stages)
        modelled_ms = by_stage(self._with_ends(current, layers), stages) + current.chunks * self._fixed
        extra_ms = measured.passes_ms - modelled_ms[..., 0]
        is_noise = abs(extra_ms.sum(axis=1)) < _LEAST_EXTRA * measured.passes_ms.sum(axis=1)
        kept = ~is_noise[:, None, None] * cases[Uncertainty.STAGE_EXTRA]
        #: By stage, for the forward and the backward.
        self._extra = kept * extra_ms[..., None] + modelled_ms[..., :1] - modelled_ms
        factor = np.maximum(1 + self._extra / np.maximum(in_layers_ms, 1e-9), 0.1)
        #: By layer: the factor that puts the same extra into its stage's layers.
        self._extra_factor = factor[layer_stages(current)]
        noise = np.where(is_noise, measured.passes_ms.sum(axis=1) / modelled_ms[..., 0].sum(axis=1), 1)
        self._pace = (measured.slowest * noise)[:, None] ** cases[Uncertainty.SLOWEST_REPLICA]

    def by_position(self, configuration: Configuration) -> Array:
        """For one microbatch: the forward and the backward."""
        stages, chunks = configuration.stages, configuration.chunks
        in_layers = self._in_layers(configuration)
        layers = self._with_recomputation(configuration, self._layers) * self._overlap_factor(configuration)
        passes = self._with_ends(configuration, layers * (1 + (self._extra_factor - 1) * in_layers))
        if stages == self._current.stages:
            extra = self._extra * (1 - in_layers) * self._shares_of_extra(chunks)[:, None, None]
            passes += extra.reshape(passes.shape)
        passes = np.maximum(passes + self._fixed, 0) * self.micro_batch_factor(configuration)
        nearest = np.arange(stages * chunks) % stages * len(self._pace) // stages
        passes *= self._pace[nearest, None]
        first_ms, last_ms = np.outer(self._data_ms(configuration), self._cases[Uncertainty.DATA_WAIT])
        passes[0, 0] += first_ms
        passes[-1, 0] += last_ms
        return np.asarray(passes)

    def micro_batch_factor(self, configuration: Configuration) -> Array:
        fixed = self._cases[Uncertainty.FIXED_IN_MICROBATCH]
        growth = configuration.micro_batch_size / self._current.micro_batch_size
        return np.asarray(fixed + (1 - fixed) * growth)

    def costs(self, configuration: Configuration) -> ModelCosts:
        """In the likeliest case."""
        scale = self.micro_batch_factor(configuration)[0]
        if configuration.stages == self._current.stages:
            factor, extra_ms = np.ones((1, 2)), self._extra[..., 0].sum(axis=1)
        else:
            factor, extra_ms = self._extra_factor[..., 0], np.zeros(configuration.stages)
        factor = factor * scale * self._overlap_factor(configuration)[0]
        layers, ends = self._layers[..., 0] * factor, self._ends_of(configuration)[..., 0] * scale
        ends[[EMBEDDING_ROW, OUTPUT_ROW], 0] += self._data_ms(configuration)
        is_selective = configuration.recomputation.method is RecomputeMethod.SELECTIVE
        embedding, mtp, output = (PartCost(*each) for each in ends.tolist())
        return ModelCosts(
            layers[:, 0],
            layers[:, 1],
            (self._selective if is_selective else self._recompute)[:, 0] * factor[:, 1],
            embedding,
            mtp,
            output,
            pass_ms=2 * float(self._fixed[0] * scale + self._measured.gap_ms),
            stage_extra_ms=scale * extra_ms,
        )

    def _in_layers(self, configuration: Configuration) -> Array | float:
        """In another pipeline, a stage's extra can only follow its layers."""
        if configuration.stages != self._current.stages:
            return 1.0
        return self._cases[Uncertainty.EXTRA_IN_LAYERS] + self._cases[Uncertainty.ENDS_IN_LAYERS]

    def _shares_of_extra(self, chunks: int) -> Array:
        """By chunk."""
        chunk = self._cases[Uncertainty.EXTRA_CHUNK]
        shares = np.outer(np.ones(chunks), (chunk == 0) / chunks)
        shares[0] += chunk < 0
        shares[-1] += chunk > 0
        return shares

    def _with_recomputation(self, configuration: Configuration, layers: Array) -> Array:
        layers = layers.copy()
        is_selective = configuration.recomputation.method is RecomputeMethod.SELECTIVE
        layers[:, 1] += (
            self._selective if is_selective else self._recompute * recomputed(configuration)[:, None]
        )
        return layers

    def _ends_of(self, configuration: Configuration) -> Array:
        ends = self._ends.copy()
        ends[MTP_ROW, 1] += ends[MTP_ROW, 0] * recomputes_mtp(configuration)
        return np.asarray(ends)

    def _with_ends(self, configuration: Configuration, layers: Array) -> Array:
        passes = by_position(layers, configuration.placement)
        for position, end in zip(end_positions(configuration), self._ends_of(configuration)):
            passes[position] += end
        return passes

    def _data_ms(self, configuration: Configuration) -> Array:
        """Both ends of a pipeline read the batch."""
        data_ms = self._measured.data_ms[[0, -1]] * (1, configuration.stages > 1)
        return np.asarray(data_ms * configuration.micro_batch_size / self._current.micro_batch_size)

    def _overlap_factor(self, configuration: Configuration) -> Array:
        """On a layer's time, for TP and EP communication."""
        factor, unseen = np.ones(self._cases.count), self._cases[Uncertainty.UNSEEN_COMMUNICATION]
        for overlap, exposed in self._exposed.items():
            if overlap in configuration.overlaps - self._current.overlaps:
                # It hides a transfer only behind as much compute.
                hidden = unseen if exposed is None else min(exposed, 1 - exposed)
                factor *= 1 - hidden * self._cases[Uncertainty.LAYER_OVERLAP]
            elif overlap in self._current.overlaps - configuration.overlaps:
                factor *= 1 + unseen
        return factor


def _exposed_share(job: RecordedJob, axis: str) -> float | None:
    """Of the passes, in transfers on that axis. None if they were not measured."""
    stages = list(job.breakdown.stages.values()) if job.breakdown else []
    seen = [stage.communication.get(axis) for stage in stages]
    transfers_ms = [each.transfer_ms for each in seen if each and each.transfer_ms is not None]
    usual_ms = sum(stage.usual_ms for stage in stages)
    return min(sum(transfers_ms) / usual_ms, 1.0) if transfers_ms and usual_ms > 0 else None
