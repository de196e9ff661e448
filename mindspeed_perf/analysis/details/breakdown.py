"""A step's compute by part of the model, and its exposed communication by process group."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.details import Details
from mindspeed_perf.analysis.details.limits import Limits
from mindspeed_perf.analysis.details.passes import MODEL_PARTS
from mindspeed_perf.analysis.groups import group_ids, group_means, members_of, over_groups, sums
from mindspeed_perf.analysis.numbers import dense_ids, float_or_none, int_or_none, ratio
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


@dataclass(frozen=True)
class StageBreakdown:
    #: Per step and rank, without collectives: the parts that the stage has, RECOMPUTE and OTHER.
    compute_ms: dict[str, float | None] | None
    #: For the axes that the stage communicates on. None for one that is not measured.
    communication: dict[str, Communication | None]
    layers: list[LayerCost] | None
    not_measured: Limits

    @property
    def exposed_share(self) -> float:
        """Of its forwards and backwards, the share that is known to be TP, CP or EP communication."""
        inside = (each for axis, each in self.communication.items() if each and axis != "dp")
        exposed_ms = sum(each.exposed_ms or 0.0 for each in inside)
        work_ms = sum(ms or 0.0 for ms in (self.compute_ms or {}).values())
        return exposed_ms / (exposed_ms + work_ms) if work_ms else 0.0


@dataclass(frozen=True)
class Breakdown:
    #: The detail steps behind the figures, and how many ranks were read.
    steps: list[int]
    ranks: int
    stages: dict[int, StageBreakdown]
    groups: dict[Group, Communication]


def break_down(run: StepTable, details: Details) -> Breakdown:
    slots, collectives = details.slots, details.collectives
    # The early detail step is part of the warm-up, so it counts only where there is no other.
    steady = ~run.warm_up[slots.rows]
    counted = steady if steady.any() else ~steady
    weight = slots.weight * counted[slots.step]
    on_axis = {axis: collectives.on_axis(axis) for axis in AXES}
    layers = _layers(details, weight)
    stages, is_measured = {}, np.zeros(len(collectives.slot), dtype=bool)
    for stage, limits in details.limits.items():
        on_stage = slots.stage[collectives.slot] == stage
        communication: dict[str, Communication | None] = {}
        for axis in AXES:
            own = np.flatnonzero(on_stage & on_axis[axis])
            if axis in limits:
                communication[axis] = None
            elif len(own):
                communication[axis], is_measured[own] = _communication(details, own, weight), True
        has_layers = LAYERS not in limits
        stages[stage] = StageBreakdown(
            _compute_ms(details, weight * (slots.stage == stage)) if has_layers else None,
            communication,
            layers.get(stage, []) if has_layers else None,
            limits,
        )
    measured = np.flatnonzero(is_measured)
    group = collectives.group[measured]
    groups = {
        collectives.groups[group[own[0]]]: _communication(details, measured[own], weight)
        for own in members_of(dense_ids(group))
    }
    ranks = len(np.unique(slots.column))
    return Breakdown(slots.steps[counted].tolist(), ranks, stages, dict(sorted(groups.items())))


def _mean(values: Array, weight: Array) -> float:
    known = np.isfinite(values)
    return ratio(float(values[known] @ weight[known]), weight[known].sum())


def _communication(details: Details, own: Array, slot_weight: Array) -> Communication:
    collectives, calls = details.collectives, details.collectives.calls
    slots, slot = np.unique(collectives.slot[own], return_inverse=True)
    call, repeats = collectives.call[own], collectives.weight[own]

    def per_step(values: Array) -> float:
        return _mean(np.bincount(slot, values * repeats), slot_weight[slots])

    exposed_ms = np.where(collectives.on_another_stream[own], 0, collectives.exposed_ms[own])
    transfer_ms = np.minimum(collectives.transfer_ms[own], exposed_ms)
    # The few collectives that cannot be split, as at the edge of the step, count as transfer.
    is_split = np.isfinite(transfer_ms)
    wait_ms = per_step(np.where(is_split, exposed_ms - transfer_ms, 0 * exposed_ms))
    if np.nansum(exposed_ms[~is_split]) > 0.1 * np.nansum(exposed_ms):
        wait_ms = np.nan
    timed = np.isfinite(calls.transfer_ms[call]) & (calls.bytes[call] > 0)
    weight = (repeats * slot_weight[slots][slot])[timed]
    bus_bytes, moving_ms = (
        float(each[call[timed]] @ weight) for each in (calls.bus_bytes, calls.transfer_ms)
    )
    total_ms = per_step(exposed_ms)
    return Communication(
        float_or_none(total_ms),
        float_or_none(total_ms - wait_ms),
        float_or_none(wait_ms),
        int_or_none(np.rint(per_step(calls.bytes[call]))),
        float_or_none(ratio(bus_bytes, moving_ms / 1e3), 0),
    )


def _compute_ms(details: Details, slot_weight: Array) -> dict[str, float | None]:
    passes, parts = details.passes, details.parts
    own = np.flatnonzero((slot_weight > 0)[passes.slot[parts.in_pass]] & parts.is_timed)
    in_pass, part = parts.in_pass[own], parts.part[own]

    def by_slot(values: Array) -> Array:
        return sums(passes.slot[in_pass], values * passes.weight[in_pass], len(slot_weight))

    totals_ms = {
        MODEL_PARTS[each].value: by_slot(parts.own_ms[own] * (part == each)) for each in np.unique(part)
    }
    totals_ms[RECOMPUTE] = by_slot(parts.recompute_ms[own])
    whole_ms = sums(passes.slot, passes.own_ms * passes.weight, len(slot_weight))
    totals_ms[OTHER] = np.maximum(whole_ms - sum(totals_ms.values()), 0)
    return {name: float_or_none(_mean(ms, slot_weight)) for name, ms in totals_ms.items()}


def _layers(details: Details, slot_weight: Array) -> dict[int, list[LayerCost]]:
    """By stage, in the order of the model."""
    passes, parts = details.passes, details.parts
    in_pass = parts.in_pass
    slot, is_forward = passes.slot[in_pass], passes.is_forward[in_pass]
    stage = details.slots.stage[slot]
    together = group_ids(passes.together[in_pass], parts.part, parts.layer)
    tokens = np.where(parts.tokens < 0, np.nan, parts.tokens)
    load = over_groups(np.maximum, together, tokens) / group_means(together, tokens)
    # The embedding comes before the layers, and the rest after them.
    place = np.array([0, 1, 1, 1, 2, 3])[parts.part]
    layers: dict[int, list[LayerCost]] = {}
    for own in members_of(group_ids(stage, place, parts.layer, parts.part)):
        first, weight = own[0], slot_weight[slot[own]] * parts.is_timed[own]
        forwards, backwards = weight * is_forward[own], weight * ~is_forward[own]
        # A frozen part has no backward.
        communication_ms = [_mean(parts.communication_ms[own], each) for each in (forwards, backwards)]
        limits = details.limits[stage[first]]
        has_load = EXPERTS not in limits and details.slots.group_size > 1
        cost = LayerCost(
            MODEL_PARTS[parts.part[first]],
            _known(parts.layer[first]),
            _known(passes.chunk[in_pass[own]].max()),
            forward_ms=float_or_none(_mean(parts.own_ms[own], forwards)),
            backward_ms=float_or_none(_mean(parts.own_ms[own], backwards)),
            recompute_ms=float_or_none(_mean(parts.recompute_ms[own], backwards)),
            communication_ms=None
            if limits.keys() & {"tp", "cp", "ep"}
            else float_or_none(np.nansum(communication_ms)),
            parameters=_known(parts.parameters[own].max()),
            activation_bytes=_known(parts.activation_bytes[own].max()),
            expert_load=float_or_none(_mean(load[own], forwards), 3) if has_load else None,
        )
        layers.setdefault(int(stage[first]), []).append(cost)
    return layers


def _known(count: int) -> int | None:
    return int(count) if count >= 0 else None
