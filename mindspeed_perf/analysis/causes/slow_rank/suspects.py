"""The groups that ordinary steps show to be slow: against their peers, their past, or other stages."""

from __future__ import annotations

import enum
from typing import NamedTuple, Sequence

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.slow_rank.members import SlowMembers
from mindspeed_perf.analysis.groups import by_group, group_ids
from mindspeed_perf.analysis.job_facts import rank_attribute
from mindspeed_perf.analysis.noise import step_noise
from mindspeed_perf.analysis.numbers import largest, median, robust_std
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.timeline import rows_with_spans, timer_ms
from mindspeed_perf.stacks import layer_splits
from mindspeed_perf.stacks.timer_names import OPTIMIZER_UPDATE

# An excess is the logarithm of a time over that of its reference.
_LEAST_EXCESS = np.log(1.04)
_LEAST_EXCESS_WITHOUT_PEERS = np.log(1.15)
_LEAST_EXCESS_ALONE = np.log(2.0)
_LEAST_EXCESS_IN_UPDATE = np.log(1.2)
_NOISE_MULTIPLE = 3.0
FEWEST_STEPS = 3


class Reference(enum.Enum):
    """What the rank is slower than."""

    STAGE_PEERS = enum.auto()
    OWN_PAST = enum.auto()
    OTHER_STAGES = enum.auto()
    #: The other members of its TP, CP and EP group, in detail steps.
    GROUP_PEERS = enum.auto()


class Suspect(NamedTuple):
    group: int
    factor: float
    #: Its place among the analysed steps; 0 if it was slow throughout.
    onset: int
    reference: Reference
    #: The members that detail steps show to be slow, or that are slow in the optimizer's update.
    members: SlowMembers | None = None
    slow_in_update: Sequence[int] = ()
    #: Detail steps show that its work is slow, and not its links or its routing.
    is_confirmed: bool = False


def find_suspects(context: Context) -> list[Suspect]:
    log_ms, log_tokens = np.log(context.group_compute_ms), np.log(np.maximum(_group_tokens(context), 1))
    retrying = by_group(np.logical_or, context.group_of, context.allocator_retries_often)
    suspects = []
    for stage in np.unique(context.stage_of_group):
        groups = np.flatnonzero(context.stage_of_group == stage)
        if len(groups) == 1:
            suspects += _without_peers(context, log_ms, int(groups[0]))
            continue
        excess = _beyond_peers(log_ms[:, groups])
        # More tokens take longer on any device. That is uneven data, not a slow rank.
        excess -= np.maximum(np.nan_to_num(_beyond_peers(log_tokens[:, groups])), 0)
        # Devices of one model differ a little for good; many peers show by how much.
        scatter = robust_std(median(excess, axis=0)) if len(groups) >= 6 else 0.0
        least = max(_LEAST_EXCESS, 4 * scatter)
        for index in np.flatnonzero((largest(excess, axis=0) >= least) & ~retrying[groups]):
            threshold = max(least, _NOISE_MULTIPLE * step_noise(excess[:, index]))
            lasting, onset = lasting_excess(excess[:, index], threshold)
            if lasting >= threshold:
                factor = float(np.exp(lasting))
                suspects.append(Suspect(int(groups[index]), factor, onset, Reference.STAGE_PEERS))
    return suspects


def _beyond_peers(values: Array) -> Array:
    """Each column less the median of the others. Among many, one column does not move the median."""
    count = values.shape[1]
    if count > 8:
        return np.asarray(values - median(values, axis=1)[:, None])
    medians = [median(np.delete(values, column, axis=1), axis=1) for column in range(count)]
    return np.asarray(values - np.stack(medians, axis=1))


def _group_tokens(context: Context) -> Array:
    """By step and group. Middle stages read no data, so each group gets the count of its replica."""
    replica_of = group_ids(rank_attribute(context.run, "dp_rank"))
    by_replica = by_group(np.fmax, replica_of, context.figure("tokens").T)
    return np.asarray(by_replica[by_group(np.minimum, context.group_of, replica_of)].T)


def lasting_excess(series: Array, threshold: float) -> tuple[float, int]:
    """The usual value at a series' end, and its onset. That is 0 unless it rose by `threshold`."""
    measured = np.flatnonzero(np.isfinite(series))
    values = series[measured]
    if len(values) < FEWEST_STEPS:
        return 0.0, 0
    before = np.arange(1, len(values) - FEWEST_STEPS + 1)
    if len(before):
        # The split that best parts the series into a low stretch and a high one.
        sums = np.cumsum(values - values.mean())[before - 1]
        split = before[np.argmax(-sums / np.sqrt(before * (len(values) - before)))]
        latest, earlier = float(np.median(values[split:])), float(np.median(values[:split]))
        still_high = values[-FEWEST_STEPS:].min() > (latest + earlier) / 2
        if latest - earlier >= threshold and earlier < latest / 2 and still_high:
            return latest, int(measured[split])
    return float(np.median(values)), 0


def _without_peers(context: Context, log_ms: Array, group: int) -> list[Suspect]:
    """With one replica, only the group's own past and stages with the same layers can tell."""
    others = np.delete(log_ms, group, 1)
    if others.shape[1]:
        series = log_ms[:, group] - median(others - median(others, axis=0), axis=1)
        least = _LEAST_EXCESS_WITHOUT_PEERS
    else:
        log_tokens = np.log(np.maximum(largest(context.figure("tokens"), axis=1), 1))
        series = log_ms[:, group] - (log_tokens if np.isfinite(log_tokens).all() else np.nan)
        least = _LEAST_EXCESS_ALONE
    threshold = max(least, 2 * _NOISE_MULTIPLE * step_noise(series))
    excess, onset = lasting_excess(series - median(series[:FEWEST_STEPS]), threshold)
    if onset >= FEWEST_STEPS and excess >= threshold:
        return [Suspect(group, float(np.exp(excess)), onset, Reference.OWN_PAST)]

    # The ends have work beside their layers, so being slower is no fault in them.
    is_an_end = context.stage_of_group[group] in (0, context.options.stages - 1)
    if context.layers is None or not layer_splits.layers_are_alike(context.options) or is_an_end:
        return []
    per_layer = log_ms - np.log(np.array(context.layers)[context.stage_of_group])
    series = per_layer[:, group] - median(np.delete(per_layer, group, 1), axis=1)
    excess = float(median(series))
    if excess >= max(_LEAST_EXCESS, _NOISE_MULTIPLE * step_noise(series)):
        return [Suspect(group, float(np.exp(excess)), 0, Reference.OTHER_STAGES)]
    return []


def slow_in_update(context: Context, group: int, onset: int) -> list[int]:
    """The one column that is slow in the optimizer's update, if any. No rank waits for another there."""
    run, columns = context.run, context.columns_of(group)
    if len(columns) < 2:
        return []
    rows = rows_with_spans(run, context.rows[onset:])[-8:]
    update_ms = np.array(
        [[timer_ms(run, row, column, OPTIMIZER_UPDATE) for column in columns] for row in rows]
    )
    if len(rows) < FEWEST_STEPS or not (update_ms > 0).all():
        return []
    always_slower = _beyond_peers(np.log(update_ms)).min(axis=0) > _LEAST_EXCESS_IN_UPDATE
    return [int(columns[always_slower][0])] if always_slower.sum() == 1 else []
