"""The router sends more tokens to the experts of some ranks, and the rest of their EP group waits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Sequence

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.inside import Inside
from mindspeed_perf.analysis.causes.slow_rank import SlowRank
from mindspeed_perf.analysis.finding import Evidence, Finding, Remedy
from mindspeed_perf.analysis.groups import by_group, group_ids, medians_by_group, over_groups, sums
from mindspeed_perf.analysis.numbers import mean, ratio
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.stacks import expert_balancing

_LEAST_OVERLOAD = 0.1
_CHANCE_MULTIPLE = 1.5
_RECENT_STEPS = 3
_LEAST_GROWTH = 0.1
# A forward and a backward, where only the forward is measured.
_PASSES_PER_FORWARD = 3


@dataclass(frozen=True)
class ExpertImbalance(Evidence):
    cause = "expert_imbalance"
    #: The busy layers, the costliest first, each with the busiest rank's tokens over the mean in `last_step`.
    layers: Sequence[tuple[int, float]]
    #: The same over all those layers, in the first and the last detail step that was read.
    first_step: int
    first_load: float
    last_step: int
    load: float
    #: None with a single detail step.
    growing: bool | None
    #: False if the busiest rank changes from one microbatch or layer to the next.
    has_busiest_ranks: bool
    #: The gain once the slow ranks are fixed, if they hide much of it.
    gain_on_healthy_devices: float | None
    options: Sequence[expert_balancing.Option]


class _Loads(NamedTuple):
    """An entry for each MoE layer in each pass of a whole group."""

    step: Array
    group: Array
    layer: Array
    is_forward: Array
    #: Numbers from 0: for its group and layer, and that of its passes in `Passes.together`.
    site: Array
    passes: Array
    #: The most tokens of a rank over their mean, and what an even router could reach by chance.
    load: Array
    chance: Array
    #: What even routing would save: on healthy devices, and on those that the job has.
    cost_ms: Array
    saved_ms: Array


def find(context: Context) -> list[Finding[ExpertImbalance]]:
    inside = context.inside
    if inside is None or not np.isfinite(inside.pace.routed.tokens).any():
        return []
    steps, loads = inside.details.slots.steps, _loads(context, inside)
    recent = loads.step >= len(steps) - min(_RECENT_STEPS, -(-len(steps) // 3))
    overload = np.where(recent, loads.load - 1 - np.maximum(_LEAST_OVERLOAD, loads.chance), np.nan)
    is_busy = (medians_by_group(loads.site, overload, loads.site.max() + 1) >= 0)[loads.site]

    def shares(time_ms: Array) -> Array:
        count = inside.details.passes.together.max() + 1
        return inside.share_of_compute(sums(loads.passes, np.where(is_busy, time_ms, 0), count))

    cost = shares(loads.cost_ms)
    for group in np.unique(loads.group[is_busy]).tolist():
        if inside.has_ended(group, cost[-1, group], len(steps)):
            is_busy &= loads.group != group
    if not is_busy.any():
        return []
    cost, saved = shares(loads.cost_ms), shares(loads.saved_ms)
    by_step = _by_step(loads, is_busy, len(steps))
    since = int(np.argmax(by_step >= 1 + _LEAST_OVERLOAD / 2))
    cost, saved = _for_every_group(context, cost), _for_every_group(context, saved)

    # A drift is worth naming by what it costs now.
    now = np.broadcast_to(np.nan_to_num(cost[-1]), cost.shape)
    rough, worth = context.rough_gain(now[-1]), inside.gain(context.graph, now)
    if not (rough if worth is None else worth) >= context.least_gain:
        return []
    is_timed = inside.pace.is_clean[inside.pace.routed.in_pass].all()
    gain = inside.gain(context.graph, saved, since) if is_timed else None
    alone = inside.gain(context.graph, cost, since) if is_timed and context.is_named(SlowRank).any() else None
    if alone is not None and gain is not None and alone - gain < context.least_gain:
        alone = None
    context.explained_share += np.nan_to_num(mean(cost, axis=0))

    columns, has_busiest = _busiest(inside, loads, is_busy & recent)
    options = expert_balancing.options(context.options)
    evidence = ExpertImbalance(
        _layers(loads, is_busy & recent),
        *(int(steps[0]), float(by_step[0]), int(steps[-1]), float(by_step[-1])),
        growing=_is_growing(loads, is_busy, len(steps)),
        has_busiest_ranks=has_busiest,
        gain_on_healthy_devices=alone,
        options=options,
    )
    # Each option changes what the model learns or needs a choice of values, so none goes into `flags`.
    return [Finding(evidence, context.places(columns), gain, Remedy(), rough)]


def _loads(context: Context, inside: Inside) -> _Loads:
    details, routed = inside.details, inside.pace.routed
    together, tokens, size = routed.together, routed.tokens, details.slots.group_size
    slot, is_forward = details.passes.slot[routed.in_pass], details.passes.is_forward[routed.in_pass]
    is_slow = context.is_named(SlowRank)[details.slots.column[slot]] & (routed.healthy_ms > 0)
    slowdown = np.where(is_slow, routed.own_ms / routed.healthy_ms, 1)
    # Where a collective is not measured, its wait hides in the part. The experts' own span is still clean.
    experts_ms = _PASSES_PER_FORWARD * details.parts.experts_ms[routed.part]
    healthy_ms = np.where(inside.pace.is_clean[routed.in_pass], routed.own_ms / slowdown, experts_ms)

    example = by_group(np.minimum, together, np.arange(len(together)))
    most = by_group(np.maximum, together, tokens)
    even = np.where(np.bincount(together) == size, np.bincount(together, tokens) / size, np.nan)
    busiest_ms = by_group(np.maximum, together, np.where(tokens == most[together], healthy_ms, 0))
    # Tokens may cost less than their share, as in small batches, and cannot explain more than it.
    beyond_mean_ms = busiest_ms - np.bincount(together, healthy_ms) / size
    cost_ms = np.nan_to_num(np.minimum(beyond_mean_ms, busiest_ms * (1 - even / most)))
    now_ms = np.maximum(busiest_ms, by_group(np.maximum, together, np.where(is_slow, routed.own_ms, 0)))
    slot, part = slot[example], routed.part[example]
    group, layer = details.slots.group[slot], details.parts.layer[part]
    return _Loads(
        details.slots.step[slot],
        group,
        layer,
        is_forward[example],
        site=group_ids(group, details.parts.part[part], layer),
        passes=details.passes.together[routed.in_pass[example]],
        load=most / even,
        chance=_CHANCE_MULTIPLE * np.sqrt(2 * np.log(context.run.layout.ep_size) / even),
        cost_ms=cost_ms,
        saved_ms=now_ms - (busiest_ms - cost_ms) * by_group(np.maximum, together, slowdown),
    )


def _for_every_group(context: Context, shares: Array) -> Array:
    """Replicas have the same router, so one that was not read is like the usual one of its stage."""
    stage_of, shares = context.stage_of_group, shares.copy()
    for of_step in shares:
        usual = medians_by_group(stage_of, of_step, stage_of.max() + 1)
        np.copyto(of_step, usual[stage_of], where=np.isnan(of_step))
    return shares


def _by_step(loads: _Loads, chosen: Array, steps: int) -> Array:
    return np.array([mean(loads.load[chosen & (loads.step == step)]) for step in range(steps)])


def _is_growing(loads: _Loads, chosen: Array, steps: int) -> bool | None:
    third, chosen = max(1, steps // 3), chosen & loads.is_forward & np.isfinite(loads.load)
    sides = [chosen & (loads.step < third), chosen & (loads.step >= steps - third)]
    if steps < 2 or not all(side.any() for side in sides):
        return None
    early, late = (loads.load[side] for side in sides)
    noise = np.sqrt(early.var() / len(early) + late.var() / len(late))
    return bool(late.mean() - early.mean() >= max(_LEAST_GROWTH, 3 * noise))


def _layers(loads: _Loads, chosen: Array) -> list[tuple[int, float]]:
    latest = chosen & (loads.step == loads.step[chosen].max())
    layers = np.unique(loads.layer[latest]).tolist()
    layers.sort(key=lambda layer: -loads.cost_ms[chosen & (loads.layer == layer)].sum())
    return [(layer, float(mean(loads.load[latest & (loads.layer == layer)]))) for layer in layers]


def _busiest(inside: Inside, loads: _Loads, chosen: Array) -> tuple[Array, bool]:
    """The columns that the others wait for most, and whether those are most of the cost."""
    routed, slots = inside.pace.routed, inside.details.slots
    slot = inside.details.passes.slot[routed.in_pass]
    is_busiest = routed.tokens == over_groups(np.maximum, routed.together, routed.tokens)
    cost_ms = np.where(chosen, np.maximum(loads.cost_ms, 0), 0)[routed.together] * is_busiest
    by_column = np.bincount(slots.column[slot], cost_ms)
    columns = np.flatnonzero((by_column > 0) & (by_column >= 0.6 * by_column.max()))
    groups = np.unique(slots.group[np.isin(slots.column, columns)])
    are_few = len(columns) <= len(groups) * slots.group_size / 2
    in_those_groups_ms = cost_ms[np.isin(slots.group[slot], groups)].sum()
    return columns, bool(are_few and ratio(by_column[columns].sum(), in_those_groups_ms) >= 0.5)
