"""Python's garbage collector stops a rank, and all others wait for it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.pauses.cost import Pauses, costly_pauses, worst_columns
from mindspeed_perf.analysis.finding import Evidence, Finding, Remedy
from mindspeed_perf.schema.spans import SpanKind

GC_SETTING = "MINDSPEED_PERF_GC"
_LEAST_TOGETHER = 0.7


@dataclass(frozen=True)
class GcPause(Evidence):
    cause = "gc_pause"
    varies_by_step = True
    #: The most that one rank paused in one step.
    longest_ms: float
    #: The mean rank's pauses over the longest: 1 if all pause in the same steps.
    together: float
    #: Collections follow an interval that all ranks share.
    aligned: bool
    scheduled_by_megatron: bool
    scheduled_by_us: bool
    single_rank: bool


def find(context: Context) -> list[Finding[GcPause]]:
    found = costly_pauses(context, SpanKind.GC, np.nan_to_num(context.figure("host_gc_ms")))
    return [_finding(context, pauses) for pauses in found]


def _finding(context: Context, pauses: Pauses) -> Finding[GcPause]:
    run, pause_ms = context.run, pauses.by_rank_ms
    together = float(pause_ms.mean(axis=1).sum() / pause_ms.max(axis=1).sum())
    by_us = run.header.settings.get(GC_SETTING) not in (None, "0", "off")
    by_megatron = context.options.collects_garbage_manually
    aligned = together > _LEAST_TOGETHER and (by_us or by_megatron or context.is_bare_trace)
    evidence = GcPause(float(pause_ms.max()), together, aligned, by_megatron, by_us, len(run.ranks) == 1)
    remedy = Remedy() if aligned or by_megatron else Remedy(setting=(GC_SETTING, "auto"))
    # Where any rank may be next, none is to blame, and all that paused are listed.
    places = context.places(worst_columns(pause_ms.max(axis=0)))
    return pauses.finding(evidence, places, remedy)
