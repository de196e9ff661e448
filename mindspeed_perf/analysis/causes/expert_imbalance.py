"""The router sends more tokens to the experts of some ranks, and the rest of their EP group waits."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Sequence

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.group_episodes import episodes_of
from mindspeed_perf.analysis.causes.group_view import GroupView, InsideCompute
from mindspeed_perf.analysis.causes.slow_rank import SlowRank
from mindspeed_perf.analysis.episodes import Pattern
from mindspeed_perf.analysis.finding import Finding
from mindspeed_perf.analysis.groups import (
    by_group,
    group_ids,
    group_means,
    medians_by_group,
    over_groups,
    sums,
)
from mindspeed_perf.analysis.numbers import largest, mean, ratio
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.stacks import expert_balancing

_LEAST_OVERLOAD = 0.1
_CHANCE_MULTIPLE = 1.5
_RECENT_STEPS = 3
_LEAST_GROWTH = 0.1
# A forward and a backward, where only the forward is measured.
_PASSES_PER_FORWARD = 3


@dataclass(frozen=True)
class ExpertImbalance(InsideCompute):
    cause = "expert_imbalance"
    explains_slow_compute = True
    #: The busy layers, the costliest first, each with the busiest rank's tokens over the mean in `last_step`.
    layers: Sequence[tuple[int, float]]
    #: The same over all those layers, in the first detail step that was read and the last that was uneven.
    first_step: int
    first_load: float
    last_step: int
    load: float
    #: None with a single detail step, or if the load rose by no more than its noise.
    growing: bool | None
    #: False if the busiest rank changes from one microbatch or layer to the next.
    has_busiest_ranks: bool
    options: Sequence[expert_balancing.Option]
    compute_share: Array | float = 0.0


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
    overload = loads.load - 1 - np.maximum(_LEAST_OVERLOAD, loads.chance)
    width = min(_RECENT_STEPS, math.ceil(len(steps) / 3))
    # The latest detail steps with busy layers. If those are not the last, it has ended.
    for last in range(len(steps) - 1, width - 2, -1):
        recent = (loads.step > last - width) & (loads.step <= last)
        by_site = medians_by_group(loads.site, np.where(recent, overload, np.nan), loads.site.max() + 1)
        is_busy = (by_site >= 0)[loads.site]
        if is_busy.any() and (found := _findings(context, view, loads, is_busy, recent)):
            return found
    return []


def _findings(
    context: Context, view: GroupView, loads: _Loads, is_busy: Array, recent: Array
) -> list[Finding[ExpertImbalance]]:
    steps = view.details.rank_steps.steps
    by_step = _by_step(loads, is_busy, len(steps))
    is_uneven = by_step >= 1 + max(_LEAST_OVERLOAD / 2, mean(loads.chance[is_busy]))
    if not is_uneven.any():
        return []

    def shares(time_ms: Array) -> Array:
        count = view.details.passes.group_pass.max() + 1
        share = view.share_of_compute(sums(loads.group_pass, np.where(is_busy, time_ms, 0), count))
        return np.where(is_uneven[:, None], view.for_every_group(share), np.nan)

    cost, last = shares(loads.cost_ms), int(np.flatnonzero(is_uneven)[-1])
    if not context.rough_gain(cost[last]) >= context.least_gain / 2:
        return []
    chosen, growing = is_busy & recent & (loads.step <= last), _is_growing(loads, is_busy, last + 1)
    columns, has_busiest = _busiest(view, loads, chosen)
    evidence = ExpertImbalance(
        _layers(loads, chosen),
        first_step=int(steps[0]),
        first_load=float(by_step[0]),
        last_step=int(steps[last]),
        load=float(by_step[last]),
        growing=growing,
        has_busiest_ranks=has_busiest,
        # Each changes what the model learns or needs a choice of values, so none goes into `flags`.
        options=expert_balancing.options(context.options),
    )
    is_timed = view.work.waits_measured[view.work.routed.in_pass].all()
    fix = view.fix(shares(loads.saved_ms)) if is_timed else None
    findings = []
    for episode in episodes_of(context, view, cost, int(np.argmax(np.nan_to_num(cost[last])))):
        by_row = view.in_rows(cost, context.rows) * np.isin(context.rows, episode.rows)[:, None]
        is_drift = growing and episode.pattern is Pattern.THROUGHOUT
        finding = context.finding(
            replace(evidence, compute_share=by_row),
            context.places(columns),
            replace(episode, pattern=Pattern.DRIFT) if is_drift else episode,
            fix=fix,
            lost_ms=largest(by_row * context.group_compute_ms, axis=1),
        )
        if context.matters(finding):
            findings.append(finding)
    return findings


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


def _by_step(loads: _Loads, chosen: Array, steps: int) -> Array:
    return np.array([mean(loads.load[chosen & (loads.step == step)]) for step in range(steps)])


def _is_growing(loads: _Loads, chosen: Array, steps: int) -> bool | None:
    third, chosen = max(1, steps // 3), chosen & loads.is_forward & np.isfinite(loads.load)
    sides = [chosen & (loads.step < third), chosen & (loads.step >= steps - third) & (loads.step < steps)]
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
