"""One word for how the job is doing in its latest steps. docs/verdict.md defines the four."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from mindspeed_perf.analysis.accounting import time_fractions
from mindspeed_perf.analysis.accounting.parts import Part, Parts
from mindspeed_perf.analysis.diagnosis import Diagnosis
from mindspeed_perf.analysis.gaps import CannotTell
from mindspeed_perf.analysis.numbers import ratio
from mindspeed_perf.analysis.summary import Summary

MOST_UNEXPLAINED = 0.05
# So much of one of these has a cause, even if none was found.
_MOST_WAITING = {
    # The noise of a large healthy job comes to a few percent.
    Part.STRAGGLER_WAIT: 0.12,
    **dict.fromkeys((Part.HOST_WORK, Part.DATA_WAIT, Part.COMMUNICATION_PP, Part.COMMUNICATION_DP), 0.1),
}
_MOST_WAITING_ON_CPU = 0.25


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
    #: For CannotTell.LARGE_PART: which, and its share of the training time.
    part: Part | None = None
    share: float = 0.0


def judge(summary: Summary, diagnosis: Diagnosis) -> Verdict:
    if summary.health.groups and summary.reaches_the_end:
        return Verdict(State.DOWN)
    if diagnosis.continuing_faults:
        return Verdict(State.DEGRADED)
    if not summary.analysed_steps.count:
        return Verdict(State.INCONCLUSIVE, CannotTell.NO_STEPS)
    if reason := summary.cannot_tell or diagnosis.cannot_tell:
        return Verdict(State.INCONCLUSIVE, reason)
    if not (share := _unexplained_fraction(summary, diagnosis)) < MOST_UNEXPLAINED:
        return Verdict(State.INCONCLUSIVE, CannotTell.LARGE_PART, Part.UNEXPLAINED, share)
    parts = diagnosis.latest_parts_ms or diagnosis.step_parts_ms
    for part, most in _MOST_WAITING.items():
        if _share(parts, part) >= (_MOST_WAITING_ON_CPU if summary.device == "cpu" else most):
            return Verdict(State.INCONCLUSIVE, CannotTell.LARGE_PART, part, _share(parts, part))
    return Verdict(State.HEALTHY)


def _share(parts: Parts, part: Part) -> float:
    return ratio(parts.get(part) or 0.0, sum(ms or 0.0 for ms in parts.values()))


def _unexplained_fraction(summary: Summary, diagnosis: Diagnosis) -> float:
    """Of the time in which the job trained with its present layout, or of that since a fault ended."""
    if diagnosis.latest_parts_ms is not None:
        return _share(diagnosis.latest_parts_ms, Part.UNEXPLAINED)
    job = summary.job_time
    fractions = time_fractions(job, diagnosis.step_parts_ms) or {}
    other_layouts = ratio((job.productive_s or job.steps_s) - job.steps_s, job.total_s)
    down = sum(fractions.get(part) or 0.0 for part in (Part.STARTUP, Part.RESTARTS))
    return ratio((fractions.get(Part.UNEXPLAINED) or 0.0) - other_layouts, 1 - down - other_layouts)
