"""The part of `slow_link` that detail steps add: a TP, CP or EP group whose transfers are slow."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.group_view import GroupView
from mindspeed_perf.analysis.causes.slow_link import SlowLink
from mindspeed_perf.analysis.finding import Finding, Remedy, hosts_of
from mindspeed_perf.analysis.groups import (
    by_group,
    group_ids,
    lower_medians,
    medians_by_group,
    over_groups,
    sums,
)
from mindspeed_perf.analysis.job_facts import rank_attribute
from mindspeed_perf.analysis.numbers import mean
from mindspeed_perf.analysis.sources.rank_log import Array

# On CPUs a transfer's time is mostly the wait for a free core.
_LEAST_FACTOR, _LEAST_FACTOR_ON_CPU = 2.0, 4.0
_FEWEST_TRANSFERS = 4


def find(context: Context) -> list[Finding[SlowLink]]:
    view = context.group_view
    if view is None or not len(view.details.collectives.call):
        return []
    against_peers, against_past = _factors(context, view)
    return [
        finding
        for axis in ("tp", "cp", "ep")
        for finding in _on_axis(context, view, axis, against_peers, np.fmax(against_peers, against_past))
    ]


def _factors(context: Context, view: GroupView) -> tuple[Array, Array]:
    """By call: its group's time for calls of that kind, over other groups' and over its own at first."""
    collectives = view.details.collectives
    calls, groups = collectives.calls, collectives.groups
    # A link between hosts is slower than one inside a host by design.
    host = np.unique(rank_attribute(context.run, "host"), return_inverse=True)[1]
    host = host[view.details.rank_steps.column[collectives.rank_step]]
    first_host = by_group(np.minimum, collectives.call, host)
    crosses_hosts = by_group(np.maximum, collectives.call, host) > first_host
    name = np.unique([f"{group.name} {group.size}" for group in groups], return_inverse=True)[1]
    size_bytes = np.maximum(calls.bytes, 1)
    kind = group_ids(name[calls.group], crosses_hosts, calls.operation, np.rint(2 * np.log2(size_bytes)))

    sample = group_ids(kind, calls.group, calls.step)
    per_byte_ms = medians_by_group(sample, calls.transfer_ms / size_bytes, sample.max() + 1)
    example = by_group(np.minimum, sample, np.arange(len(sample)))
    kind, group, step = kind[example], calls.group[example], calls.step[example]
    peers_ms = per_byte_ms[lower_medians(group_ids(kind, step), per_byte_ms)]
    series = group_ids(kind, group)
    is_first = step == over_groups(np.minimum, series, step)
    past_ms = over_groups(np.fmin, series, np.where(is_first, per_byte_ms, np.nan))
    return np.fmax(per_byte_ms / peers_ms, 1)[sample], np.fmax(per_byte_ms / past_ms, 1)[sample]


def _on_axis(
    context: Context, view: GroupView, axis: str, against_peers: Array, factor: Array
) -> list[Finding[SlowLink]]:
    rank_steps, collectives = view.details.rank_steps, view.details.collectives
    calls, shape = collectives.calls, (len(rank_steps.steps), len(collectives.groups))

    def by_step_and_group(values: Array) -> Array:
        values = np.where(np.isfinite(calls.transfer_ms), values, 0)
        return sums(calls.step * shape[1] + calls.group, values, shape[0] * shape[1]).reshape(shape)

    total_ms = by_step_and_group(calls.transfer_ms * calls.weight)
    normal_ms = by_step_and_group(calls.transfer_ms * calls.weight / factor)
    least = _LEAST_FACTOR_ON_CPU if view.on_cpu else _LEAST_FACTOR
    is_slow = (total_ms >= least * normal_ms) & (by_step_and_group(np.ones(len(factor))) >= _FEWEST_TRANSFERS)
    steps_seen = np.cumprod(is_slow[::-1], axis=0).sum(axis=0)
    is_found = steps_seen >= (min(2, shape[0]) if view.on_cpu else 1)
    chosen = collectives.on_axis(axis) & is_found[collectives.group] & (collectives.in_pass >= 0)
    if not chosen.any():
        return []

    passes = view.details.passes
    saved_ms = np.nan_to_num(collectives.transfer_ms * (1 - 1 / factor[collectives.call]))
    saved_ms = sums(collectives.in_pass[chosen], saved_ms[chosen], len(passes.rank_step))
    shares = view.share_of_compute(by_group(np.maximum, passes.group_pass, saved_ms))
    group_of = rank_steps.group[collectives.rank_step]
    for group in np.unique(group_of[chosen]).tolist():
        seen = steps_seen[collectives.group[chosen & (group_of == group)]].max()
        if view.has_ended(group, shares[-1, group], seen):
            chosen, shares[:, group] = chosen & (group_of != group), 0
    slow = np.unique(collectives.group[chosen])
    if not len(slow):
        return []
    rough = context.rough_gain(shares[-1])
    gain = view.gain(context.graph, shares, shape[0] - steps_seen[slow].max())
    if not (rough if gain is None else gain) >= context.least_gain:
        return []
    context.explained_share += np.nan_to_num(mean(shares, axis=0))

    worst = slow[np.argmax(total_ms[-1, slow] / normal_ms[-1, slow])]
    column = rank_steps.column[collectives.rank_step]
    places = context.places(np.unique(column[chosen]))
    as_peers_ms = by_step_and_group(calls.transfer_ms * calls.weight / against_peers)[-1, worst]
    evidence = SlowLink(
        axis,
        context.places(np.unique(column[collectives.group == worst])),
        factor=float(total_ms[-1, worst] / normal_ms[-1, worst]),
        normal_ms=float(normal_ms[-1, worst]),
        slow_paths=len(slow),
        against_own_past=bool(total_ms[-1, worst] < least * as_peers_ms),
    )
    return [Finding(evidence, places, gain, Remedy(hosts_to_check=hosts_of(places)), rough)]
