"""A device so full that its allocator retries, or time that goes to cleaning its cache."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.pauses import FEWEST_STEPS, pause_cost, worst_columns
from mindspeed_perf.analysis.finding import Evidence, Finding, Remedy
from mindspeed_perf.analysis.numbers import largest, mean
from mindspeed_perf.analysis.summary import step_times_ms
from mindspeed_perf.schema.spans import SpanKind

_FULL = 0.97
_FEWEST_CALM_STEPS = 3


@dataclass(frozen=True)
class MemoryPressure(Evidence):
    cause = "memory_pressure"
    #: In a step, on the rank that cleans longest. None if cleaning costs little.
    cleaning_ms: float | None
    alloc_retries: int
    retries_recur: bool
    #: The peak of allocated memory over the device's size, on the job's fullest device.
    filled_fraction: float
    #: The same among the finding's ranks.
    filled_fraction_there: float


def find(context: Context) -> list[Finding[MemoryPressure]]:
    retries = np.maximum(np.nan_to_num(np.diff(context.figure("alloc_retries"), axis=0)), 0)
    retrying = (retries > 0).sum(axis=0) >= FEWEST_STEPS
    total_bytes = np.array([place.total_bytes or np.nan for place in context.run.ranks])
    filled = np.nan_to_num(largest(context.figure("peak_allocated_bytes"), axis=0) / total_bytes)
    short_of_memory = retrying | (filled >= _FULL)

    gain, estimate = pause_cost(context, SpanKind.CLEANING, context.figure("host_cleaning_ms"))
    named, cleaning_ms = short_of_memory.copy(), None
    if estimate >= context.least_gain:
        by_rank_ms = mean(context.figure("host_cleaning_ms"), axis=0)
        named[worst_columns(by_rank_ms)] = True
        cleaning_ms = float(largest(by_rank_ms))
    else:
        gain = None
    if not named.any():
        return []
    calm = ~retries.any(axis=1)
    if gain is None and retrying.any() and calm.sum() >= _FEWEST_CALM_STEPS:
        # Retries are no spans, so their cost is what the steps with one take beyond those without.
        step_ms = step_times_ms(context.run, context.rows)[1:]
        gain = estimate = float(np.clip(1 - mean(step_ms[calm]) / mean(step_ms), 0, 1))
    evidence = MemoryPressure(
        cleaning_ms, int(retries.sum()), bool(retrying.any()), float(filled.max()), float(filled[named].max())
    )
    remedy = Remedy() if short_of_memory.any() else Remedy(setting=("MINDSPEED_PERF_CLEAN", "off"))
    return [Finding(evidence, context.places(np.flatnonzero(named)), gain, remedy, estimate)]
