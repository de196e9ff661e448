"""One word for how the job is doing in its latest steps. docs/verdict.md defines the four."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from mindspeed_perf.analysis.accounting import time_fractions
from mindspeed_perf.analysis.accounting.parts import Part
from mindspeed_perf.analysis.diagnosis import Diagnosis
from mindspeed_perf.analysis.gaps import CannotTell
from mindspeed_perf.analysis.numbers import ratio
from mindspeed_perf.analysis.summary import Summary

MOST_UNEXPLAINED = 0.05


class State(str, enum.Enum):
    """The value is the word in JSON."""

    HEALTHY = "healthy"
    DEGRADED = "degraded"
    DOWN = "down"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Verdict:
    state: State
    #: For State.INCONCLUSIVE.
    reason: CannotTell | None = None


def judge(summary: Summary, diagnosis: Diagnosis) -> Verdict:
    if summary.health.groups and summary.reaches_the_end:
        return Verdict(State.DOWN)
    if diagnosis.continuing_faults:
        return Verdict(State.DEGRADED)
    if not summary.analysed_steps.count:
        return Verdict(State.INCONCLUSIVE, CannotTell.NO_STEPS)
    if reason := summary.cannot_tell or diagnosis.cannot_tell:
        return Verdict(State.INCONCLUSIVE, reason)
    if not unexplained_fraction(summary, diagnosis) < MOST_UNEXPLAINED:
        return Verdict(State.INCONCLUSIVE, CannotTell.UNEXPLAINED_TIME)
    return Verdict(State.HEALTHY)


def unexplained_fraction(summary: Summary, diagnosis: Diagnosis) -> float:
    """Of the time in which the job trained with its present layout, or of that since a fault ended."""
    if diagnosis.latest_unexplained is not None:
        return diagnosis.latest_unexplained
    job = summary.job_time
    fractions = time_fractions(job, diagnosis.step_parts_ms) or {}
    other_layouts = ratio((job.productive_s or job.steps_s) - job.steps_s, job.total_s)
    down = sum(fractions.get(part) or 0.0 for part in (Part.STARTUP, Part.RESTARTS))
    return ratio((fractions.get(Part.UNEXPLAINED) or 0.0) - other_layouts, 1 - down - other_layouts)
