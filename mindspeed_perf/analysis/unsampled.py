"""Findings for the slow steps of a long run that its sample misses or miscounts."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import List

import numpy as np

from mindspeed_perf.analysis.causes import FAULTS
from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.coincidences import coinciding
from mindspeed_perf.analysis.episodes import Pattern
from mindspeed_perf.analysis.finding import Evidence, Finding
from mindspeed_perf.analysis.numbers import ratio
from mindspeed_perf.analysis.simulation.engine import Unreplayable
from mindspeed_perf.analysis.simulation.replay import graph_of
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.slow_steps import SlowSteps
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.summary import step_times_ms

Findings = List[Finding[Evidence]]
_LEAST_SHARE = 0.7


def with_slow_steps(context: Context) -> Findings:
    """The causes look at each set of slow steps apart, since it would bias the means of the sample."""
    run, findings = context.run, context.findings
    for slow in [note for note in run.notes if isinstance(note, SlowSteps)]:
        shown = np.flatnonzero(np.isin(run.steps, slow.shown) & ~run.is_disturbed)
        if len(run.configurations(np.union1d(context.rows, shown))) > 1:
            continue
        found = [
            _for_all(slow, each, run) for each in _findings_in(context, shown) if _is_about(slow, each, run)
        ]
        if found:
            findings = [each for each in findings if not _is_about(slow, each, run)]
            findings += [each for each in found if each.best_estimate >= context.least_gain]
    return findings


def _findings_in(whole: Context, rows: Array) -> Findings:
    run, graph = whole.run, None
    with suppress(Unreplayable):
        graph = graph_of(run, rows)
    context = Context(run, rows, graph, None, advisor=whole.advisor)
    for find in FAULTS:
        context.findings += find(context)
    return context.findings


def _is_about(slow: SlowSteps, finding: Finding[Evidence], run: StepTable) -> bool:
    return _slow_share(slow, run, finding.episode.rows, 1) >= _LEAST_SHARE


def _slow_share(slow: SlowSteps, run: StepTable, rows: Array, reach: int = 0) -> float:
    """Of those rows' time. Ranks that wait for a stall may do so in the next step, hence `reach`."""
    step_ms = np.nan_to_num(step_times_ms(run, rows))
    near = run.steps[rows, None] + np.arange(-reach, reach + 1)
    return ratio(step_ms[slow.holds(near).any(axis=1)].sum(), step_ms.sum())


def _for_all(slow: SlowSteps, finding: Finding[Evidence], run: StepTable) -> Finding[Evidence]:
    """From the steps that were shown to all that they stand for."""
    seen = finding.episode
    episode = replace(
        seen,
        first_step=slow.first_step,
        last_step=None if slow.continues else slow.last_step,
        pattern=Pattern.PERIODIC if slow.period else Pattern.SHIFT,
        step_share=1 / (slow.period or 1),
        time_share=slow.time_share,
        period=slow.period,
        coincides_with=seen.coincides_with if slow.period else coinciding(run, [slow.first_step]),
    )
    # The cause cannot save more than these steps lost.
    most = ratio(slow.time_share * (1 - slow.usual_ms / slow.step_ms), finding.best_estimate)
    scale = float(np.fmin(ratio(slow.time_share, _slow_share(slow, run, seen.between)), most))
    return replace(
        finding,
        episode=episode,
        gain_fraction=None if finding.gain_fraction is None else finding.gain_fraction * scale,
        rough_gain=finding.rough_gain * scale,
        latest_gain=finding.latest_gain * scale,
        gain_after_first=None,
    )
