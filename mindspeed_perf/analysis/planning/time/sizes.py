"""The model's sizes on one rank, from its shape. They scale times that were measured at another size."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.planning.recorded_job import RecordedJob
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.stacks.configuration.choices import Placement
from mindspeed_perf.stacks.flops import LayerSize, has_unlike_layers, layer_sizes

# For what the run did not record.
_USUAL_HIDDEN_SIZE, _USUAL_SEQ_LENGTH, _USUAL_VOCABULARY = 4096, 4096, 50_000
# Attention's core runs at a lower rate of operations than the layer's large matrices.
_CORE_SLOWNESS = 1.5


def by_position(by_layer: Array, placement: Placement) -> Array:
    """Sums over the layers of each position."""
    totals = np.concatenate((np.zeros_like(by_layer[:1]), by_layer.cumsum(axis=0)))
    return np.asarray(np.diff(totals[np.cumsum((0, *placement.layers))], axis=0))


def by_stage(values: Array, stages: int) -> Array:
    """Sums over the positions of each stage."""
    return np.asarray(values.reshape(-1, stages, *values.shape[1:]).sum(axis=0))


class ModelSizes:
    def __init__(self, job: RecordedJob) -> None:
        model, arguments, layout = job.run.header.model, job.options.arguments, job.run.layout
        layers = sum(job.configuration.placement.layers)
        hidden, tokens = model.hidden_size or _USUAL_HIDDEN_SIZE, model.seq_length or _USUAL_SEQ_LENGTH
        sizes = layer_sizes(model, arguments)
        if sizes is None or len(sizes) != layers:
            sizes = [LayerSize(hidden * (12 * hidden + tokens), hidden * tokens, 12 * hidden**2, 0)] * layers
        multiply_adds, core, dense, experts = np.array(sizes, dtype=float).T
        vocabulary = hidden * (model.padded_vocab_size or model.vocab_size or _USUAL_VOCABULARY)
        #: By layer: the share of its forward that selective recomputation repeats.
        self.core_share: Array = np.minimum(_CORE_SLOWNESS * core / multiply_adds, 1)
        self.has_unlike_layers = has_unlike_layers(model, arguments)
        #: The work of the output layer and of all MTP layers, in mean layers.
        self.output_layers = float(vocabulary / multiply_adds.mean())
        self.mtp_count = model.mtp_num_layers or 0
        self.mtp_layers = self.mtp_count * float((multiply_adds[-1] + 2 * hidden**2) / multiply_adds.mean())
        self.is_tied = not model.untie_embeddings_and_output_weights

        expert_shards = layout.ep_size * (job.options.expert_tensor_shards or layout.tp_size)
        self._layers = np.stack((dense / layout.tp_size, experts / expert_shards), axis=1)
        self._mtp = self.mtp_count * (self._layers[-1] + (2 * hidden**2 / layout.tp_size, 0))
        self.embedding = vocabulary / layout.tp_size
        self._copies_per_replica = layout.cp_size * np.array([1, layout.tp_size / expert_shards])

        self.parameter_bytes, self.gradient_bytes = job.options.parameter_bytes, job.options.gradient_bytes
        shards = layout.cp_size * (layout.tp_size if arguments.get("sequence_parallel") else 1)
        #: Between two stages, at the recorded micro-batch size.
        self.message_bytes = (
            self.parameter_bytes * hidden * tokens * job.configuration.micro_batch_size / shards
        )

    def parameters(self, placement: Placement) -> Array:
        """By position: those that all replicas hold, and those of experts."""
        parameters = by_position(self._layers, placement)
        parameters[0, 0] += self.embedding
        if placement.stages > 1 or not self.is_tied:
            parameters[-1, 0] += self.embedding
        if self.mtp_count:
            parameters[placement.mtp_position] += self._mtp
            if placement.stages > 1:  # MTP embeds tokens too, with a copy of its own.
                parameters[placement.mtp_position, 0] += self.embedding
        return parameters

    def copies(self, dp_size: int) -> Array:
        """How many ranks hold each of those two kinds of parameters."""
        return np.asarray(np.maximum(dp_size * self._copies_per_replica, 1))
