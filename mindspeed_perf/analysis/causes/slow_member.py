"""The part of `slow_rank` that detail steps add: which member of a TP, CP and EP group holds up the rest."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.causes.inside import Inside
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

_LEAST_EXCESS, _LEAST_EXCESS_ON_CPU = np.log(1.04), np.log(1.1)
# A core can be this much slower for a few seconds.
_LEAST_BRIEF_EXCESS_ON_CPU, _FEWEST_STEPS_ON_CPU = np.log(1.25), 3
_ALARM_CHANCE, _LEAST_FREEDOM, _DAMPING = 0.001, 6, 1.3
_FEWEST_MICROBATCHES = 3
_MANY_MEMBERS = 6


class SlowMembers(NamedTuple):
    group: int
    columns: list[int]
    #: The slowest one's own work, over a healthy member's for the same tokens.
    factor: float
    #: The first of the detail steps that show it, as a place among them.
    since_step: int
    #: The share of the group's compute that healthy members would save.
    share: float


def slow_members(inside: Inside) -> list[SlowMembers]:
    passes, slots, pace = inside.details.passes, inside.details.slots, inside.pace
    healthy_ms = pace.healthy_ms()
    # By microbatch, since a forward and its backward have the same data.
    own_ms = np.where(pace.is_clean, passes.own_ms, np.nan)
    excess = np.log(np.bincount(passes.microbatch, own_ms) / np.bincount(passes.microbatch, healthy_ms))
    slot_of = by_group(np.minimum, passes.microbatch, passes.slot)
    levels = medians_by_group(slot_of, excess, len(slots.step))
    least = _LEAST_EXCESS_ON_CPU if inside.on_cpu else _LEAST_EXCESS
    is_latest = slots.step == len(slots.steps) - 1

    found: dict[int, tuple[float, int]] = {}
    for column in slots.column[is_latest & (levels >= least / 2)].tolist():
        own_slots = np.flatnonzero(slots.column == column)
        own_slots = own_slots[_lasting_from(levels[own_slots], least) :]
        samples = excess[np.isin(slot_of, own_slots)]
        samples = samples[np.isfinite(samples)]
        if not len(samples):
            continue
        level, checks = float(np.median(samples)), samples
        if len(samples) < _FEWEST_MICROBATCHES:  # A pause would lengthen a forward or a backward, not both.
            checks = np.log(own_ms / healthy_ms)[np.isin(passes.slot, own_slots)]
        is_steady = np.sort(checks)[len(checks) // 5] >= level / 3
        if inside.on_cpu and len(own_slots) < _FEWEST_STEPS_ON_CPU and level < _LEAST_BRIEF_EXCESS_ON_CPU:
            continue
        if is_steady and level >= max(least, _chance(inside, own_slots, len(samples))):
            found[column] = float(np.exp(level)), int(slots.step[own_slots[0]])
    return _by_group(inside, found) if found else []


def _lasting_from(levels: Array, least: float) -> int:
    """Where the stretch of high levels begins that the series ends on. It may have single dips."""
    high = levels >= max(least, levels[-3:].max(initial=0, where=np.isfinite(levels[-3:])) / 3)
    first = len(levels)
    while high[max(first - 2, 0) : first].any():
        first -= 1
    return first


def _chance(inside: Inside, own_slots: Array, samples: int) -> float:
    """How far a healthy member can be behind, where members have data of their own."""
    if inside.pace.members_share_data:
        return 0.0
    passes, slots = inside.details.passes, inside.details.slots
    own = (slots.group[passes.slot] == slots.group[own_slots[0]]) & ~passes.is_forward & inside.pace.is_clean
    own &= slots.step[passes.slot] >= slots.step[own_slots[0]]
    log_ms, alike = np.log(inside.pace.dense_ms[own]), group_ids(passes.slot[own], passes.chunk[own])
    if not len(alike):
        return np.inf
    freedom = len(alike) - alike.max() - 1
    if freedom >= _LEAST_FREEDOM:
        deviation = np.sqrt(((log_ms - group_means(alike, log_ms)) ** 2).sum() / freedom)
    else:
        # The other passes show how the data varies, though damped: each is as long as its slowest member.
        deviation, freedom = _DAMPING * np.nan_to_num(median(passes.variation[own])), _LEAST_FREEDOM
    if slots.group_size >= _MANY_MEMBERS:
        deviation = max(deviation, robust_std(log_ms - np.log(inside.pace.healthy_dense_ms[own])))
    return float(student_quantile(1 - _ALARM_CHANCE, freedom) * deviation * np.sqrt(2 / samples))


def _by_group(inside: Inside, found: dict[int, tuple[float, int]]) -> list[SlowMembers]:
    """`found` has a factor and a first step for each slow column."""
    passes, slots, pace, routed = inside.details.passes, inside.details.slots, inside.pace, inside.pace.routed
    is_slow = np.isin(slots.column[passes.slot], list(found))

    def saved_ms(together: Array, slow: Array, own_ms: Array, healthy_ms: Array) -> Array:
        """A group goes at the pace of whoever is slowest, before and after."""
        after_ms = np.where(slow, np.minimum(healthy_ms, own_ms), own_ms)
        return by_group(np.maximum, together, own_ms) - by_group(np.maximum, together, after_ms)

    in_dense_ms = saved_ms(passes.together, is_slow, pace.dense_ms, pace.healthy_dense_ms)
    in_routed_ms = saved_ms(routed.together, is_slow[routed.in_pass], routed.own_ms, routed.healthy_ms)
    passes_of = by_group(np.minimum, routed.together, passes.together[routed.in_pass])
    shares = inside.share_of_compute(in_dense_ms + sums(passes_of, in_routed_ms, len(in_dense_ms)))

    columns = np.array(list(found))
    group_of = slots.group[[int(np.argmax(slots.column == column)) for column in columns]]
    slow_groups = []
    for members in members_of(dense_ids(group_of)):
        group = int(group_of[members[0]])
        factor, since = max(found[column] for column in columns[members])
        share = float(median(shares[since:, group]))
        if share > 0 and not inside.has_ended(group, share, len(slots.steps) - since):
            slow_groups.append(SlowMembers(group, columns[members].tolist(), factor, since, share))
    return slow_groups


def work_shares(inside: Inside) -> Array:
    """By detail step and group: the share of its compute that even routing and free links would leave."""
    passes, pace = inside.details.passes, inside.pace
    routed = pace.routed
    even_ms = sums(routed.in_pass, group_means(routed.together, routed.own_ms), len(passes.slot))
    work_ms = np.where(pace.is_clean, pace.dense_ms + even_ms, np.nan)
    return inside.share_of_compute(by_group(np.maximum, passes.together, work_ms))
