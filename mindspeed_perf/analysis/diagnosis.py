"""Replays a run, and lists what it loses time to."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from mindspeed_perf.analysis.accounting.parts import Parts
from mindspeed_perf.analysis.accounting.step_time import step_parts_ms
from mindspeed_perf.analysis.causes import CAUSES, blind_spots
from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.memory_death import with_death
from mindspeed_perf.analysis.details import read_details
from mindspeed_perf.analysis.details.breakdown import Breakdown, break_down
from mindspeed_perf.analysis.details.limits import notes_on_limits
from mindspeed_perf.analysis.finding import Evidence, Finding
from mindspeed_perf.analysis.gaps import CannotTell
from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.numbers import float_or_none, ratio
from mindspeed_perf.analysis.simulation.engine import Unreplayable
from mindspeed_perf.analysis.simulation.replay import graph_of
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable

MOST_REPLAY_ERROR = 0.05
_FEWEST_STEPS = 2
_MUCH_MORE = 1.3


@dataclass
class Diagnosis:
    """docs/findings.md explains the figures."""

    #: Faults by estimated gain, the largest first; then what the job loses by design.
    findings: list[Finding[Evidence]] = field(default_factory=list)
    slowdown: float | None = None
    replay_error: float | None = None
    replayed_steps: int = 0
    estimates_reliable: bool = False
    #: None without detail steps.
    breakdown: Breakdown | None = None
    #: The mean of the steps that were looked into.
    step_parts_ms: Parts = field(default_factory=dict)
    #: Adds to the summary's reasons.
    cannot_tell: CannotTell | None = None
    notes: list[Note] = field(default_factory=list)

    @property
    def faults(self) -> list[Finding[Evidence]]:
        return [finding for finding in self.findings if finding.evidence.is_fault]

    @property
    def continuing_faults(self) -> list[Finding[Evidence]]:
        return [finding for finding in self.faults if finding.continues]


def diagnose(run: StepTable, rows: Array) -> Diagnosis:
    diagnosis = _diagnose_steps(run, rows)
    diagnosis.findings = with_death(run, diagnosis.findings)
    return diagnosis


def _diagnose_steps(run: StepTable, rows: Array) -> Diagnosis:
    diagnosis = Diagnosis()
    if not len(rows):
        return diagnosis
    with np.errstate(all="ignore"):
        try:
            graph = graph_of(run, rows)
        except Unreplayable as error:
            graph = None
            diagnosis.notes.append(error.note)
        details = read_details(run, rows)
        diagnosis.breakdown = None if details is None else break_down(run, rows, details)
        diagnosis.notes += notes_on_limits(run, None if details is None else details.limits)
        diagnosis.step_parts_ms = step_parts_ms(run, rows, graph, diagnosis.breakdown)
        context = Context(run, rows, graph, details)
        if graph is not None:
            replay_error = abs(ratio(graph.baseline_ms.mean(), graph.measured_ms.mean()) - 1)
            diagnosis.slowdown = float_or_none(graph.slowdown())
            diagnosis.replay_error = float_or_none(replay_error)
            diagnosis.replayed_steps = len(graph.rows)
            diagnosis.estimates_reliable = replay_error <= MOST_REPLAY_ERROR and not run.missing_ranks
        if context.step_ms > 0:
            for find in CAUSES:
                context.findings += find(context)
            diagnosis.notes += context.notes
            diagnosis.cannot_tell = blind_spots.why_cannot_tell(context, diagnosis.breakdown)
            if slowdown := blind_spots.unexplained_slowdown(context):
                diagnosis.notes.append(slowdown)
                diagnosis.cannot_tell = CannotTell.UNEXPLAINED_SLOWDOWN
        diagnosis.findings = _in_order(context)
    # With a single step of our own there is no noise to measure against. A trace's steps are chosen ones.
    if len(rows) < _FEWEST_STEPS and not context.is_bare_trace:
        diagnosis.findings = [finding for finding in diagnosis.findings if not finding.evidence.is_fault]
    return diagnosis


def _in_order(context: Context) -> list[Finding[Evidence]]:
    """Faults that continue, then what is lost by design, then faults that have ended; each by gain."""
    findings = [replace(each, episode=each.episode or context.throughout) for each in context.findings]
    findings.sort(key=_order)
    first = findings[:1]
    for index, finding in enumerate(findings[1:], 1):
        if finding.continues and finding.evidence.is_fault and finding.gain_fraction is not None:
            later_gain = context.gain_after(finding, first) or 0.0
            if later_gain >= _MUCH_MORE * finding.gain_fraction + context.least_gain:
                findings[index] = replace(finding, later_gain=later_gain)
    return findings


def _order(finding: Finding[Evidence]) -> tuple[bool, bool, bool, float]:
    return not finding.continues, not finding.is_urgent, not finding.evidence.is_fault, -finding.best_estimate
