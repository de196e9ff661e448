"""The device waits for the loader. A loader that keeps ahead of the device costs nothing, however slow."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.pauses import pause_cost, worst_columns
from mindspeed_perf.analysis.finding import Evidence, Finding, Remedy, hosts_of
from mindspeed_perf.analysis.numbers import largest, mean
from mindspeed_perf.schema.spans import SpanKind


@dataclass(frozen=True)
class DataWait(Evidence):
    cause = "data_wait"
    #: In a step, on the rank that waits longest.
    wait_ms: float
    others_wait_less: bool
    loader_workers: int | None


def find(context: Context) -> list[Finding[DataWait]]:
    cost = pause_cost(context, SpanKind.DATA, context.figure("data_ms"))
    if cost.best_estimate < context.least_gain:
        return []
    wait_ms = mean(context.figure("data_ms"), axis=0)
    places = context.places(worst_columns(wait_ms))
    others_wait_less = bool(len(places) < np.count_nonzero(wait_ms > 0))
    evidence = DataWait(float(largest(wait_ms)), others_wait_less, context.options.loader_workers)
    remedy = Remedy(hosts_to_check=hosts_of(places) if others_wait_less else ())
    return [Finding(evidence, places, cost.replayed, remedy, cost.best_estimate)]
