"""When a fault inside a TP, CP or EP group was at work. Detail steps show it, and other steps its edges."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.group_view import GroupView
from mindspeed_perf.analysis.episodes import Episode
from mindspeed_perf.analysis.job_facts import microbatch_counts
from mindspeed_perf.analysis.levels import levels, noise_of, without_spikes
from mindspeed_perf.analysis.noise import step_noise
from mindspeed_perf.analysis.numbers import median
from mindspeed_perf.analysis.sources.rank_log import Array

_NOISE_MULTIPLE = 4
# A fault that comes and goes would pass for a speed that wanders by more.
_MOST_WANDER = 0.02


def episodes_of(context: Context, view: GroupView, share: Array, group: int) -> list[Episode]:
    """`share` is the part of the compute that it took, by detail step and group; 0 where it was absent."""
    own = np.nan_to_num(share[:, group])
    if not (own > 0).any():
        return []
    rows, seen = view.details.rank_steps.rows, np.flatnonzero(own > 0)
    # A detail step may lie in the warm-up, or before the window.
    positions = np.minimum(context.positions(rows), len(context.rows) - 1)
    cost = -np.log1p(-np.minimum(own[seen], 0.99))
    least, pace = cost.min() / 2, _pace(context, np.flatnonzero(~(share > 0).any(axis=0)), group)
    pace = np.nan_to_num(pace, nan=median(pace))
    if least < _NOISE_MULTIPLE * max(step_noise(pace), min(noise_of(pace).deviation, _MOST_WANDER)):
        pace = levels(pace, least)
    # The hooks lengthen a detail step a little. A larger difference from its neighbours is the fault.
    then, around = pace[positions[seen]], without_spikes(pace)[positions[seen]]
    healthy = np.min(np.where(np.abs(then - around) < cost / 2, around, then) - cost)
    found = context.episodes(pace - healthy, least)
    found = [each for each in found if np.isin(context.rows[positions[seen]], each.rows).any()]

    # The detail steps have the last word, unless the group has since won its time back.
    is_latest = seen[-1] == len(own) - 1
    steps_seen = int(np.cumprod(own[::-1] > 0).sum())
    if is_latest and view.has_ended(group, own[-1], steps_seen):
        return [each for each in found if not each.continues]
    goes_on = bool(found) and found[-1].continues
    if found and (goes_on == is_latest or (goes_on and not found[-1].is_lasting)):
        return found
    if (np.diff(seen) > 1).sum() > 1:
        return context.episodes(own, own[seen].min(), context.rows[positions])
    first = int(positions[seen[0]]) if seen[0] else 0
    return [context.axis.lasting(first, None if is_latest else int(positions[seen[-1]]))]


def _pace(context: Context, healthy_groups: Array, group: int) -> Array:
    """By step: the logarithm of a microbatch's compute, less what it shares with the healthy groups."""
    log_ms = np.log(context.group_compute_ms)
    if len(healthy_groups):
        others = log_ms[:, healthy_groups]
        return np.asarray(log_ms[:, group] - median(others - median(others, axis=0), axis=1))
    microbatches = microbatch_counts(context.run, context.rows)
    return np.asarray(log_ms[:, group] - np.log(microbatches))
