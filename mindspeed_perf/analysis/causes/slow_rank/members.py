"""Which member of a TP, CP and EP group holds up the rest, from detail steps."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.causes.group_view import GroupView
from mindspeed_perf.analysis.groups import (
    by_group,
    group_ids,
    group_means,
    medians_by_group,
    members_of,
    sums,
)
from mindspeed_perf.analysis.noise import student_quantile
from mindspeed_perf.analysis.numbers import dense_ids, median, robust_std
from mindspeed_perf.analysis.sources.rank_log import Array

# An excess is the logarithm of a member's work over a healthy member's.
_LEAST_EXCESS, _LEAST_EXCESS_ON_CPU = np.log(1.04), np.log(1.1)
# A core can be this much slower for a few seconds.
_LEAST_BRIEF_EXCESS_ON_CPU, _FEWEST_STEPS_ON_CPU = np.log(1.25), 3
_ALARM_CHANCE, _FEWEST_DEGREES_OF_FREEDOM, _DAMPING = 0.001, 6, 1.3
_FEWEST_MICROBATCHES = 3
_MANY_MEMBERS = 6
_JITTER_CHANCE = 0.02


class SlowMembers(NamedTuple):
    group: int
    columns: list[int]
    #: The slowest one's own work, over a healthy member's for the same tokens.
    factor: float
    #: The first of the detail steps that show it, as a place among them.
    since_step: int
    #: The share of the group's compute that healthy members would save.
    share: float


def slow_members(view: GroupView) -> list[SlowMembers]:
    passes, rank_steps, work = view.details.passes, view.details.rank_steps, view.work
    healthy_ms = work.healthy_ms()
    # By microbatch, since a forward and its backward have the same data.
    work_ms = np.where(work.waits_measured, passes.work_ms, np.nan)
    excess = np.log(np.bincount(passes.microbatch, work_ms) / np.bincount(passes.microbatch, healthy_ms))
    rank_step_of = by_group(np.minimum, passes.microbatch, passes.rank_step)
    median_excess = medians_by_group(rank_step_of, excess, len(rank_steps.step))
    least = _LEAST_EXCESS_ON_CPU if view.on_cpu else _LEAST_EXCESS
    is_latest = rank_steps.step == len(rank_steps.steps) - 1

    found: dict[int, tuple[float, int]] = {}
    for column in rank_steps.column[is_latest & (median_excess >= least / 2)].tolist():
        of_column = np.flatnonzero(rank_steps.column == column)
        of_column = of_column[_lasting_from(median_excess[of_column], least) :]
        samples = excess[np.isin(rank_step_of, of_column)]
        samples = samples[np.isfinite(samples)]
        if not len(samples):
            continue
        usual_excess, checks = float(np.median(samples)), samples
        if len(samples) < _FEWEST_MICROBATCHES:  # A pause would lengthen a forward or a backward, not both.
            checks = np.log(work_ms / healthy_ms)[np.isin(passes.rank_step, of_column)]
        is_steady = np.sort(checks)[len(checks) // 5] >= usual_excess / 3
        is_brief = len(of_column) < _FEWEST_STEPS_ON_CPU
        if view.on_cpu and is_brief and usual_excess < _LEAST_BRIEF_EXCESS_ON_CPU:
            continue
        # With jitter, every member is this slow in some steps.
        is_as_slow = (median_excess >= usual_excess / 2)[~is_latest]
        columns = dense_ids(rank_steps.column[~is_latest])
        chance = np.sort(np.bincount(columns, is_as_slow) / np.bincount(columns))
        if len(chance) and chance[(len(chance) - 1) // 2] ** len(of_column) * len(chance) > _JITTER_CHANCE:
            continue
        if is_steady and usual_excess >= max(least, _excess_by_chance(view, of_column, len(samples))):
            found[column] = float(np.exp(usual_excess)), int(rank_steps.step[of_column[0]])
    return _by_group(view, found) if found else []


def _lasting_from(excess: Array, least: float) -> int:
    """Where the stretch of high values begins that the series ends on. It may have single dips."""
    latest = excess[-3:]
    high = excess >= max(least, latest.max(initial=0, where=np.isfinite(latest)) / 3)
    first = len(excess)
    while high[max(first - 2, 0) : first].any():
        first -= 1
    return first


def _excess_by_chance(view: GroupView, of_column: Array, samples: int) -> float:
    """How far a healthy member can be behind, where members have data of their own."""
    if view.work.members_share_data:
        return 0.0
    passes, rank_steps = view.details.passes, view.details.rank_steps
    in_group = rank_steps.group[passes.rank_step] == rank_steps.group[of_column[0]]
    since_onset = rank_steps.step[passes.rank_step] >= rank_steps.step[of_column[0]]
    backwards = in_group & since_onset & ~passes.is_forward & view.work.waits_measured
    log_ms = np.log(view.work.dense_ms[backwards])
    alike = group_ids(passes.rank_step[backwards], passes.chunk[backwards])
    if not len(alike):
        return np.inf
    freedom = len(alike) - alike.max() - 1
    if freedom >= _FEWEST_DEGREES_OF_FREEDOM:
        deviation = np.sqrt(((log_ms - group_means(alike, log_ms)) ** 2).sum() / freedom)
    else:
        # The other passes show how the data varies, though damped: each is as long as its slowest member.
        deviation = _DAMPING * np.nan_to_num(median(passes.variation[backwards]))
        freedom = _FEWEST_DEGREES_OF_FREEDOM
    if rank_steps.group_size >= _MANY_MEMBERS:
        deviation = max(deviation, robust_std(log_ms - np.log(view.work.healthy_dense_ms[backwards])))
    return float(student_quantile(1 - _ALARM_CHANCE, freedom) * deviation * np.sqrt(2 / samples))


def _by_group(view: GroupView, found: dict[int, tuple[float, int]]) -> list[SlowMembers]:
    """`found` has a factor and a first step for each slow column."""
    passes, rank_steps = view.details.passes, view.details.rank_steps
    work, routed = view.work, view.work.routed
    is_slow = np.isin(rank_steps.column[passes.rank_step], list(found))

    def saved_ms(peers: Array, slow: Array, work_ms: Array, healthy_ms: Array) -> Array:
        """A group takes as long as its slowest member, before and after."""
        after_ms = np.where(slow, np.minimum(healthy_ms, work_ms), work_ms)
        return by_group(np.maximum, peers, work_ms) - by_group(np.maximum, peers, after_ms)

    in_dense_ms = saved_ms(passes.group_pass, is_slow, work.dense_ms, work.healthy_dense_ms)
    in_routed_ms = saved_ms(routed.group_part, is_slow[routed.in_pass], routed.work_ms, routed.healthy_ms)
    passes_of = by_group(np.minimum, routed.group_part, passes.group_pass[routed.in_pass])
    shares = view.share_of_compute(in_dense_ms + sums(passes_of, in_routed_ms, len(in_dense_ms)))

    columns = np.array(list(found))
    group_of = rank_steps.group[[int(np.argmax(rank_steps.column == column)) for column in columns]]
    slow_groups = []
    for members in members_of(dense_ids(group_of)):
        group = int(group_of[members[0]])
        factor, since = max(found[column] for column in columns[members])
        share = float(median(shares[since:, group]))
        if share > 0 and not view.has_ended(group, share, len(rank_steps.steps) - since):
            slow_groups.append(SlowMembers(group, columns[members].tolist(), factor, since, share))
    return slow_groups


def work_shares(view: GroupView) -> Array:
    """By detail step and group: the share of its compute that even routing and free links would leave."""
    passes, work = view.details.passes, view.work
    routed = work.routed
    even_ms = sums(routed.in_pass, group_means(routed.group_part, routed.work_ms), len(passes.rank_step))
    total_ms = np.where(work.waits_measured, work.dense_ms + even_ms, np.nan)
    return view.share_of_compute(by_group(np.maximum, passes.group_pass, total_ms))
