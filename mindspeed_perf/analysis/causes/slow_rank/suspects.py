"""The groups that ordinary steps show to be slow, for a stretch of steps or now and then."""

from __future__ import annotations

import enum
from typing import NamedTuple, Sequence

import numpy as np

from mindspeed_perf.analysis.causes.context import MUCH_RETRYING, Context
from mindspeed_perf.analysis.causes.slow_rank.excess import ComputeExcess, beyond_others
from mindspeed_perf.analysis.causes.slow_rank.members import SlowMembers
from mindspeed_perf.analysis.episodes import Episode
from mindspeed_perf.analysis.groups import by_group
from mindspeed_perf.analysis.levels import FEWEST_STEPS, noise_of, stretches, without_frequent_bursts
from mindspeed_perf.analysis.noise import step_noise, step_noises
from mindspeed_perf.analysis.numbers import mean, median, plain_median
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.timeline import rows_with_spans, timer_ms
from mindspeed_perf.stacks.timer_names import OPTIMIZER_UPDATE

_LEAST_EXCESS_IN_UPDATE = np.log(1.2)
_STRETCHES_PER_ALARM, _SPIKE_DEVIATIONS = 60, 4
_ERRORS_WORTH_A_LOOK, _ERROR_OF_A_MEDIAN = 3, 1.25
# A core is often a little slow for many steps in a row.
_LEAST_EXCESS_ON_CPU = np.log(1.14)
_ALARM_CHANCE = 0.001
_SPIKE_SIZES = (1, 2, 4, 8)
_MOST_CANDIDATES = 1024
_NEARBY_STEPS = 10


class Reference(enum.Enum):
    """What the rank is slower than."""

    STAGE_PEERS = enum.auto()
    OWN_PAST = enum.auto()
    OTHER_STAGES = enum.auto()
    #: The other members of its TP, CP and EP group, in detail steps.
    GROUP_PEERS = enum.auto()


class Suspect(NamedTuple):
    group: int
    #: In the latest steps in which it was slow.
    factor: float
    episode: Episode
    reference: Reference
    #: The factor in each analysed step. None if it is the same in all of the episode.
    factors: Array | None = None
    #: The members that detail steps show to be slow, or that are slow in the optimizer's update.
    members: SlowMembers | None = None
    slow_in_update: Sequence[int] = ()
    #: Detail steps show that its work is slow, and not its links or its routing.
    is_confirmed: bool = False


def find_suspects(context: Context) -> list[Suspect]:
    excess = ComputeExcess(context)
    total, noise = excess.total, step_noises(excess.total)
    for group in np.flatnonzero(noise > excess.least)[:_MOST_CANDIDATES]:
        noise[group] = step_noise(without_frequent_bursts(total[:, group]))
    # A short run measures each group's own noise badly.
    noise = np.maximum(noise, median(noise))
    # The reference has data of its own, unless it is the median of many.
    peers = np.bincount(context.stage_of_group)[context.stage_of_group] - 1
    data_noise = context.data_noise[:, None] * np.where(peers > 0, np.sqrt(1 + 1.5 / np.maximum(peers, 1)), 0)
    noise_by_step = np.maximum(noise, data_noise)
    spike = np.maximum(2 * excess.least, _SPIKE_DEVIATIONS * noise_by_step)
    spike_chance = np.quantile(mean(total >= spike, axis=0), 0.25)
    unusual_size = _unusual_spike_sizes(total / spike, excess.host)

    priority = np.where(np.isfinite(unusual_size), np.inf, _highest_mean(total, noise) / excess.least)
    candidates = np.argsort(-priority, kind="stable")[: min(np.sum(priority >= 0.8), _MOST_CANDIDATES)]
    retries = by_group(np.logical_or, context.group_of, context.retried.T).T
    suspects = []
    for group in candidates.tolist():
        series, least = total[:, group], float(excess.least[group])
        slow_by = _lasting(context, series, least, noise_by_step[:, group], spike_chance)
        is_spike = (series >= unusual_size[group] * spike[:, group]) & (slow_by == 0)
        slow_by = np.where(is_spike, series, slow_by)
        for episode in context.episodes(np.where(np.isfinite(series), slow_by, np.nan), least):
            active = context.positions(episode.rows)
            reference = _reference(excess, active, group)
            if len(active) >= FEWEST_STEPS and not _is_short_of_memory(
                context, retries, active, group, reference
            ):
                latest = active[-FEWEST_STEPS:] if episode.is_lasting else active
                factor = float(np.exp(median(slow_by[latest][slow_by[latest] > 0])))
                factor = factor if factor > 1 else float(np.exp(slow_by[active].max()))
                suspects.append(Suspect(group, factor, episode, reference, np.exp(slow_by)))
    return suspects


def _is_short_of_memory(
    context: Context, retries: Array, active: Array, group: int, reference: Reference
) -> bool:
    """Whether its allocator retries far more often than its reference's, which explains slow compute."""
    shares, usual = retries[active].mean(axis=0), 0.0
    if reference is Reference.STAGE_PEERS:
        usual = shares[context.stage_of_group == context.stage_of_group[group]].min()
    elif reference is Reference.OWN_PAST:
        nearby = retries[max(0, active[0] - _NEARBY_STEPS) : active[-1] + 1 + _NEARBY_STEPS, group]
        usual = (nearby.sum() - retries[active, group].sum()) / max(1, len(nearby) - len(active))
    return bool(shares[group] - usual > MUCH_RETRYING)


