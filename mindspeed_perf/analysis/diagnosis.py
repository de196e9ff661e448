"""Replays a run, and lists what it loses time to, the dearest first."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.causes import (
    bubble,
    pauses,
    sequence_imbalance,
    slow_link,
    slow_rank,
    stage_imbalance,
)
from mindspeed_perf.analysis.causes.case import Case, Finding
from mindspeed_perf.analysis.numbers import float_or_none, ratio
from mindspeed_perf.analysis.simulation import recorded, traced
from mindspeed_perf.analysis.simulation.graph import Unreplayable
from mindspeed_perf.analysis.sources.rank_log import Array, Json
from mindspeed_perf.analysis.sources.step_table import StepTable

MOST_REPLAY_ERROR = 0.05
_FEWEST_STEPS = 2


def diagnose(run: StepTable, rows: Array) -> Json:
    """The keys that the report gains, with `notes` to add to its own."""
    report: Json = {"slowdown": None, "replay_error": None, "replayed_steps": 0, "estimates_reliable": False}
    if not len(rows):
        return {**report, "findings": [], "notes": []}
    notes = []
    with np.errstate(all="ignore"):
        try:
            model = recorded.build(run, rows) if run.trace is None else traced.build(run, rows, run.trace)
        except Unreplayable as reason:
            model = None
            notes.append(f"Findings have no price, because {reason}.")
        case = Case(run, rows, model)
        if model is not None:
            error = abs(ratio(case.baseline_ms.mean(), model.measured_ms.mean()) - 1)
            reliable = error <= MOST_REPLAY_ERROR and not run.missing_ranks
            report.update(slowdown=float_or_none(model.slowdown()), replay_error=float_or_none(error))
            report.update(replayed_steps=len(model.rows), estimates_reliable=bool(reliable))
        findings = _findings(case) if case.step_ms > 0 else []
    return {**report, "findings": [_as_json(finding) for finding in findings], "notes": notes}


def _findings(case: Case) -> list[Finding]:
    faults = []
    # With a single step of our own there is no noise to measure against. A trace's steps are chosen ones.
    if len(case.rows) >= _FEWEST_STEPS or case.run.trace is not None:
        faults = slow_rank.find(case)
        slow = [rank for finding in faults for rank in finding.ranks]
        faults += stage_imbalance.find(case, slow) + sequence_imbalance.find(case, slow)
        faults += pauses.find(case) + slow_link.find(case)
    faults.sort(
        key=lambda finding: -(finding.rough_gain if finding.gain_fraction is None else finding.gain_fraction)
    )
    return faults + bubble.find(case)


def _as_json(finding: Finding) -> Json:
    return {
        "cause": finding.cause,
        "ranks": finding.ranks,
        "stage": finding.stage,
        "gain_fraction": float_or_none(finding.gain_fraction, 4),
        "evidence": finding.evidence,
        "figures": finding.figures,
        "advice": finding.advice,
        "flags": finding.flags,
    }
