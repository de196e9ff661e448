"""What the charts over the whole run draw: step time, loss and memory, and what happened when."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.causes.memory.leak import MemoryLeak
from mindspeed_perf.analysis.diagnosis import Diagnosis
from mindspeed_perf.analysis.episodes import Pattern
from mindspeed_perf.analysis.finding import Evidence, Finding
from mindspeed_perf.analysis.numbers import float_or_none, largest, mean, median, sample_evenly, smallest
from mindspeed_perf.analysis.sources.figures import Figure
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.records import Json
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.summary import step_times_ms
from mindspeed_perf.report.findings import finding_texts
from mindspeed_perf.report.page.bins import split, step_ranges
from mindspeed_perf.report.wording import printable, ranks_text

_MOST_POINTS = 500
_MOST_MARKS = 200
_MOST_EPISODES = 8
_MEMORY_CHARTS: dict[str, tuple[Figure, str]] = {
    "device_gib": ("allocated_bytes", "Device memory after a step"),
    "host_gib": ("host_rss_bytes", "Host memory"),
}


def history(run: StepTable, rows: Array, diagnosis: Diagnosis) -> Json | None:
    """Figures by step. A point that stands for several steps keeps their extremes, so spikes show."""
    if not len(rows):
        return None
    bins = split(rows, _MOST_POINTS)
    step_ms = [step_times_ms(run, part) for part in bins]
    losses = [mean(run.table["loss"][part], axis=1) for part in bins]
    drawn: Json = {
        "steps": step_ranges(run, bins),
        "binned": len(bins) < len(rows),
        "step_ms": _points(step_ms),
        "loss": _points(losses),
        "memory_titles": {},
        "breaks": _breaks(run, bins),
        "marks": _marks(run, run.steps[rows[0]], run.steps[rows[-1]]),
        "episodes": _episodes(diagnosis),
    }
    ranks = [place.rank for place in run.ranks]
    for chart, (figure, title) in _MEMORY_CHARTS.items():
        # The fullest rank of all would hide a leak on an emptier one.
        leaking = next((each.ranks for each in diagnosis.faults if _chart_of(each) == chart), [])
        columns = np.flatnonzero(np.isin(ranks, leaking or ranks))
        drawn[chart] = _points(
            [largest(run.table[figure][np.ix_(part, columns)], axis=1) / 2**30 for part in bins]
        )
        drawn["memory_titles"][chart] = f"{title}, {_whose(leaking)}"
    return drawn


def _whose(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return ranks_text(ranks)
    return "fullest leaking rank" if ranks else "fullest rank"


def _chart_of(finding: Finding[Evidence]) -> str:
    if isinstance(finding.evidence, MemoryLeak):
        return "host_gib" if finding.evidence.on_host else "device_gib"
    return "step_ms"


def _outlook(finding: Finding[Evidence]) -> str:
    evidence = finding.evidence
    if not finding.continues:
        return " (ended)"
    if isinstance(evidence, MemoryLeak) and evidence.full_step and not evidence.has_ended_the_job:
        return f" (full near step {evidence.full_step})"
    return ""


def _episodes(diagnosis: Diagnosis) -> list[Json]:
    """When each fault was at work. Its number is that in the list of findings."""
    episodes = []
    for number, (finding, text) in enumerate(zip(diagnosis.findings, finding_texts(diagnosis)), 1):
        if finding.evidence.is_fault:
            episodes.append(
                {
                    "chart": _chart_of(finding),
                    "label": printable(f"{number}. {text.title}") + _outlook(finding),
                    "first": finding.episode.first_step,
                    "last": finding.episode.last_step,
                    "has_onset": finding.episode.pattern is not Pattern.THROUGHOUT,
                }
            )
    return episodes[:_MOST_EPISODES]


def _breaks(run: StepTable, bins: list[Array]) -> list[int]:
    """The points after a restart or a step with no record. A trace holds chosen steps, and has none."""
    if run.trace is not None:
        return []
    firsts = run.steps[[part[0] for part in bins]]
    recorded = np.diff(np.searchsorted(run.coverage.job_steps, firsts))
    restarted = np.diff(run.launch_of[[part[0] for part in bins]]) != 0
    return [int(place) + 1 for place in np.flatnonzero((recorded < np.diff(firsts)) | restarted)]


def _marks(run: StepTable, first: int, last: int) -> list[Json]:
    restarts = [int(launch.steps[0]) for launch in run.launches if len(launch.steps)][1:]
    events = [event for launch in run.launches for event in launch.first.events]
    saves = [event.step for event in events if event.type == "checkpoint" and event.step]
    marks = []
    for title, steps in (("Restart", restarts), ("Checkpoint", saves)):
        inside = np.array([step for step in steps if first <= step <= last], dtype=np.int64)
        marks += [(step, title) for step in sample_evenly(inside, _MOST_MARKS).tolist()]
    return [{"step": step, "title": title} for step, title in sorted(marks)]


def _points(bins: list[Array]) -> list[list[float | None]] | None:
    points = [[float_or_none(figure(values)) for figure in (smallest, median, largest)] for values in bins]
    return points if any(point[0] is not None for point in points) else None
