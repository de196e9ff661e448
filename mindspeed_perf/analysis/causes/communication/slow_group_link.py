"""The part of `slow_link` that detail steps add: a TP, CP or EP group whose transfers are slow."""

from __future__ import annotations

from typing import Iterator

import numpy as np

from mindspeed_perf.analysis.causes.communication.slow_link import LEAST_FACTOR, LEAST_FACTOR_ON_CPU, SlowLink
from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.group_episodes import episodes_of
from mindspeed_perf.analysis.causes.group_view import GroupView
from mindspeed_perf.analysis.finding import Finding, Remedy, hosts_of
from mindspeed_perf.analysis.groups import (
    by_group,
    group_ids,
    lower_medians,
    medians_by_group,
    over_groups,
    sums,
)
from mindspeed_perf.analysis.job_facts import host_numbers
from mindspeed_perf.analysis.numbers import largest
from mindspeed_perf.analysis.sources.rank_log import Array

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
        if context.matters(finding)
    ]


def _factors(context: Context, view: GroupView) -> tuple[Array, Array]:
    """By call: its group's time for calls of that kind, over other groups' and over its own at first."""
    collectives = view.details.collectives
    calls, groups = collectives.calls, collectives.groups
    # A link between hosts is slower than one inside a host by design.
    host = host_numbers(context.run)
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
) -> Iterator[Finding[SlowLink]]:
    rank_steps, collectives = view.details.rank_steps, view.details.collectives
    calls, shape = collectives.calls, (len(rank_steps.steps), len(collectives.groups))

    def by_step_and_group(values: Array) -> Array:
        values = np.where(np.isfinite(calls.transfer_ms), values, 0)
        return sums(calls.step * shape[1] + calls.group, values, shape[0] * shape[1]).reshape(shape)

    total_ms = by_step_and_group(calls.transfer_ms * calls.weight)
    normal_ms = by_step_and_group(calls.transfer_ms * calls.weight / factor)
    least = LEAST_FACTOR_ON_CPU if view.on_cpu else LEAST_FACTOR
    is_slow = (total_ms >= least * normal_ms) & (by_step_and_group(np.ones(len(factor))) >= _FEWEST_TRANSFERS)
    if view.on_cpu and shape[0] > 1:
        # A busy core delays one step's transfers, and seldom those of two detail steps in a row.
        twice = is_slow[1:] & is_slow[:-1]
        is_slow = np.pad(twice, ((1, 0), (0, 0))) | np.pad(twice, ((0, 1), (0, 0)))
    as_peers_ms = by_step_and_group(calls.transfer_ms * calls.weight / against_peers)
    passes, column = view.details.passes, rank_steps.column[collectives.rank_step]
    in_slow_call = is_slow[calls.step, calls.group][collectives.call]
    in_slow_call &= collectives.on_axis(axis) & (collectives.in_pass >= 0)
    extra_ms = np.nan_to_num(collectives.transfer_ms * (1 - 1 / factor[collectives.call]))

    # The links that are still slow, and those that were.
    for is_latest in (True, False):
        chosen = in_slow_call & (is_slow[-1, collectives.group] == is_latest)
        if not chosen.any():
            continue
        by_pass = sums(collectives.in_pass[chosen], extra_ms[chosen], len(passes.rank_step))
        shares = view.share_of_compute(by_group(np.maximum, passes.group_pass, by_pass))
        when_slow = np.where(shares > 0, shares, np.nan)
        slow = np.unique(collectives.group[chosen])
        factors = np.where(is_slow[:, slow], total_ms[:, slow] / normal_ms[:, slow], 0)
        step = int(np.flatnonzero(factors.any(axis=1))[-1])
        worst = slow[np.argmax(factors[step])]
        slowest = np.unique(column[collectives.group == worst])
        places = context.places(np.unique(column[chosen]))
        for episode in episodes_of(context, view, shares, int(context.group_of[slowest[0]])):
            by_row = view.in_rows(when_slow, context.rows) * np.isin(context.rows, episode.rows)[:, None]
            evidence = SlowLink(
                axis,
                context.places(slowest),
                factor=float(total_ms[step, worst] / normal_ms[step, worst]),
                normal_ms=float(normal_ms[step, worst]),
                slow_paths=len(slow),
                against_own_past=bool(total_ms[step, worst] < least * as_peers_ms[step, worst]),
                compute_share=by_row,
            )
            yield context.finding(
                evidence,
                places,
                episode,
                fix=view.fix(when_slow),
                lost_ms=largest(by_row * context.group_compute_ms, axis=1),
                remedy=Remedy(hosts_to_check=hosts_of(places)),
            )
