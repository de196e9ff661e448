"""Merges neighbouring steps or ranks, so that the page's size depends little on their number."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable


def split(items: Array, most: int) -> list[Array]:
    """The longer parts are spread among the shorter, so that an axis over them stays even."""
    parts = min(most, len(items))
    return np.split(items, np.arange(1, parts) * len(items) // parts)


def step_ranges(run: StepTable, bins: list[Array]) -> list[list[int]]:
    return [[int(run.steps[part[0]]), int(run.steps[part[-1]])] for part in bins]
