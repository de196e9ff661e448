"""What the causes share that stop a rank outright: its loader, the garbage collector and the allocator."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.numbers import largest
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.spans import SpanKind

#: One stall, as at an epoch's end, is no pattern.
FEWEST_STEPS = 2


class PauseCost(NamedTuple):
    """Shares of the step time."""

    #: None if the pauses cannot be replayed.
    replayed: float | None
    best_estimate: float


def pause_cost(context: Context, kind: SpanKind, by_rank_ms: Array) -> PauseCost:
    worst_ms = np.nan_to_num(largest(by_rank_ms, axis=1))
    rough = float(worst_ms.mean() / context.step_ms)
    if (worst_ms > context.least_gain * context.step_ms / 4).sum() < min(FEWEST_STEPS, len(worst_ms)):
        return PauseCost(None, 0.0)
    graph = context.graph
    if graph is None or rough < context.least_gain / 8:
        return PauseCost(None, rough)
    sampled_ms = worst_ms[np.searchsorted(context.rows, graph.rows)].mean()
    if sampled_ms < worst_ms.mean() / 4:
        return PauseCost(None, rough)  # The sample has missed the steps in which it happens.
    in_sample = graph.gain(slice(None), graph.pauses[kind]) if kind in graph.pauses else 0.0
    # From the sample's share of such pauses to that of all the steps.
    scale = worst_ms.mean() / sampled_ms * graph.baseline_ms.mean() / context.step_ms
    gain = float(np.clip(in_sample * scale, 0, max(in_sample, rough)))
    return PauseCost(gain, gain)


def worst_columns(by_rank: Array) -> Array:
    by_rank = np.nan_to_num(by_rank)
    return np.flatnonzero(by_rank >= by_rank.max() / 3)
