"""The router sends more tokens to the experts of some ranks, and the rest of their EP group waits."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, Sequence

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.group_view import GroupView
from mindspeed_perf.analysis.causes.slow_rank import SlowRank
from mindspeed_perf.analysis.finding import Evidence, Finding, Remedy
from mindspeed_perf.analysis.groups import (
    by_group,
    group_ids,
    group_means,
    medians_by_group,
    over_groups,
    sums,
)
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
    #: None with a single detail step, or if the load rose by no more than its noise.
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
    #: Numbers from 0: for its group and layer, and its `Passes.group_pass`.
    site: Array
    group_pass: Array
    #: The most tokens of a rank over their mean, and what an even router could reach by chance.
    load: Array
    chance: Array
    #: What even routing would save: on healthy devices, and on those that the job has.
    cost_ms: Array
    saved_ms: Array


def find(context: Context) -> list[Finding[ExpertImbalance]]:
    view = context.group_view
    if view is None or not np.isfinite(view.work.routed.tokens).any():
        return []
    steps, loads = view.details.rank_steps.steps, _loads(context, view)
    recent = loads.step >= len(steps) - min(_RECENT_STEPS, math.ceil(len(steps) / 3))
    overload = np.where(recent, loads.load - 1 - np.maximum(_LEAST_OVERLOAD, loads.chance), np.nan)
    is_busy = (medians_by_group(loads.site, overload, loads.site.max() + 1) >= 0)[loads.site]

    def shares(time_ms: Array) -> Array:
        count = view.details.passes.group_pass.max() + 1
        return view.share_of_compute(sums(loads.group_pass, np.where(is_busy, time_ms, 0), count))

    cost = shares(loads.cost_ms)
    for group in np.unique(loads.group[is_busy]).tolist():
        if view.has_ended(group, cost[-1, group], len(steps)):
            is_busy &= loads.group != group
    if not is_busy.any():
        return []
    cost, saved = shares(loads.cost_ms), shares(loads.saved_ms)
    by_step = _by_step(loads, is_busy, len(steps))
    since = int(np.argmax(by_step >= 1 + _LEAST_OVERLOAD / 2))
    cost, saved = _for_every_group(context, cost), _for_every_group(context, saved)

    # A drift is worth naming by what it costs now.
    now = np.broadcast_to(np.nan_to_num(cost[-1]), cost.shape)
    rough, gain_now = context.rough_gain(now[-1]), view.gain(context.graph, now)
    if not (rough if gain_now is None else gain_now) >= context.least_gain:
        return []
    is_timed = view.work.waits_measured[view.work.routed.in_pass].all()
    gain = view.gain(context.graph, saved, since) if is_timed else None
    gain_if_healthy = None
    if is_timed and context.is_named(SlowRank).any():
        gain_if_healthy = view.gain(context.graph, cost, since)
    if gain_if_healthy is not None and gain is not None and gain_if_healthy - gain < context.least_gain:
        gain_if_healthy = None
    context.explained_share += np.nan_to_num(mean(cost, axis=0))

    columns, has_busiest = _busiest(view, loads, is_busy & recent)
    options = expert_balancing.options(context.options)
    evidence = ExpertImbalance(
        _layers(loads, is_busy & recent),
        first_step=int(steps[0]),
        first_load=float(by_step[0]),
        last_step=int(steps[-1]),
        load=float(by_step[-1]),
        growing=_is_growing(loads, is_busy, len(steps)),
        has_busiest_ranks=has_busiest,
        gain_on_healthy_devices=gain_if_healthy,
        options=options,
    )
    # Each option changes what the model learns or needs a choice of values, so none goes into `flags`.
    return [Finding(evidence, context.places(columns), gain, Remedy(), rough)]


def _loads(context: Context, view: GroupView) -> _Loads:
    details, routed = view.details, view.work.routed
    group_part, tokens, size = routed.group_part, routed.tokens, details.rank_steps.group_size
    rank_step = details.passes.rank_step[routed.in_pass]
    is_forward = details.passes.is_forward[routed.in_pass]
    is_slow = context.is_named(SlowRank)[details.rank_steps.column[rank_step]] & (routed.healthy_ms > 0)
    slowdown = np.where(is_slow, routed.work_ms / routed.healthy_ms, 1)
    # Where a collective is not measured, its wait hides in the part. The experts' own span is still clean.
    experts_ms = _PASSES_PER_FORWARD * details.parts.experts_ms[routed.part]
    healthy_ms = np.where(view.work.waits_measured[routed.in_pass], routed.work_ms / slowdown, experts_ms)

    example = by_group(np.minimum, group_part, np.arange(len(group_part)))
    most = by_group(np.maximum, group_part, tokens)
    even = np.where(np.bincount(group_part) == size, np.bincount(group_part, tokens) / size, np.nan)
    busiest_ms = by_group(np.maximum, group_part, np.where(tokens == most[group_part], healthy_ms, 0))
    # Tokens may cost less than their share, as in small batches, and cannot explain more than it.
    beyond_mean_ms = busiest_ms - np.bincount(group_part, healthy_ms) / size
    cost_ms = np.nan_to_num(np.minimum(beyond_mean_ms, busiest_ms * (1 - even / most)))
    now_ms = np.maximum(busiest_ms, by_group(np.maximum, group_part, np.where(is_slow, routed.work_ms, 0)))
    rank_step, part = rank_step[example], routed.part[example]
    group, layer = details.rank_steps.group[rank_step], details.parts.layer[part]
    return _Loads(
        details.rank_steps.step[rank_step],
        group,
        layer,
        is_forward[example],
        site=group_ids(group, details.parts.part[part], layer),
        group_pass=details.passes.group_pass[routed.in_pass[example]],
        load=most / even,
        chance=_CHANCE_MULTIPLE * np.sqrt(2 * np.log(context.run.layout.ep_size) / even),
        cost_ms=cost_ms,
        saved_ms=now_ms - (busiest_ms - cost_ms) * by_group(np.maximum, group_part, slowdown),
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
    rise = late.mean() - early.mean()
    if rise < _LEAST_GROWTH:
        return False
    return True if rise >= 3 * np.sqrt(sum(_variance_of_mean(loads, side) for side in sides)) else None


def _variance_of_mean(loads: _Loads, chosen: Array) -> float:
    """That one layer is busier than another is no noise, but only a repeated layer tells the two apart."""
    load, site = loads.load[chosen], group_ids(loads.site[chosen])
    freedom = len(load) - site.max() - 1
    variance = ((load - group_means(site, load)) ** 2).sum() / freedom if freedom else load.var()
    return float(variance / len(load))


def _layers(loads: _Loads, chosen: Array) -> list[tuple[int, float]]:
    latest = chosen & (loads.step == loads.step[chosen].max())
    layers = np.unique(loads.layer[latest]).tolist()
    layers.sort(key=lambda layer: -loads.cost_ms[chosen & (loads.layer == layer)].sum())
    return [(layer, float(mean(loads.load[latest & (loads.layer == layer)]))) for layer in layers]


def _busiest(view: GroupView, loads: _Loads, chosen: Array) -> tuple[Array, bool]:
    """The columns that the others wait for most, and whether those are most of the cost."""
    routed, rank_steps = view.work.routed, view.details.rank_steps
    rank_step = view.details.passes.rank_step[routed.in_pass]
    is_busiest = routed.tokens == over_groups(np.maximum, routed.group_part, routed.tokens)
    cost_ms = np.where(chosen, np.maximum(loads.cost_ms, 0), 0)[routed.group_part] * is_busiest
    by_column = np.bincount(rank_steps.column[rank_step], cost_ms)
    columns = np.flatnonzero((by_column > 0) & (by_column >= 0.6 * by_column.max()))
    groups = np.unique(rank_steps.group[np.isin(rank_steps.column, columns)])
    are_few = len(columns) <= len(groups) * rank_steps.group_size / 2
    in_those_groups_ms = cost_ms[np.isin(rank_steps.group[rank_step], groups)].sum()
    return columns, bool(are_few and ratio(by_column[columns].sum(), in_those_groups_ms) >= 0.5)
