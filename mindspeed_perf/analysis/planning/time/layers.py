"""Splits the stages' measured passes into layers, the two ends of the model and a fixed cost."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.details.breakdown import OTHER, LayerCost
from mindspeed_perf.analysis.groups import members_of
from mindspeed_perf.analysis.planning.recorded_job import RecordedJob
from mindspeed_perf.analysis.planning.time.measured import Measured
from mindspeed_perf.analysis.planning.time.sizes import ModelSizes, by_position, by_stage
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.details import ModelPart
from mindspeed_perf.stacks.configuration.choices import Configuration, RecomputeMethod

#: The rows of `Parts.ends`.
EMBEDDING_ROW, MTP_ROW, OUTPUT_ROW = range(3)
_ENDS = {ModelPart.EMBEDDING: EMBEDDING_ROW, ModelPart.MTP: MTP_ROW, ModelPart.OUTPUT_LAYER: OUTPUT_ROW}
# Layers of one kind on one stage that differ by less than this share, or than so many times the
# spread of the passes, differ by noise.
_DISTINCT_SHARE, _DISTINCT_SPREADS = 0.15, 4
# The embedding only looks rows up. This is its usual time and its longest, in layers.
_EMBEDDING_IN_LAYERS, _MOST_EMBEDDING_IN_LAYERS = 0.02, 0.25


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


def recomputes_mtp(configuration: Configuration) -> bool:
    return configuration.recomputation.method is RecomputeMethod.UNIFORM


def end_positions(configuration: Configuration) -> tuple[int, int, int]:
    return 0, configuration.placement.mtp_position, -1


def layer_stages(configuration: Configuration) -> Array:
    counts = configuration.placement.layers
    return np.repeat(np.arange(len(counts)) % configuration.stages, counts)


def equal_layers(job: RecordedJob, measured: Measured, sizes: ModelSizes) -> Parts:
    """A stage's time beyond its layers is that of the embedding, MTP or the output layer."""
    current, placement = job.configuration, job.configuration.placement
    counts, end_stages = (
        np.array(placement.layers_by_stage),
        np.array(end_positions(current)) % current.stages,
    )
    # The output layer runs once more for each MTP layer.
    end_work = np.array([_EMBEDDING_IN_LAYERS, sizes.mtp_layers, (1 + sizes.mtp_count) * sizes.output_layers])
    stage_end_work = np.bincount(end_stages, end_work, current.stages)
    holding = np.flatnonzero(counts)
    middle = np.setdiff1d(holding, end_stages)
    # With a single stage of layers, only the count of operations can tell them from the ends.
    work = counts + stage_end_work * (len(holding) == 1)

    def layer_ms(stage_ms: Array) -> float:
        each_ms = stage_ms / np.maximum(work, 1)
        # Each stage gives an upper bound. Two middle stages that agree are better than the least.
        return float(
            np.sort(each_ms[middle])[(len(middle) - 1) // 2] if len(middle) > 1 else each_ms[holding].min()
        )

    forward_ms, backward_ms = measured.passes_ms.T
    layer_forward_ms = layer_ms(forward_ms)
    repeated = by_stage(by_position(_repeated_share(current, sizes), placement), current.stages)
    repeated[end_stages[MTP_ROW]] += sizes.mtp_layers * recomputes_mtp(current)
    backward_ms = _without_recomputation(backward_ms, repeated * layer_forward_ms)
    layer = np.array([layer_forward_ms, layer_ms(backward_ms)])
    beyond_ms = np.maximum(np.stack((forward_ms, backward_ms), axis=1) - np.outer(counts, layer), 0)
    ends = beyond_ms[end_stages] * (end_work / stage_end_work[end_stages])[:, None]
    # More than this is other work, which the stage keeps as its extra.
    ends[EMBEDDING_ROW] = np.minimum(ends[EMBEDDING_ROW], _MOST_EMBEDDING_IN_LAYERS * layer)
    layers = np.tile(layer, (counts.sum(), 1))
    return Parts(layers, ends, layers[:, 0], layers[:, 0] * sizes.core_share, fixed=0.0)


class _Timed(NamedTuple):
    """From the detail steps, at the pace of ordinary ones."""

    #: By layer, and by end of the model: the forward, the backward and the recomputation.
    layers: Array
    ends: Array
    #: By layer: the same number for those with the same parts and parameters.
    kind: Array
    #: By stage: what its passes take outside those parts.
    other_ms: Array


def measured_layers(job: RecordedJob, measured: Measured, sizes: ModelSizes) -> Parts | None:
    """None unless detail steps timed every layer."""
    current, timed = job.configuration, _timed(job, measured)
    if timed is None:
        return None
    forward_ms, backward_ms, repeated_ms = timed.layers.T
    expected = _repeated_share(current, sizes)
    # Recomputation that no span showed lies inside the backward.
    backward_ms = _without_recomputation(backward_ms, expected * forward_ms * (repeated_ms == 0))
    noise = max(_DISTINCT_SHARE, _DISTINCT_SPREADS * measured.spread.between_passes)
    passes = _pooled(np.stack((forward_ms, backward_ms), axis=1), timed.kind, layer_stages(current), noise)
    whole, selective = np.ones(len(passes)), sizes.core_share.copy()
    shares = repeated_ms / np.maximum(forward_ms, 1e-9)
    for members in members_of(timed.kind):
        asked, others = members[expected[members] > 0], members[expected[members] == 0]
        if shares[asked].any():
            is_selective = current.recomputation.method is RecomputeMethod.SELECTIVE
            (selective if is_selective else whole)[members] = np.median(shares[asked])
        if len(others):  # What other flags recompute stays as it is.
            passes[members, 1] += passes[members, 0] * np.median(shares[others])
    ends, fixed_ms = timed.ends[:, :2].copy(), float(timed.other_ms.min())
    # The last stage's other work is mostly the loss.
    ends[OUTPUT_ROW, 0] += timed.other_ms[-1] - fixed_ms
    ends[:, 1] += timed.ends[:, 2]
    ends[MTP_ROW, 1] = _without_recomputation(ends[MTP_ROW, 1], ends[MTP_ROW, 0] * recomputes_mtp(current))
    return Parts(
        passes, ends, passes[:, 0] * whole, passes[:, 0] * selective, fixed_ms / (2 * current.chunks)
    )


def _repeated_share(configuration: Configuration, sizes: ModelSizes) -> Array:
    """By layer: how much of its forward should run twice."""
    is_selective = configuration.recomputation.method is RecomputeMethod.SELECTIVE
    return sizes.core_share if is_selective else recomputed(configuration).astype(float)


def _without_recomputation(backward_ms: Array, recompute_ms: Array) -> Array:
    return np.asarray(np.maximum(backward_ms - recompute_ms, backward_ms / 4))


def _timed(job: RecordedJob, measured: Measured) -> _Timed | None:
    current, stage_of = job.configuration, layer_stages(job.configuration)
    by_layer: dict[tuple[int, int], list[LayerCost]] = {}
    ends, other_ms = np.zeros((current.stages, 3, 3)), np.zeros(current.stages)
    for number in range(current.stages):
        stage = job.breakdown.stages.get(number) if job.breakdown else None
        if stage is None or stage.layers is None or stage.compute_ms is None:
            return None
        for cost in stage.layers:
            if cost.part in _ENDS:
                ends[number, _ENDS[cost.part]] += _times_ms(cost)
            elif cost.layer is not None and cost.forward_ms is not None:
                by_layer.setdefault((cost.layer, number), []).append(cost)
        # The detail steps may have had another number of microbatches.
        microbatches = stage.usual_ms / measured.passes_ms[number].sum()
        other_ms[number] = (stage.compute_ms[OTHER] or 0.0) / (microbatches if microbatches > 0 else np.inf)
    if [number for _, number in sorted(by_layer)] != stage_of.tolist():
        return None
    in_order = [by_layer[key] for key in sorted(by_layer)]
    layers = np.array([sum(map(_times_ms, costs)) for costs in in_order])
    kinds = [str([(cost.part, cost.parameters) for cost in costs]) for costs in in_order]

    # Detail steps are slower than others, so each stage is brought to its ordinary passes.
    totals_ms = by_stage(by_position(layers, current.placement), current.stages) + ends.sum(axis=1)
    passes_ms = np.stack((totals_ms[:, 0], totals_ms[:, 1:].sum(axis=1)), axis=1) + other_ms[:, None] / 2
    if not passes_ms.all():
        return None
    scale = (measured.passes_ms / passes_ms)[:, [0, 1, 1]]
    return _Timed(
        layers * scale[stage_of],
        (ends * scale[:, None]).sum(axis=0),
        np.unique(kinds, return_inverse=True)[1],
        other_ms * scale[:, :2].mean(axis=1),
    )


def _times_ms(cost: LayerCost) -> Array:
    """The forward, the backward and the recomputation, each with its share of the collectives."""
    times_ms = np.array([cost.forward_ms or 0.0, cost.backward_ms or 0.0, cost.recompute_ms or 0.0])
    # Selective recomputation repeats little of the forward, and so few of its collectives.
    weights = np.array([1, times_ms[1] > 0, times_ms[2] > times_ms[0] / 2])
    return np.asarray(times_ms + (cost.communication_ms or 0.0) * weights / weights.sum())


def _pooled(layers: Array, kind: Array, stage_of: Array, noise: float) -> Array:
    """Layers of one kind count as equal, but for one that stands out on its own stage."""
    pooled, total_ms = layers.copy(), np.maximum(layers.sum(axis=1), 1e-9)
    for members in members_of(kind):
        own = np.ones(len(members))
        for stage in np.unique(stage_of[members]):
            here = stage_of[members] == stage
            own[here] = total_ms[members[here]] / np.median(total_ms[members[here]])
        own[abs(own - 1) < noise] = 1
        pooled[members] = own[:, None] * np.median(layers[members] / own[:, None], axis=0)
    return pooled
