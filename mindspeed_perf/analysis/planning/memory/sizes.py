"""The parameters and activations of each part of the model, measured where the run allows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.details.breakdown import LayerCost
from mindspeed_perf.analysis.planning.memory.formulas import Formulas
from mindspeed_perf.analysis.planning.recorded_job import RecordedJob
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.details import ModelPart
from mindspeed_perf.stacks.configuration.choices import RecomputeMethod

#: The parts that are no layers come after the layers.
EMBEDDING, MTP, OUTPUT = -3, -2, -1
# The embedding of the next tokens, two norms, their join and its projection.
_TENSORS_BEFORE_MTP_LAYER = 6


@dataclass(frozen=True)
class PartSizes:
    """On one rank, for one microbatch of the recorded size. The last axis is by part."""

    dense_parameters: Array
    expert_parameters: Array
    #: What a forward keeps without recomputation, and with the selective one.
    whole_bytes: Array
    selective_bytes: Array
    #: What its backward needs for a moment, beside those: at its start, and in its attention.
    working_bytes: Array
    attention_working_bytes: Array
    #: Of its largest weight.
    largest_parameters: Array
    #: The stage that it was on.
    stage: Array
    has_experts: Array
    #: Whether every layer's parameters and `whole_bytes` were measured.
    is_measured: bool


class _Part(NamedTuple):
    """One entry of each of the first arrays of `PartSizes`."""

    dense_parameters: float = 0
    expert_parameters: float = 0
    whole_bytes: float = 0
    selective_bytes: float = 0
    working_bytes: float = 0
    attention_working_bytes: float = 0
    largest_parameters: float = 0


def part_sizes(job: RecordedJob, formulas: Formulas) -> PartSizes:
    placement, recomputation = job.configuration.placement, job.configuration.recomputation
    is_selective = recomputation.method is RecomputeMethod.SELECTIVE
    measured, ends = _measured_parts(job)
    rows: list[_Part] = []
    stages, has_experts, is_measured = [], [], True
    for position, count in enumerate(placement.layers):
        for place in range(count):
            attention, mlp = measured[position][place] if measured[position] else (None, None)
            has_experts.append(mlp.part is ModelPart.MOE if mlp else formulas.has_experts(len(rows)))
            is_repeated = place < recomputation.whole_layers(count)
            kept = [_activation_bytes(part, is_repeated, is_selective) for part in (attention, mlp)]
            is_measured &= None not in kept
            rows.append(_layer(formulas, has_experts[-1], attention, mlp, kept, is_selective))
            stages.append(position % placement.stages)
    last = rows[-1] if rows else _layer(formulas, False, None, None, [None, None], False)
    rows += _ends(job, formulas, ends, last)
    stages += [0, placement.mtp_position % placement.stages, placement.stages - 1]
    dense, experts, whole, selective, working, in_attention, largest = np.array(rows, dtype=float).T
    return PartSizes(
        dense,
        experts,
        whole,
        selective,
        working,
        in_attention,
        largest,
        np.array(stages),
        np.array([*has_experts, False, False, False]),
        is_measured,
    )


def _measured_parts(
    job: RecordedJob,
) -> tuple[list[list[tuple[LayerCost, LayerCost]]], dict[ModelPart, LayerCost]]:
    """By position: each layer's attention and MLP, or none unless all are there. And the other parts."""
    placement = job.configuration.placement
    layers: list[list[tuple[LayerCost, LayerCost]]] = [[] for _ in placement.layers]
    ends = {}
    for stage, breakdown in job.breakdown.stages.items() if job.breakdown else ():
        parts = breakdown.layers or []
        ends.update({part.part: part for part in parts if part.layer is None})
        attentions = {part.layer: part for part in parts if part.part is ModelPart.ATTENTION}
        mlps = [part for part in parts if part.part in (ModelPart.MLP, ModelPart.MOE)]
        pairs = [(attentions[mlp.layer], mlp) for mlp in mlps if mlp.layer in attentions]
        if stage < placement.stages and len(pairs) == placement.layers_by_stage[stage]:
            for position in range(stage, len(layers), placement.stages):
                count = placement.layers[position]
                layers[position], pairs = pairs[:count], pairs[count:]
    return layers, ends


