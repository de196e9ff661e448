"""Why a rank ran out of memory. It needs no finished step, so it runs after the other causes."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from mindspeed_perf.analysis.causes.advisor import Advisor
from mindspeed_perf.analysis.causes.memory.leak import MemoryLeak
from mindspeed_perf.analysis.causes.memory.pressure import (
    MemoryPressure,
    Usage,
    pressure,
    remedy_for,
    with_flags_that_fit,
)
from mindspeed_perf.analysis.episodes import Episode, Pattern
from mindspeed_perf.analysis.finding import Evidence, Finding
from mindspeed_perf.analysis.health.out_of_memory import OutOfMemory, deaths_in
from mindspeed_perf.analysis.sources.configurations import speed_changes
from mindspeed_perf.analysis.sources.launches import RecordedLaunch
from mindspeed_perf.analysis.sources.step_table import StepTable


def with_death(
    run: StepTable, findings: list[Finding[Evidence]], advisor: Advisor
) -> list[Finding[Evidence]]:
    """If the latest launch ran out of memory, the reason comes first."""
    launch = run.launches[-1]
    deaths = [death for death in deaths_in(launch) if death.unused_bytes is not None]
    if not deaths or not run.reaches_the_end or any(map(_is_fatal_leak, findings)):
        return findings
    death = deaths[0]
    usage = _usage(launch, death)
    header = launch.logs[death.rank].header
    evidence = pressure(header, usage, usage.shortage, usage.allocated_bytes / usage.total_bytes)
    evidence = replace(evidence, death=death)
    places = [launch.logs[rank].place for rank in sorted({each.rank for each in deaths})]
    step = death.step or (int(run.steps[-1]) + 1 if len(run.steps) else 1)
    no_rows = np.empty(0, dtype=int)
    finding = Finding(
        evidence,
        places,
        Episode(no_rows, no_rows, step, None, Pattern.SHIFT),
        None,
        remedy_for(evidence),
        is_urgent=True,
    )
    # A launch that dies before its first step can be planned only from an earlier one with the same flags.
    if advisor.launch is not None and not speed_changes(advisor.launch, launch):
        finding = with_flags_that_fit(finding, advisor)
    # The pressure that led up to it is the same fault.
    for earlier in findings:
        before = earlier.evidence
        if isinstance(before, MemoryPressure) and earlier.continues and death.rank in earlier.ranks:
            evidence = replace(
                evidence,
                cleaning_ms=before.cleaning_ms,
                alloc_retries=before.alloc_retries,
                retries_recur=before.retries_recur,
            )
            joined = replace(earlier, evidence=evidence, remedy=finding.remedy, is_urgent=True)
            return [joined, *(each for each in findings if each is not earlier)]
    return [finding, *findings]


def _is_fatal_leak(finding: Finding[Evidence]) -> bool:
    return (
        isinstance(finding.evidence, MemoryLeak) and finding.evidence.has_ended_the_job and finding.continues
    )


def _usage(launch: RecordedLaunch, death: OutOfMemory) -> Usage:
    return Usage(
        death.memory["allocated_bytes"] or 0,
        death.memory["reserved_bytes"] or 0,
        launch.logs[death.rank].place.total_bytes or math.nan,
        death.requested_bytes or math.nan,
    )
