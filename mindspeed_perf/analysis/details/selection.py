"""Chooses the detail steps and the ranks to read, so that a job of any size costs about the same."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.groups import by_group, members_of
from mindspeed_perf.analysis.job_facts import compute_groups, rank_attribute
from mindspeed_perf.analysis.numbers import dense_ids, median
from mindspeed_perf.analysis.sources.detail_steps import MOST_DETAIL_STEPS, latest_and_spread
from mindspeed_perf.analysis.sources.job_steps import WARM_UP_STEPS
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable

MOST_RECORDS = 1_000_000
# Opening a rank's files costs about as much as this many records.
_RECORDS_PER_OPENING = 200
# One group of each stage is read even if that takes this many times the limit.
_MOST_OVERRUN = 3
_STEPS_BEFORE_RANKS = 4
_RECENT_STEPS = 8


class Selection(NamedTuple):
    rows: Array
    #: By column: how many ranks it stands for in a mean. Zero for one that is not read.
    weights: Array


def select(run: StepTable, rows: Array) -> Selection | None:
    """Ranks are read in whole TP, CP and EP groups, since a wait shows only against the other members."""
    # An earlier launch may have had other hosts or flags.
    rows = rows[run.launch_of[rows] == run.launch_of[rows].max()]
    detail_rows = _rows_on_disk(run, rows)
    if not len(detail_rows):
        return None
    group_of = compute_groups(run)
    counts = np.nan_to_num(run.table["detail_count"][detail_rows]).max(axis=0)
    costs = np.bincount(group_of, counts + _RECORDS_PER_OPENING)
    stages = members_of(dense_ids(by_group(np.minimum, group_of, rank_attribute(run, "stage"))))
    least_cost = sum(costs[groups].max() for groups in stages)
    steps = np.clip(MOST_RECORDS // costs.sum(), _STEPS_BEFORE_RANKS, MOST_DETAIL_STEPS)
    steps = int(np.clip(_MOST_OVERRUN * MOST_RECORDS // least_cost, 1, steps))
    detail_rows = latest_and_spread(detail_rows, steps)
    if costs.sum() * len(detail_rows) <= MOST_RECORDS:
        return Selection(detail_rows, np.ones(len(group_of)))

    recent = rows[-_RECENT_STEPS:]
    compute_ms = median(run.table["forward_ms"][recent] + run.table["backward_ms"][recent], axis=0)
    group_ms = np.nan_to_num(by_group(np.fmin, group_of, compute_ms))
    room = max(1, int(MOST_RECORDS / len(detail_rows) / least_cost))
    stages.sort(key=lambda groups: -group_ms[groups].max())
    weights = np.zeros(len(costs))
    for groups in stages[: max(1, int(len(stages) * _MOST_OVERRUN * MOST_RECORDS / least_cost))]:
        slowest_first = groups[np.argsort(-group_ms[groups], kind="stable")]
        weights[slowest_first] = _weights(len(groups), room)
    return Selection(detail_rows, weights[group_of])


def _weights(count: int, room: int) -> Array:
    """Half the room goes to the first, where a fault would be, and half to an even spread of the others."""
    if count <= room:
        return np.ones(count)
    slowest, spread = room - room // 2, room // 2
    weights = np.zeros(count)
    weights[:slowest] = 1
    if spread:
        stride = (count - slowest) / spread
        weights[slowest + (stride * (np.arange(spread) + 0.5)).astype(int)] = stride
    return weights


def _rows_on_disk(run: StepTable, rows: Array) -> Array:
    """Within the range of the rows, or else the launch's last one before them.

    A launch's early detail step counts as within, though it is one of its warm-up.
    """
    launch, table = run.launch_of[rows[0]], run.table
    first = run.steps[rows[0]] - np.where(run.warm_up, WARM_UP_STEPS, 0)
    until_last = (run.launch_of == launch) & (run.steps <= run.steps[rows[-1]])
    recorded = table["detail_count"] > 0
    found = np.flatnonzero(until_last & recorded.any(axis=1) & ~run.is_disturbed)
    if not len(found):
        return found
    in_range = (run.steps >= first)[found]
    found = found[in_range] if in_range.any() else found[-1:]
    # In a running job, some ranks have yet to write the latest.
    ranks = recorded[found].sum(axis=1)
    found = found[: np.flatnonzero(ranks == ranks.max())[-1] + 1]

    def is_on_disk(row: int) -> bool:
        columns = np.flatnonzero(recorded[row])
        for column in (columns[0], columns[-1]):
            log = run.launches[launch].logs[run.ranks[column].rank]
            segment, first_detail = table["detail_segment"][row, column], table["first_detail"][row, column]
            if log.details(segment, first_detail, 1) is not None:
                return True
        return False

    # The disk cap deletes the oldest first.
    low, high = 0, len(found)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if is_on_disk(found[middle]) else (middle + 1, high)
    return found[low:]
