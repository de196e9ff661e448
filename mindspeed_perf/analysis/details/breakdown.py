"""A step's compute by part of the model, and its exposed communication by process group."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.details import Details
from mindspeed_perf.analysis.details.limits import Limits
from mindspeed_perf.analysis.details.passes import MODEL_PARTS
from mindspeed_perf.analysis.groups import group_ids, group_means, members_of, over_groups, sums
from mindspeed_perf.analysis.numbers import dense_ids, float_or_none, int_or_none, mean, ratio
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.schema.details import AXES, EXPERTS, LAYERS, Group, ModelPart

RECOMPUTE, OTHER = "recompute", "other"


@dataclass(frozen=True)
class Communication:
    """Means per step and rank. The exposed time is the sum of the next two."""

    exposed_ms: float | None
    transfer_ms: float | None
    #: For the last member to arrive.
    wait_ms: float | None
    bytes: int | None
    bus_bytes_per_second: float | None


@dataclass(frozen=True)
class LayerCost:
    """One part of one layer, for one microbatch on one rank. The four times do not overlap."""

    part: ModelPart
    #: Megatron's number, from 1. None for the embedding and the output layer.
    layer: int | None
    chunk: int | None
    forward_ms: float | None
    backward_ms: float | None
    recompute_ms: float | None
    communication_ms: float | None
    parameters: int | None
    activation_bytes: int | None
    #: The tokens of the busiest rank's experts, over the mean of its group.
    expert_load: float | None
    #: What its recomputation leaves allocated. None if it has none.
    recomputed_bytes: int | None = None


@dataclass(frozen=True)
class StageBreakdown:
    #: Per step and rank, without collectives: the parts that the stage has, RECOMPUTE and OTHER.
    compute_ms: dict[str, float | None] | None
    #: For the axes that the stage communicates on. None for one that is not measured.
    communication: dict[str, Communication | None]
    layers: list[LayerCost] | None
    not_measured: Limits
    #: Its forwards and backwards in all analysed steps, at the detail steps' number of microbatches.
    usual_ms: float
    #: The waiting that those have time for. A stall in a detail step says nothing about other steps.
    most_wait_ms: float

    @property
    def wait_share(self) -> float:
        """Of its forwards and backwards, the share in which members wait for each other."""
        wait_ms = min(_wait_ms(self.communication), self.most_wait_ms)
        return wait_ms / self.usual_ms if self.usual_ms > 0 else 0.0

    @property
    def exposed_share(self) -> float:
        """Of its forwards and backwards, the share that is known to be TP, CP or EP communication."""
        exposed_ms = sum(exposed.exposed_ms or 0.0 for exposed in _in_passes(self.communication))
        stray_ms = max(0.0, _wait_ms(self.communication) - self.most_wait_ms)
        return min(1.0, (exposed_ms - stray_ms) / self.usual_ms) if self.usual_ms > 0 else 0.0


@dataclass(frozen=True)
class Breakdown:
    #: The detail steps behind the figures, and how many ranks were read.
    steps: list[int]
    ranks: int
    stages: dict[int, StageBreakdown]
    groups: dict[Group, Communication]


def break_down(run: StepTable, rows: Array, details: Details) -> Breakdown:
    rank_steps, collectives = details.rank_steps, details.collectives
    # The early detail step is part of the warm-up, so it counts only where there is no other.
    steady = ~run.warm_up[rank_steps.rows]
    counted = steady if steady.any() else ~steady
    weight = rank_steps.weight * counted[rank_steps.step]
    on_axis = {axis: collectives.on_axis(axis) for axis in AXES}
    layers = _layers(details, weight)
    usual_ms, (least_ms, extra_ms) = _usual_ms(run, rows, details), _least_and_extra_ms(details)
    stages, is_measured = {}, np.zeros(len(collectives.rank_step), dtype=bool)
    for stage, limits in details.limits.items():
        on_stage = rank_steps.stage[collectives.rank_step] == stage
        communication: dict[str, Communication | None] = {}
        for axis in AXES:
            chosen = np.flatnonzero(on_stage & on_axis[axis])
            if axis in limits:
                communication[axis] = None
            elif len(chosen):
                communication[axis], is_measured[chosen] = _communication(details, chosen, weight), True
        has_layers, stage_weight = LAYERS not in limits, weight * (rank_steps.stage == stage)
        # The slower members' extra work takes its part of the spare time.
        spare_ms, wait_ms = _mean(usual_ms - least_ms, stage_weight), _wait_ms(communication)
        most_wait_ms = spare_ms * ratio(wait_ms, wait_ms + _mean(extra_ms, stage_weight))
        stages[stage] = StageBreakdown(
            _compute_ms(details, stage_weight) if has_layers else None,
            communication,
            layers.get(stage, []) if has_layers else None,
            limits,
            usual_ms=_mean(usual_ms, stage_weight),
            most_wait_ms=wait_ms if np.isnan(most_wait_ms) else max(0.0, most_wait_ms),
        )
    measured = np.flatnonzero(is_measured)
    group = collectives.group[measured]
    groups = {
        collectives.groups[group[chosen[0]]]: _communication(details, measured[chosen], weight)
        for chosen in members_of(dense_ids(group))
    }
    ranks = len(np.unique(rank_steps.column))
    return Breakdown(rank_steps.steps[counted].tolist(), ranks, stages, dict(sorted(groups.items())))


def _in_passes(communication: dict[str, Communication | None]) -> list[Communication]:
    return [exposed for axis, exposed in communication.items() if exposed and axis != "dp"]


def _wait_ms(communication: dict[str, Communication | None]) -> float:
    return sum(exposed.wait_ms or 0.0 for exposed in _in_passes(communication))


def _usual_ms(run: StepTable, rows: Array, details: Details) -> Array:
    """By rank step. It goes by microbatch, since the batch size may have changed."""
    rank_steps, table = details.rank_steps, run.table
    passes_ms = table["forward_ms"][rows] + table["backward_ms"][rows]
    microbatch_ms = mean(passes_ms / table["microbatches"][rows], axis=0)[rank_steps.column]
    microbatches = table["microbatches"][rank_steps.rows[rank_steps.step], rank_steps.column]
    return np.asarray(microbatch_ms * microbatches)


def _least_and_extra_ms(details: Details) -> list[Array]:
    """By rank step: its transfers with the work of its group's quickest member, and its work beyond that."""
    passes, collectives = details.passes, details.collectives
    in_passes = (collectives.in_pass >= 0) & ~collectives.on_another_stream
    transfer_ms = np.nan_to_num(collectives.transfer_ms[in_passes])
    quickest_ms = over_groups(np.minimum, passes.group_pass, passes.work_ms)
    least_ms = quickest_ms + sums(collectives.in_pass[in_passes], transfer_ms, len(quickest_ms))
    return [
        sums(passes.rank_step, time_ms * passes.weight, len(details.rank_steps.step))
        for time_ms in (least_ms, passes.work_ms - quickest_ms)
    ]


