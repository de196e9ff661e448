"""Replays a run, and lists what it loses time to."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from mindspeed_perf.analysis.accounting.parts import Parts
from mindspeed_perf.analysis.causes import CAUSES, FAULTS, blind_spots
from mindspeed_perf.analysis.causes.advisor import Advisor, KeptAnswers
from mindspeed_perf.analysis.causes.conflicts import with_conflicts
from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.job_slowdown import JobSlowdown
from mindspeed_perf.analysis.causes.memory.death import with_death
from mindspeed_perf.analysis.details import read_details
from mindspeed_perf.analysis.details.breakdown import Breakdown, break_down
from mindspeed_perf.analysis.details.limits import notes_on_limits
from mindspeed_perf.analysis.episodes import Pattern
from mindspeed_perf.analysis.finding import Evidence, Finding
from mindspeed_perf.analysis.gains import by_batch_size
from mindspeed_perf.analysis.gaps import FEWEST_STEPS_FOR_A_VERDICT, CannotTell
from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.numbers import float_or_none, ratio
from mindspeed_perf.analysis.ranking import in_order, sort_key
from mindspeed_perf.analysis.simulation.engine import Unreplayable
from mindspeed_perf.analysis.simulation.replay import graph_of
from mindspeed_perf.analysis.sources.configurations import speed_changes
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.step_parts import mean_parts_ms, weighted_mean, with_findings
from mindspeed_perf.analysis.unsampled import with_slow_steps

MOST_REPLAY_ERROR = 0.05
_FEWEST_STEPS = 2
# Each costs a replay.
_MOST_CONFIGURATIONS = 4


@dataclass
class Diagnosis:
    """docs/findings.md explains the figures."""

    #: In the order of `sort_key`.
    findings: list[Finding[Evidence]] = field(default_factory=list)
    slowdown: float | None = None
    replay_error: float | None = None
    replayed_steps: int = 0
    estimates_reliable: bool = False
    #: None without detail steps.
    breakdown: Breakdown | None = None
    #: The mean of the steps that were looked into.
    step_parts_ms: Parts = field(default_factory=dict)
    #: The same for the steps since the last fault, batch size or configuration ended, if one did.
    latest_parts_ms: Parts | None = None
    #: Adds to the summary's reasons.
    cannot_tell: CannotTell | None = None
    notes: list[Note] = field(default_factory=list)

    @property
    def faults(self) -> list[Finding[Evidence]]:
        return [finding for finding in self.findings if finding.evidence.is_fault]

    @property
    def continuing_faults(self) -> list[Finding[Evidence]]:
        return [finding for finding in self.faults if finding.continues]


def diagnose(run: StepTable, rows: Array, kept: KeptAnswers | None = None) -> Diagnosis:
    """Launches with other settings or hosts are judged apart. Faults continue only in the latest."""
    diagnosis, ended, parts = Diagnosis(), [], []
    earlier_rows, advisor = rows[:0], Advisor(run, rows, None)
    for own in run.configurations(rows)[-_MOST_CONFIGURATIONS:]:
        if len(earlier_rows) and not _is_comparable(run, earlier_rows, own, diagnosis):
            earlier_rows = rows[:0]
        before = diagnosis.faults
        with np.errstate(all="ignore"):
            is_latest = bool(len(own) and own[-1] == rows[-1])
            diagnosis, advisor = _diagnose_configuration(
                run.as_configured(own), own, earlier_rows, kept, is_latest
            )
        ended += [_as_ended(run, each) for each in before if not _goes_on(each, diagnosis)]
        parts.append((diagnosis.step_parts_ms, int(np.ptp(run.steps[own])) + 1))
        earlier_rows = np.concatenate((earlier_rows, own))
    if len(parts) > 1 and diagnosis.latest_parts_ms is None:
        diagnosis.latest_parts_ms = diagnosis.step_parts_ms
    findings = sorted([*diagnosis.findings, *ended], key=sort_key)
    diagnosis.findings = with_death(run, findings, advisor)
    if findings and diagnosis.findings[0] is not findings[0]:  # What hid them is no longer the first.
        diagnosis.findings = [replace(each, gain_after_first=None) for each in diagnosis.findings]
    diagnosis.findings = with_conflicts(diagnosis.findings, advisor)
    diagnosis.notes += advisor.notes
    diagnosis.step_parts_ms = weighted_mean(parts)
    return diagnosis


def _diagnose_configuration(
    run: StepTable, rows: Array, earlier_rows: Array, kept: KeptAnswers | None, is_latest: bool
) -> tuple[Diagnosis, Advisor]:
    diagnosis = Diagnosis()
    try:
        graph = graph_of(run, rows)
    except Unreplayable as error:
        graph = None
        diagnosis.notes.append(error.note)
    details = read_details(run, rows)
    diagnosis.breakdown = None if details is None else break_down(run, rows, details)
    diagnosis.notes += notes_on_limits(run, None if details is None else details.limits)
    if graph is not None:
        replay_error = abs(ratio(graph.baseline_ms.mean(), graph.measured_ms.mean()) - 1)
        diagnosis.slowdown = float_or_none(graph.slowdown())
        diagnosis.replay_error = float_or_none(replay_error)
        diagnosis.replayed_steps = len(graph.rows)
        diagnosis.estimates_reliable = replay_error <= MOST_REPLAY_ERROR and not run.missing_ranks
    advisor = Advisor(run, rows, graph, diagnosis.breakdown, kept)
    context = Context(run, rows, graph, details, earlier_rows, advisor)
    if context.step_ms > 0:
        for find in CAUSES if is_latest else FAULTS:
            context.findings += find(context)
        diagnosis.notes += context.notes
        diagnosis.cannot_tell = blind_spots.why_cannot_tell(context, diagnosis.breakdown)
        if slowdown := blind_spots.unexplained_slowdown(context):
            diagnosis.notes.append(slowdown)
            diagnosis.cannot_tell = CannotTell.UNEXPLAINED_SLOWDOWN
    diagnosis.step_parts_ms = with_findings(mean_parts_ms(context, rows, diagnosis.breakdown), context)
    context.findings = with_slow_steps(context)
    since = (by_batch_size(run, context.rows_since_faults_ended()) or [rows])[-1]
    if FEWEST_STEPS_FOR_A_VERDICT <= len(since) < len(rows):
        diagnosis.latest_parts_ms = mean_parts_ms(context, since, diagnosis.breakdown)
    diagnosis.findings = in_order(context)
    context.findings = []  # Their fixes point back at it, and that cycle would keep the graph in memory.
    # With a single step of our own there is no noise to measure against. A trace's steps are chosen ones.
    if len(rows) < _FEWEST_STEPS and not context.is_bare_trace:
        diagnosis.findings = [finding for finding in diagnosis.findings if not finding.evidence.is_fault]
    return diagnosis, advisor


def _is_comparable(run: StepTable, earlier_rows: Array, rows: Array, earlier: Diagnosis) -> bool:
    """Whether the job should be as quick as it was. New flags may slow it on purpose, but end no slowdown."""
    before, after = (run.launches[run.launch_of[row]] for row in (earlier_rows[-1], rows[0]))
    was_slow = any(isinstance(finding.evidence, JobSlowdown) for finding in earlier.continuing_faults)
    return was_slow or not speed_changes(before, after)


def _goes_on(finding: Finding[Evidence], later: Diagnosis) -> bool:
    return finding.continues and any(
        (each.cause, each.places) == (finding.cause, finding.places)
        and each.episode.pattern is not Pattern.SHIFT
        for each in later.continuing_faults
    )


def _as_ended(run: StepTable, finding: Finding[Evidence]) -> Finding[Evidence]:
    episode = finding.episode
    if not episode.continues:
        return finding
    ended = replace(episode, last_step=int(run.steps[episode.between[-1]]))
    return replace(finding, episode=ended, gain_after_first=None)
