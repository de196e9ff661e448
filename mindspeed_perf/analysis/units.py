"""Ranks that wait for each other inside their compute spans, and so cannot be told apart by them."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.records import number
from mindspeed_perf.analysis.sources.step_table import StepTable


def unit_of(run: StepTable) -> Array:
    """By column: a number, from 0, that is the same for the ranks of one TP, CP and EP group."""
    first = run.ranks[0]
    expert_shards = int(number(run.arguments.get("expert_tensor_parallel_size")) or first.tp_size)
    # An expert group spreads over neighbouring replicas once it outgrows one.
    replicas = max(1, first.ep_size * expert_shards // (first.tp_size * first.cp_size))
    keys = [(place.stage << 24) + place.dp_rank // replicas for place in run.ranks]
    return np.unique(keys, return_inverse=True)[1]


def attribute(run: StepTable, name: str) -> Array:
    return np.array([getattr(place, name) for place in run.ranks])
