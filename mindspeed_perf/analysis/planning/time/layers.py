"""Splits the stages' measured passes into layers, the two ends of the model and a fixed cost."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.details.breakdown import OTHER, LayerCost
from mindspeed_perf.analysis.groups import members_of
from mindspeed_perf.analysis.planning.recorded_job import RecordedJob
from mindspeed_perf.analysis.planning.time.measured import Measured
from mindspeed_perf.analysis.planning.time.sizes import Sizes, by_position, by_stage
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.details import ModelPart
from mindspeed_perf.stacks.configuration.choices import Configuration, RecomputeMethod

#: The rows of `Parts.ends`.
EMBEDDING, MTP, OUTPUT = range(3)
_ENDS = {ModelPart.EMBEDDING: EMBEDDING, ModelPart.MTP: MTP, ModelPart.OUTPUT_LAYER: OUTPUT}
# Layers of one kind on one stage that differ by less than this differ by noise.
_DISTINCT_SHARE = 0.15


class PartCost(NamedTuple):
    forward_ms: float
    backward_ms: float


@dataclass(frozen=True)
class ModelCosts:
    """For one microbatch, whatever the placement."""

    #: By layer.
    forward_ms: Array
    backward_ms: Array
    #: What a layer adds if it is recomputed: in part where recomputation is selective, and otherwise whole.
    recompute_ms: Array
    embedding: PartCost
    mtp: PartCost
    output: PartCost
    #: The fixed cost of one forward and one backward of a chunk.
    pass_ms: float
    #: By stage: work that stays there wherever the layers go.
    stage_extra_ms: Array


@dataclass(frozen=True)
class Parts:
    """Milliseconds for one microbatch of the recorded size."""

    #: By layer, and by end of the model: the forward and the backward.
    layers: Array
    ends: Array
    #: By layer: what recomputing it adds, whole and selectively.
    recompute: Array
    selective: Array
    #: Inside each forward and backward.
    fixed: float


def recomputed(configuration: Configuration) -> Array:
    """By layer: whether its whole forward runs twice."""
    counts = configuration.placement.layers
    whole = [configuration.recomputation.whole_layers(count) for count in counts]
    return np.asarray(np.arange(sum(counts)) < np.repeat(np.cumsum(counts) - counts + whole, counts))


def end_positions(configuration: Configuration) -> tuple[int, int, int]:
    return 0, configuration.placement.mtp_position, -1


def layer_stages(configuration: Configuration) -> Array:
    counts = configuration.placement.layers
    return np.repeat(np.arange(len(counts)) % configuration.stages, counts)


def equal_layers(job: RecordedJob, measured: Measured, sizes: Sizes) -> Parts:
    """A stage's time beyond its layers is that of the embedding, MTP or the output layer."""
    current, placement = job.configuration, job.configuration.placement
    counts, passes_ms = np.array(placement.layers_by_stage), measured.passes_ms.copy()
    is_selective = current.recomputation.method is RecomputeMethod.SELECTIVE
    repeated = by_stage(
        by_position(sizes.core_share if is_selective else 1.0 * recomputed(current), placement),
        current.stages,
    )
    # The output layer runs once more for each MTP layer.
    end_layers = np.array([0, sizes.mtp_layers, (1 + sizes.mtp_count) * sizes.output_layers])
    end_stages = np.array(end_positions(current)) % current.stages
    holding = np.flatnonzero(counts)
    # With a single stage of layers, only the count of operations can tell them from the ends.
    shares = counts + (np.bincount(end_stages, end_layers, current.stages) if len(holding) == 1 else 0)
    middle = np.setdiff1d(holding, end_stages)

    def layer_ms(stage_ms: Array) -> float:
        each_ms = stage_ms / np.maximum(shares, 1)
        if len(middle):
            # An end stage holds more than layers, so it is an upper bound.
            return float(
                min(np.median(each_ms[middle]), each_ms[holding].min() if len(middle) == 1 else np.inf)
            )
        return float(each_ms[holding].min())

    forward_ms = layer_ms(passes_ms[:, 0])
    passes_ms[:, 1] = np.maximum(passes_ms[:, 1] - repeated * forward_ms, passes_ms[:, 1] / 4)
    layer = np.array([forward_ms, layer_ms(passes_ms[:, 1])])
    beyond_ms = np.maximum(passes_ms - counts[:, None] * layer, 0)
    end_layers += 1e-9  # The embedding has its stage's share only where it is alone.
    end_shares = end_layers / np.bincount(end_stages, end_layers)[end_stages]
    end_shares[MTP] *= sizes.mtp_count > 0
    layers = np.tile(layer, (counts.sum(), 1))
    return Parts(
        layers,
        beyond_ms[end_stages] * end_shares[:, None],
        layers[:, 0],
        layers[:, 0] * sizes.core_share,
        0.0,
    )


