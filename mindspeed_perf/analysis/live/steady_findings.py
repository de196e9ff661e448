"""Keeps findings from coming and going between refreshes."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from mindspeed_perf.analysis.diagnosis import Diagnosis
from mindspeed_perf.analysis.finding import Evidence, Finding
from mindspeed_perf.analysis.gaps import FEWEST_STEPS_FOR_A_VERDICT
from mindspeed_perf.analysis.ranking import sort_key
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable

#: A fault that drops below its threshold, with no step at which it ended, counts for up to this many more.
_HELD_STEPS = 30
#: A fault that costs less is near its threshold, where noise alone makes it begin and end. So it is named
#: only once it has lasted some steps, and it is held even if it seems to have ended.
_CLEAR_GAIN, _STEPS_OF_A_SMALL_FAULT = 0.05, 12


@dataclass(frozen=True)
class _Shown:
    finding: Finding[Evidence]
    #: The step numbers of its episode's `rows`, since the next table has other rows.
    steps: Array
    #: The job's latest step when the analysis last found it.
    found_at: int


class SteadyFindings:
    def __init__(self) -> None:
        self._shown: list[_Shown] = []
        self._configuration: int | None = None
        self._has_looked = False

    def steadied(self, diagnosis: Diagnosis, table: StepTable, rows: Array, has_ended: bool) -> Diagnosis:
        """At the first look, and once the job has ended, the findings are those of `report`."""
        is_first_look, self._has_looked = not self._has_looked, True
        if not len(rows):
            return diagnosis
        step = int(table.steps[rows[-1]])
        configuration = int(table.configuration_of[table.launch_of[rows[-1]]])
        # Those of other settings or hosts, or of steps that a restart has abandoned, say nothing now.
        before = [one for one in self._shown if configuration == self._configuration and one.found_at <= step]
        self._configuration = configuration
        findings = [_with_first_step(finding, before, table) for finding in diagnosis.findings]
        if not (is_first_look or has_ended):
            findings = [each for each in findings if not _is_premature(each, before, step, len(rows))]
        faults = [finding for finding in findings if finding.continues and finding.evidence.is_fault]
        self._shown = [_Shown(finding, table.steps[finding.episode.rows], step) for finding in faults]
        # A new fault may be the better explanation of one that has gone.
        is_explained_anew = any(all(not _is_same(each, one.finding) for one in before) for each in faults)
        if not (has_ended or is_explained_anew):
            findings = self._with_held(findings, before, table, rows)
        return replace(diagnosis, findings=sorted(findings, key=sort_key))

    def _with_held(
        self, findings: list[Finding[Evidence]], before: list[_Shown], table: StepTable, rows: Array
    ) -> list[Finding[Evidence]]:
        """Puts back the faults that were shown lately, and have not clearly ended."""
        step = int(table.steps[rows[-1]])
        for one in before:
            same = [finding for finding in findings if _is_same(finding, one.finding)]
            is_over = any(_has_clearly_ended(finding, one.finding) for finding in same)
            is_recent = step - one.found_at < min(_HELD_STEPS, 2 * len(one.steps))
            if is_recent and not is_over and not any(each.continues for each in same):
                self._shown.append(one)
                findings = [each for each in findings if not _is_same(each, one.finding)]
                findings.append(_in_table(one, table, rows))
        return findings


def _is_same(one: Finding[Evidence], other: Finding[Evidence]) -> bool:
    return one.cause == other.cause and (one.ranks == other.ranks or bool({*one.ranks} & {*other.ranks}))


def _is_premature(finding: Finding[Evidence], before: list[_Shown], step: int, analysed_steps: int) -> bool:
    """A watch looks after every step, which gives noise many more chances than one report does."""
    if finding.is_urgent or not (finding.continues and finding.evidence.is_fault):
        return False
    if any(_is_same(finding, one.finding) for one in before):
        return False
    is_small = max(finding.best_estimate, finding.latest_gain) < _CLEAR_GAIN
    is_new = step - finding.episode.first_step < _STEPS_OF_A_SMALL_FAULT
    return analysed_steps < FEWEST_STEPS_FOR_A_VERDICT or (is_small and is_new)


def _has_clearly_ended(finding: Finding[Evidence], shown: Finding[Evidence]) -> bool:
    if finding.episode.last_step is None:
        return False
    return finding.episode.last_step >= shown.episode.first_step and finding.best_estimate >= _CLEAR_GAIN


def _with_first_step(finding: Finding[Evidence], before: list[_Shown], table: StepTable) -> Finding[Evidence]:
    """Once the steps around its beginning have left the table, what they showed stands."""
    earlier = next((one.finding.episode for one in before if _is_same(finding, one.finding)), None)
    episode = finding.episode
    if earlier is None or not episode.continues or table.coverage.totals is None:
        return finding
    gaps = np.flatnonzero(np.diff(table.steps) > 1)
    if not len(gaps) or max(earlier.first_step, episode.first_step) >= table.steps[gaps[-1] + 1] + 1:
        return finding
    episode = replace(episode, first_step=earlier.first_step, coincides_with=earlier.coincides_with)
    return replace(finding, episode=episode)


def _in_table(shown: _Shown, table: StepTable, rows: Array) -> Finding[Evidence]:
    episode, steps = shown.finding.episode, table.steps[rows]
    episode = replace(
        episode, rows=rows[np.isin(steps, shown.steps)], between=rows[steps >= episode.first_step]
    )
    return replace(shown.finding, episode=episode)