def _highest_mean(excess: Array, noise: Array) -> Array:
    """By group: over stretches of several lengths, less what noise would give. It picks whom to look at."""
    sums = np.cumsum(np.vstack((np.zeros(excess.shape[1]), np.nan_to_num(excess))), axis=0)
    highest, length = np.zeros(excess.shape[1]), len(excess)
    while length >= FEWEST_STEPS:
        means = (sums[length:] - sums[:-length]).max(axis=0) / length
        is_clear = means >= _ERRORS_WORTH_A_LOOK * noise / np.sqrt(length)
        highest, length = np.maximum(highest, means * is_clear), length // 2
    return highest


def _unusual_spike_sizes(sizes: Array, host: Array) -> Array:
    """By group: the size from which it has far more spikes than the others. Infinite if there is none."""
    groups = sizes.shape[1]
    unusual = np.full(groups, np.inf)
    for size in reversed(_SPIKE_SIZES):
        counts = (sizes >= size).sum(axis=0)
        # The others' mean, unless so many of them are slow that it says nothing.
        few = np.quantile(counts, 0.25)
        usual = np.clip((counts.sum() - counts) / max(groups - 1, 1), 0.5 / groups, few + np.sqrt(few) + 1)
        elsewhere = groups - np.bincount(host)[host]
        on_other_hosts = (counts.sum() - np.bincount(host, counts)[host] + 0.5) / np.maximum(elsewhere, 1)
        usual = np.where(elsewhere >= groups / 4, np.minimum(usual, on_other_hosts), usual)
        # Chernoff's bound for a Poisson count.
        surprise = counts * np.log(np.maximum(counts / usual, 1)) - np.maximum(counts - usual, 0)
        stands_out = (counts >= FEWEST_STEPS) & (surprise >= np.log(groups / _ALARM_CHANCE))
        # Smaller spikes count too if they are not just what every group has.
        adds_noise = np.isfinite(unusual) & (usual > counts / 5)
        unusual = np.where(stands_out & ~adds_noise, size, unusual)
    return unusual


def _lasting(context: Context, series: Array, least: float, deviations: Array, spike_chance: float) -> Array:
    """For each step: its stretch's excess if that is beyond doubt, and otherwise zero."""
    residual = without_frequent_bursts(series).copy()
    parts = stretches(residual, least / 2)
    for stretch in parts:
        residual[stretch] -= plain_median(series[stretch])
    own = noise_of(residual)
    slow_by, cells = np.zeros(len(series)), len(series) * len(context.stage_of_group)
    # The more steps and groups there are, the further the unluckiest stretch lies out.
    standard_errors = np.sqrt(2 * np.log(_STRETCHES_PER_ALARM * cells))
    for stretch in parts:
        level, steps = plain_median(series[stretch]), len(stretch)
        deviation = float(deviations[stretch].mean())
        doubt = standard_errors * max(
            own.error_of_mean(steps), _ERROR_OF_A_MEDIAN * deviation / np.sqrt(steps)
        )
        doubt = max(doubt, _LEAST_EXCESS_ON_CPU * context.on_cpu)
        if slow_by[: stretch[0]][-FEWEST_STEPS:].any():  # It takes less to stay slow than to become so.
            doubt /= 2
        # Where all groups have spikes, some come in a row.
        by_chance = (2 * spike_chance) ** (steps / 2) * cells
        may_be_spikes = by_chance > _ALARM_CHANCE and steps < len(series) / 4
        if steps >= FEWEST_STEPS and level >= max(least, doubt) and not may_be_spikes:
            is_dip = series[stretch] < min(level / 3, level - _SPIKE_DEVIATIONS * deviation)
            slow_by[stretch] = np.where(is_dip, 0, level)
    return slow_by


def _reference(excess: ComputeExcess, active: Array, group: int) -> Reference:
    parts = {
        Reference.STAGE_PEERS: excess.over_peers,
        Reference.OWN_PAST: excess.over_past,
        Reference.OTHER_STAGES: excess.over_stages,
    }
    return max(parts, key=lambda reference: float(np.nansum(parts[reference][active, group])))


def slow_in_update(context: Context, group: int, episode: Episode) -> list[int]:
    """The one column that is slow in the optimizer's update, if any. No rank waits for another there."""
    run, columns = context.run, context.columns_of(group)
    if len(columns) < 2:
        return []
    rows = rows_with_spans(run, episode.rows)[-8:]
    update_ms = np.array(
        [[timer_ms(run, row, column, OPTIMIZER_UPDATE) for column in columns] for row in rows]
    )
    if len(rows) < FEWEST_STEPS or not (update_ms > 0).all():
        return []
    always_slower = beyond_others(np.log(update_ms)).min(axis=0) > _LEAST_EXCESS_IN_UPDATE
    return [int(columns[always_slower][0])] if always_slower.sum() == 1 else []