def _mean(values: Array, weight: Array) -> float:
    measured = np.isfinite(values)
    return ratio(float(values[measured] @ weight[measured]), weight[measured].sum())


def _communication(details: Details, chosen: Array, rank_step_weight: Array) -> Communication:
    collectives, calls = details.collectives, details.collectives.calls
    rank_steps, rank_step = np.unique(collectives.rank_step[chosen], return_inverse=True)
    call, repeats = collectives.call[chosen], collectives.weight[chosen]

    def per_step(values: Array) -> float:
        return _mean(np.bincount(rank_step, values * repeats), rank_step_weight[rank_steps])

    exposed_ms = np.where(collectives.on_another_stream[chosen], 0, collectives.exposed_ms[chosen])
    transfer_ms = np.minimum(collectives.transfer_ms[chosen], exposed_ms)
    # The few collectives that cannot be split, as at the edge of the step, count as transfer.
    is_split = np.isfinite(transfer_ms)
    wait_ms = per_step(np.where(is_split, exposed_ms - transfer_ms, 0 * exposed_ms))
    if np.nansum(exposed_ms[~is_split]) > 0.1 * np.nansum(exposed_ms):
        wait_ms = np.nan
    timed = np.isfinite(calls.transfer_ms[call]) & (calls.bytes[call] > 0)
    weight = (repeats * rank_step_weight[rank_steps][rank_step])[timed]
    bus_bytes = float(calls.bus_bytes[call[timed]] @ weight)
    moving_ms = float(calls.transfer_ms[call[timed]] @ weight)
    total_ms = per_step(exposed_ms)
    return Communication(
        float_or_none(total_ms),
        float_or_none(total_ms - wait_ms),
        float_or_none(wait_ms),
        int_or_none(np.rint(per_step(calls.bytes[call]))),
        float_or_none(ratio(bus_bytes, moving_ms / 1e3), 0),
    )