def _activation_bytes(part: LayerCost | None, is_repeated: bool, is_selective: bool) -> float | None:
    if part is None or is_repeated:
        return part.recomputed_bytes if part else None
    if part.activation_bytes is None:
        return None
    return part.activation_bytes + ((part.recomputed_bytes or 0) if is_selective else 0)


def _layer(
    formulas: Formulas,
    has_experts: bool,
    attention: LayerCost | None,
    mlp: LayerCost | None,
    kept: list[float | None],
    is_selective: bool,
) -> _Part:
    usual = formulas.mlp(has_experts)
    usual_attention_bytes = formulas.attention_bytes + formulas.core_bytes
    attention_bytes = usual_attention_bytes if kept[0] is None else kept[0]
    mlp_bytes = usual.activation_bytes if kept[1] is None else kept[1]
    whole = attention_bytes + mlp_bytes
    selective = whole - min(
        attention_bytes * formulas.core_bytes / usual_attention_bytes, formulas.most_core_bytes
    )
    dense, experts = formulas.attention_parameters + usual.dense_parameters, usual.expert_parameters
    if attention and mlp and attention.parameters is not None and mlp.parameters is not None:
        experts = max(0, mlp.parameters - usual.dense_parameters) if has_experts else 0
        dense = attention.parameters + mlp.parameters - experts
        if is_selective and None not in kept:
            selective = (attention.activation_bytes or 0) + (mlp.activation_bytes or 0)
            # The core's output was kept, and its recomputation made another.
            whole -= min(attention.recomputed_bytes or 0, formulas.core_output_bytes)
    # The attention's backward comes when the MLP's activations are free again.
    in_attention = 2 * formulas.scores_bytes - mlp_bytes
    return _Part(dense, experts, whole, selective, usual.widest_bytes, in_attention, usual.largest_parameters)


def _ends(
    job: RecordedJob, formulas: Formulas, measured: dict[ModelPart, LayerCost], last: _Part
) -> list[_Part]:
    """The embedding, MTP, whose layers are like the last one, and the output layer."""

    def counted(part: ModelPart, parameters: float, kept_bytes: float) -> tuple[float, float]:
        cost = measured.get(part)
        if cost is None:
            return parameters, kept_bytes
        return cost.parameters or parameters, cost.activation_bytes or kept_bytes

    table, depth, hidden = formulas.table_parameters, formulas.mtp_layers, formulas.hidden_bytes
    embedding, embedding_bytes = counted(ModelPart.EMBEDDING, table, hidden)
    output, output_bytes = counted(
        ModelPart.OUTPUT_LAYER, table, (1 + depth) * (formulas.logits_bytes + hidden)
    )
    method = job.configuration.recomputation.method
    layer_bytes = last.selective_bytes if method is RecomputeMethod.SELECTIVE else last.whole_bytes
    usual_bytes = depth * (layer_bytes + _TENSORS_BEFORE_MTP_LAYER * hidden)
    parameters = depth * (last.dense_parameters + last.expert_parameters + formulas.mtp_projection_parameters)
    parameters, mtp_bytes = counted(ModelPart.MTP, parameters, usual_bytes)
    joining_bytes = (usual_bytes if method is RecomputeMethod.UNIFORM else mtp_bytes) - depth * layer_bytes
    experts = min(parameters, depth * last.expert_parameters)
    mtp = last._replace(
        dense_parameters=parameters - experts,
        expert_parameters=experts,
        whole_bytes=depth * last.whole_bytes + joining_bytes,
        selective_bytes=max(0, depth * last.selective_bytes + joining_bytes),
    )
    return [
        _Part(embedding, 0, embedding_bytes, embedding_bytes, largest_parameters=table),
        mtp if depth else _Part(),
        _Part(output, 0, output_bytes, output_bytes, formulas.half_logits_bytes, largest_parameters=table),
    ]
