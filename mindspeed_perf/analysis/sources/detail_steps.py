"""Finds the detail steps of a long run, which an even sample of its steps would miss."""

from __future__ import annotations

import os
from contextlib import suppress

import numpy as np

from mindspeed_perf.analysis.sources.launches import RecordedLaunch
from mindspeed_perf.analysis.sources.rank_log import DETAIL_DTYPE, Array, RankLog
from mindspeed_perf.schema.files import DETAILS_SUFFIX

MOST_DETAIL_STEPS = 12
_LATEST_SHARE = 1 / 3
_RANKS_ASKED = 3


def latest_and_spread(items: Array, most: int) -> Array:
    """The last few, which tell how things are now, and an even spread from the first, which shows trends."""
    if len(items) <= most:
        return items
    latest = int(np.ceil(most * _LATEST_SHARE))
    earlier = np.linspace(0, len(items) - latest, most - latest, endpoint=False).astype(int)
    return np.concatenate((items[earlier], items[-latest:]))


def some_detail_steps(launch: RecordedLaunch, among: Array) -> list[int]:
    """Of those whose records are still on disk. All ranks have the same detail steps."""
    for rank in sorted(launch.logs)[:_RANKS_ASKED]:
        steps = np.intersect1d(_steps_on_disk(launch.logs[rank]), among)
        if len(steps):
            return [int(step) for step in latest_and_spread(steps, MOST_DETAIL_STEPS)]
    return []


def _steps_on_disk(log: RankLog) -> Array:
    steps = [np.empty(0, dtype=np.int64)]
    for home in log.homes:
        for name, paths in home.listing.items():
            if name.startswith(home.launch) and name.endswith(DETAILS_SUFFIX):
                # The disk cap may delete a segment at any moment.
                with suppress(OSError, ValueError):
                    count = os.path.getsize(paths[0]) // DETAIL_DTYPE.itemsize
                    steps.append(np.unique(np.fromfile(paths[0], DETAIL_DTYPE, count)["step"]))
    return np.concatenate(steps)