def measured_layers(job: RecordedJob, measured: Measured, sizes: Sizes) -> Parts | None:
    """None unless detail steps timed every layer."""
    current, breakdown = job.configuration, job.breakdown
    stages = [breakdown.stages.get(stage) for stage in range(current.stages)] if breakdown else [None]
    stage_of = layer_stages(current)
    by_number: dict[int, list[LayerCost]] = {}
    ends, other_ms, found_on = np.zeros((current.stages, 3, 3)), np.zeros(current.stages), {}
    for number, stage in enumerate(stages):
        if stage is None or stage.layers is None or stage.compute_ms is None:
            return None
        for cost in stage.layers:
            if cost.part in _ENDS:
                ends[number, _ENDS[cost.part]] += _times_ms(cost)
            elif cost.layer is not None and cost.forward_ms is not None:
                by_number.setdefault(cost.layer, []).append(cost)
                found_on[cost.layer] = number
        other_ms[number] = (stage.compute_ms[OTHER] or 0.0) / current.microbatches
    numbers = sorted(by_number)
    if [found_on[number] for number in numbers] != stage_of.tolist():
        return None
    layers = np.array([sum(map(_times_ms, by_number[number])) for number in numbers])

    # Detail steps are slower than others, so each stage is brought to its ordinary passes.
    totals_ms = by_stage(by_position(layers, current.placement), current.stages) + ends.sum(axis=1)
    detailed_ms = np.stack((totals_ms[:, 0], totals_ms[:, 1:].sum(axis=1)), axis=1) + other_ms[:, None] / 2
    scale = (measured.passes_ms / np.maximum(detailed_ms, 1e-9))[:, [0, 1, 1]]
    layers, ends = layers * scale[stage_of], (ends * scale[:, None]).sum(axis=0)
    other_ms *= scale[:, :2].mean(axis=1)
    is_whole = recomputed(current)
    kinds = [str([(cost.part, cost.parameters) for cost in by_number[number]]) for number in numbers]
    kind = np.unique(kinds, return_inverse=True)[1]
    passes = _pooled(layers[:, :2], kind, stage_of)
    recompute, selective = passes[:, 0].copy(), passes[:, 0] * sizes.core_share
    for members in members_of(kind):
        shares = layers[members, 2] / np.maximum(layers[members, 0], 1e-9)
        if (seen := shares[is_whole[members] & (shares > 0)]).size:
            recompute[members] *= np.median(seen)
        if current.recomputation.method is RecomputeMethod.SELECTIVE and shares.any():
            selective[members] = passes[members, 0] * np.median(shares)
        elif not is_whole[members].all():
            # What other flags recompute stays as it is.
            passes[members, 1] += passes[members, 0] * np.median(shares[~is_whole[members]])
    # Recomputation that no span showed lies inside the backward.
    is_selective = current.recomputation.method is RecomputeMethod.SELECTIVE
    unseen_ms = (selective if is_selective else recompute * is_whole) * (layers[:, 2] == 0)
    if unseen_ms.any():
        passes[:, 1] = _pooled(
            np.maximum(layers[:, 1] - unseen_ms, layers[:, 1] / 4)[:, None], kind, stage_of
        )[:, 0]
    ends[:, 1] += ends[:, 2]
    # The last stage's other work is mostly the loss.
    ends[OUTPUT, 0] += other_ms[-1] - other_ms.min()
    return Parts(passes, ends[:, :2], recompute, selective, float(other_ms.min()) / (2 * current.chunks))


def _times_ms(cost: LayerCost) -> Array:
    """The forward, the backward and the recomputation, each with its share of the collectives."""
    times_ms = np.array([cost.forward_ms or 0.0, cost.backward_ms or 0.0, cost.recompute_ms or 0.0])
    # Selective recomputation repeats little of the forward, and so few of its collectives.
    weights = np.array([1, times_ms[1] > 0, times_ms[2] > times_ms[0] / 2])
    return np.asarray(times_ms + (cost.communication_ms or 0.0) * weights / weights.sum())


def _pooled(layers: Array, kind: Array, stage_of: Array) -> Array:
    """Layers of one kind count as equal, but for one that stands out on its own stage."""
    pooled, total_ms = layers.copy(), np.maximum(layers.sum(axis=1), 1e-9)
    for members in members_of(kind):
        own = np.ones(len(members))
        for stage in np.unique(stage_of[members]):
            here = stage_of[members] == stage
            own[here] = total_ms[members[here]] / np.median(total_ms[members[here]])
        own[abs(own - 1) < _DISTINCT_SHARE] = 1
        pooled[members] = own[:, None] * np.median(layers[members] / own[:, None], axis=0)
    return pooled
