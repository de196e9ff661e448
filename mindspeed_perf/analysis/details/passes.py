"""The sampled forwards and backwards, split into the model's parts, with every wait taken out."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.details.collectives import Collectives
from mindspeed_perf.analysis.details.records import Records
from mindspeed_perf.analysis.groups import by_group, group_ids, over_groups, sums
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.timeline import ordinals
from mindspeed_perf.schema.details import DetailKind, ModelPart
from mindspeed_perf.schema.spans import SpanKind

MODEL_PARTS = tuple(ModelPart)
_PART_KINDS = (DetailKind.LAYER_FORWARD, DetailKind.LAYER_BACKWARD, DetailKind.LAYER_RECOMPUTE)


@dataclass
class Passes:
    """An entry for each sampled forward and backward of each rank step."""

    rank_step: Array
    is_forward: Array
    chunk: Array
    #: A number from 0, the same for a rank step's forward and backward of one microbatch and chunk.
    microbatch: Array
    #: A number from 0, the same for the passes that the ranks of a TP, CP and EP group run together.
    group_pass: Array
    #: How many of the step's passes it stands for, and how much those differ in length.
    weight: Array
    variation: Array
    #: Without the waits for data and parameters.
    length_ms: Array
    #: Without its collectives too.
    work_ms: Array


@dataclass
class Parts:
    """An entry for each part of the model in each pass. An unknown count is -1."""

    in_pass: Array
    #: Its place in MODEL_PARTS.
    part: Array
    layer: Array
    #: False if only its experts were timed.
    is_timed: Array
    #: Three times that do not overlap.
    work_ms: Array
    recompute_ms: Array
    communication_ms: Array
    #: The routed experts' share of a forward's `work_ms`.
    experts_ms: Array
    #: A backward has those of its forward.
    tokens: Array
    parameters: Array
    activation_bytes: Array
    #: Only a backward has them.
    recomputed_bytes: Array


def split_passes(records: Records, collectives: Collectives) -> tuple[Passes, Parts]:
    spans, rank_step, rank_steps = records.passes, records.pass_rank_step, records.rank_steps
    waits = _Waits(records, collectives)
    paused_ms, communication_ms = waits.times_in(spans, rank_step)
    length_ms = np.maximum(spans["device_ms"] - paused_ms, 0)
    passes = Passes(
        rank_step,
        is_forward=spans["kind"] == SpanKind.FORWARD,
        chunk=spans["chunk"],
        microbatch=group_ids(rank_step, spans["chunk"], spans["microbatch"]),
        group_pass=group_ids(rank_steps.step[rank_step], rank_steps.group[rank_step], ordinals(rank_step)),
        weight=records.pass_weight,
        variation=records.pass_variation,
        length_ms=length_ms,
        work_ms=np.maximum(length_ms - communication_ms, 0),
    )
    return passes, _parts(records, passes, waits)


def _parts(records: Records, passes: Passes, waits: _Waits) -> Parts:
    details = records.details
    values = [part.value for part in MODEL_PARTS]
    part_of_name = np.array([values.index(name) if name in values else -1 for name in records.names])
    part = np.where(np.isin(details["kind"], _PART_KINDS), part_of_name[details["name"]], -1)
    timed = np.flatnonzero((part >= 0) & (details["span"] >= 0))
    experts = np.flatnonzero((details["kind"] == DetailKind.EXPERTS) & (details["span"] >= 0))
    experts = experts[passes.is_forward[details["span"][experts]]]
    parent = details["parent"][experts]
    has_part = (parent >= 0) & (part[parent] >= 0)
    part[experts] = np.where(has_part, part[parent], MODEL_PARTS.index(ModelPart.MOE))
    layer = details["layer"].copy()
    layer[experts] = np.where(has_part, layer[parent], layer[experts])

    chosen = np.concatenate((timed, experts))
    entry = group_ids(details["span"][chosen], part[chosen], layer[chosen])
    example = by_group(np.minimum, entry, chosen)
    of_timed, of_experts, count = entry[: len(timed)], entry[len(timed) :], len(example)

    def work_and_wait_ms(indices: Array) -> tuple[Array, Array]:
        spans = details[["device_start_ms", "device_ms"]][indices]
        paused_ms, communication_ms = waits.times_in(spans, records.rank_step[indices])
        return np.maximum(spans["device_ms"] - paused_ms - communication_ms, 0), communication_ms

    work_ms, communication_ms = work_and_wait_ms(timed)
    recomputes = details["kind"][timed] == DetailKind.LAYER_RECOMPUTE
    in_pass = details["span"][example]
    is_counted = sums(of_experts, details["tokens"][experts] >= 0, count) > 0
    tokens = np.where(is_counted, sums(of_experts, details["tokens"][experts], count), -1)
    is_forward = details["kind"][chosen] == DetailKind.LAYER_FORWARD
    has_bytes = recomputes & (details["bytes"][timed] >= 0)
    recomputed_bytes = sums(of_timed, details["bytes"][timed] * has_bytes, count)
    return Parts(
        in_pass,
        part[example],
        layer[example],
        is_timed=np.bincount(of_timed, minlength=count) > 0,
        work_ms=sums(of_timed, work_ms * ~recomputes, count),
        recompute_ms=sums(of_timed, work_ms * recomputes, count),
        communication_ms=sums(of_timed, communication_ms, count),
        experts_ms=sums(of_experts, work_and_wait_ms(experts)[0], count),
        tokens=over_groups(
            np.maximum, group_ids(passes.microbatch[in_pass], part[example], layer[example]), tokens
        ),
        parameters=by_group(np.maximum, entry, np.where(is_forward, details["parameters"][chosen], -1)),
        activation_bytes=by_group(np.maximum, entry, np.where(is_forward, details["bytes"][chosen], -1)),
        recomputed_bytes=np.where(sums(of_timed, has_bytes, count) > 0, recomputed_bytes, -1),
    )


class _Waits:
    """Each wait belongs to the span that holds its middle, on the device's clock."""

    def __init__(self, records: Records, collectives: Collectives) -> None:
        self._rank_step_count = len(records.rank_steps.step)
        self._pauses = records.pauses, records.pause_rank_step
        held = ~collectives.on_another_stream
        spans = records.details[["device_start_ms", "device_ms"]][collectives.record[held]]
        rank_step = collectives.rank_step[held]
        # The wait for a parameter gather is both a pause and a collective, and must count once.
        apart = _holders(*self._pauses, spans, rank_step) < 0
        self._collectives = spans[apart], rank_step[apart]

    def times_in(self, outer: Array, outer_rank_step: Array) -> list[Array]:
        """For spans that do not overlap: the time of the pauses in each, and that of the collectives."""
        totals_ms = []
        for spans, rank_step in (self._pauses, self._collectives):
            holder = _holders(outer, outer_rank_step, spans, rank_step)
            total_ms = sums(holder[holder >= 0], spans["device_ms"][holder >= 0], len(outer))
            # A wait that got no events could lie in any of its rank's spans.
            lacks_times = sums(rank_step, np.isnan(spans["device_ms"]), self._rank_step_count) > 0
            is_unknown = lacks_times[outer_rank_step] | np.isnan(outer["device_start_ms"])
            totals_ms.append(np.where(is_unknown, np.nan, total_ms))
        return totals_ms


def _holders(outer: Array, outer_rank_step: Array, inner: Array, inner_rank_step: Array) -> Array:
    """For each inner span, the outer one that holds its middle, or -1."""
    usable = np.flatnonzero(np.isfinite(outer["device_start_ms"]) & (outer["device_ms"] > 0))
    if not len(usable):
        return np.full(len(inner), -1)
    # Complex numbers sort by their real part first, so one search serves all rank steps.
    starts = outer_rank_step[usable] + 1j * outer["device_start_ms"][usable].astype(float)
    order = np.argsort(starts, kind="stable")
    middle_ms = inner["device_start_ms"].astype(float) + inner["device_ms"] / 2
    found = usable[order[np.searchsorted(starts[order], inner_rank_step + 1j * middle_ms, "right") - 1]]
    into_ms = middle_ms - outer["device_start_ms"][found]
    same_rank_step = outer_rank_step[found] == inner_rank_step
    holds = same_rank_step & (into_ms >= 0) & (into_ms <= outer["device_ms"][found])
    return np.where(holds, found, -1)