def _compute_ms(details: Details, rank_step_weight: Array) -> dict[str, float | None]:
    passes, parts = details.passes, details.parts
    chosen = np.flatnonzero((rank_step_weight > 0)[passes.rank_step[parts.in_pass]] & parts.is_timed)
    in_pass, part = parts.in_pass[chosen], parts.part[chosen]

    def by_rank_step(values: Array) -> Array:
        return sums(passes.rank_step[in_pass], values * passes.weight[in_pass], len(rank_step_weight))

    totals_ms = {
        MODEL_PARTS[index].value: by_rank_step(parts.work_ms[chosen] * (part == index))
        for index in np.unique(part)
    }
    totals_ms[RECOMPUTE] = by_rank_step(parts.recompute_ms[chosen])
    in_passes_ms = sums(passes.rank_step, passes.work_ms * passes.weight, len(rank_step_weight))
    totals_ms[OTHER] = np.maximum(in_passes_ms - sum(totals_ms.values()), 0)
    return {name: float_or_none(_mean(ms, rank_step_weight)) for name, ms in totals_ms.items()}


def _layers(details: Details, rank_step_weight: Array) -> dict[int, list[LayerCost]]:
    """By stage, in the order of the model."""
    passes, parts = details.passes, details.parts
    in_pass = parts.in_pass
    rank_step, is_forward = passes.rank_step[in_pass], passes.is_forward[in_pass]
    stage = details.rank_steps.stage[rank_step]
    group_part = group_ids(passes.group_pass[in_pass], parts.part, parts.layer)
    tokens = np.where(parts.tokens < 0, np.nan, parts.tokens)
    load = over_groups(np.maximum, group_part, tokens) / group_means(group_part, tokens)
    # The embedding comes before the layers, and the rest after them.
    place = np.array([0, 1, 1, 1, 2, 3])[parts.part]
    layers: dict[int, list[LayerCost]] = {}
    for entries in members_of(group_ids(stage, place, parts.layer, parts.part)):
        first, weight = entries[0], rank_step_weight[rank_step[entries]] * parts.is_timed[entries]
        forwards, backwards = weight * is_forward[entries], weight * ~is_forward[entries]
        # A frozen part has no backward.
        communication_ms = [
            _mean(parts.communication_ms[entries], weights) for weights in (forwards, backwards)
        ]
        limits = details.limits[stage[first]]
        has_collectives = limits.keys().isdisjoint(("tp", "cp", "ep"))
        has_load = EXPERTS not in limits and details.rank_steps.group_size > 1
        cost = LayerCost(
            MODEL_PARTS[parts.part[first]],
            _count_or_none(parts.layer[first]),
            _count_or_none(passes.chunk[in_pass[entries]].max()),
            forward_ms=float_or_none(_mean(parts.work_ms[entries], forwards)),
            backward_ms=float_or_none(_mean(parts.work_ms[entries], backwards)),
            recompute_ms=float_or_none(_mean(parts.recompute_ms[entries], backwards)),
            communication_ms=float_or_none(np.nansum(communication_ms)) if has_collectives else None,
            parameters=_count_or_none(parts.parameters[entries].max()),
            activation_bytes=_count_or_none(parts.activation_bytes[entries].max()),
            expert_load=float_or_none(_mean(load[entries], forwards), 3) if has_load else None,
            recomputed_bytes=_count_or_none(parts.recomputed_bytes[entries].max()),
        )
        layers.setdefault(int(stage[first]), []).append(cost)
    return layers


def _count_or_none(count: int) -> int | None:
    return int(count) if count >= 0 else None
