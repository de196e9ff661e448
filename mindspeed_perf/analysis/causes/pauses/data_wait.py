"""The device waits for the loader. A loader that keeps ahead of the device costs nothing, however slow."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.pauses.cost import Pauses, costly_pauses, worst_columns
from mindspeed_perf.analysis.finding import Evidence, Finding, Remedy, hosts_of
from mindspeed_perf.analysis.numbers import largest, mean
from mindspeed_perf.schema.spans import SpanKind


@dataclass(frozen=True)
class DataWait(Evidence):
    cause = "data_wait"
    #: In a step of the episode, on the rank that waits longest.
    wait_ms: float
    others_wait_less: bool
    loader_workers: int | None


def find(context: Context) -> list[Finding[DataWait]]:
    found = costly_pauses(context, SpanKind.DATA, context.figure("data_ms"))
    return [_finding(context, pauses) for pauses in found]


def _finding(context: Context, pauses: Pauses) -> Finding[DataWait]:
    wait_ms = mean(pauses.by_rank_ms[pauses.current], axis=0)
    places = context.places(worst_columns(wait_ms))
    others_wait_less = bool(len(places) < np.count_nonzero(wait_ms > 0))
    evidence = DataWait(float(largest(wait_ms)), others_wait_less, context.options.loader_workers)
    return pauses.finding(
        evidence, places, Remedy(hosts_to_check=hosts_of(places) if others_wait_less else ())
    )
