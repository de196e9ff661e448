"""Keeps findings from coming and going between refreshes."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from mindspeed_perf.analysis.diagnosis import Diagnosis
from mindspeed_perf.analysis.finding import Evidence, Finding
from mindspeed_perf.analysis.ranking import sort_key
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable

#: A fault that drops below its threshold, with no step at which it ended, counts for this many more.
_HELD_STEPS = 30
#: So does one that has ended and cost less than this, since noise alone gives it a few quiet steps.
_CLEAR_GAIN = 0.05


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

    def steadied(self, diagnosis: Diagnosis, table: StepTable, rows: Array, has_ended: bool) -> Diagnosis:
        """Nothing is held once the job has ended, so that its last verdict is that of `report`."""
        if not len(rows):
            return diagnosis
        step = int(table.steps[rows[-1]])
        configuration = int(table.configuration_of[table.launch_of[rows[-1]]])
        # Those of other settings or hosts, or of steps that a restart has abandoned, say nothing now.
        before = [one for one in self._shown if configuration == self._configuration and one.found_at <= step]
        self._configuration = configuration
        findings = [_with_first_step(finding, before, table) for finding in diagnosis.findings]
        faults = [finding for finding in findings if finding.continues and finding.evidence.is_fault]
        self._shown = [
            _Shown(replace(finding, fix=None), table.steps[finding.episode.rows], step)
            for finding in faults
            if finding.episode is not None
        ]
        # A new fault may be the better explanation of one that has gone.
        is_explained_anew = any(all(not _is_same(each, one.finding) for one in before) for each in faults)
        for one in [] if has_ended or is_explained_anew else before:
            same = [finding for finding in findings if _is_same(finding, one.finding)]
            is_over = any(_has_clearly_ended(finding, one.finding) for finding in same)
            if not (is_over or any(each.continues for each in same)) and step - one.found_at < _HELD_STEPS:
                self._shown.append(one)
                findings = [each for each in findings if not _is_same(each, one.finding)]
                findings.append(_in_table(one, table, rows))
        return replace(diagnosis, findings=sorted(findings, key=sort_key))


def _is_same(one: Finding[Evidence], other: Finding[Evidence]) -> bool:
    return one.cause == other.cause and (one.ranks == other.ranks or bool({*one.ranks} & {*other.ranks}))


def _has_clearly_ended(finding: Finding[Evidence], shown: Finding[Evidence]) -> bool:
    if finding.episode is None or finding.episode.last_step is None or shown.episode is None:
        return False
    return finding.episode.last_step >= shown.episode.first_step and finding.best_estimate >= _CLEAR_GAIN


def _with_first_step(finding: Finding[Evidence], before: list[_Shown], table: StepTable) -> Finding[Evidence]:
    """Once the steps around its beginning have left the table, what they showed stands."""
    earlier = next((one.finding.episode for one in before if _is_same(finding, one.finding)), None)
    episode = finding.episode
    if earlier is None or episode is None or not episode.continues or table.coverage.totals is None:
        return finding
    gaps = np.flatnonzero(np.diff(table.steps) > 1)
    if not len(gaps) or max(earlier.first_step, episode.first_step) >= table.steps[gaps[-1] + 1] + 1:
        return finding
    episode = replace(episode, first_step=earlier.first_step, coincides_with=earlier.coincides_with)
    return replace(finding, episode=episode)


def _in_table(shown: _Shown, table: StepTable, rows: Array) -> Finding[Evidence]:
    episode, steps = shown.finding.episode, table.steps[rows]
    assert episode is not None
    episode = replace(
        episode, rows=rows[np.isin(steps, shown.steps)], between=rows[steps >= episode.first_step]
    )
    return replace(shown.finding, episode=episode)
