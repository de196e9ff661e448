"""What the heat map draws: each phase's time by rank and step."""

from __future__ import annotations

import math

import numpy as np

from mindspeed_perf.analysis.job_facts import compute_group_size
from mindspeed_perf.analysis.numbers import float_or_none, largest, mean, median, sample_evenly
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.records import Json
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.summary import phases, step_times_ms
from mindspeed_perf.report.page.bins import split, step_ranges
from mindspeed_perf.report.summary import PHASE_TITLES
from mindspeed_perf.report.wording import printable

_MOST_HEAT_ROWS, _MOST_HEAT_COLUMNS = 128, 60
_STEPS_FOR_THE_MEDIAN = 500
_HEAT_TITLES = {**PHASE_TITLES, "communication": "Transfers and waiting", "gc": "Garbage collection"}


def heat_map(run: StepTable, rows: Array, suspects: list[int]) -> Json | None:
    """Ranks by steps. A row that stands for several ranks shows the slowest, so one straggler shows."""
    if not len(rows):
        return None
    bins = split(rows, _MOST_HEAT_COLUMNS)
    means = [_means_by_rank(run, part) for part in bins]
    stage_of = np.array([place.stage for place in run.ranks])
    rank_of = np.array([place.rank for place in run.ranks])
    stages = np.unique(stage_of).tolist()
    lines_per_stage = max(1, _MOST_HEAT_ROWS // len(stages))
    groups = []
    for stage in stages:
        groups += [(stage, columns) for columns in split(np.flatnonzero(stage_of == stage), lines_per_stage)]
    figures = []
    for name, title in _HEAT_TITLES.items():
        ms = np.array([by_phase[name] for by_phase in means])
        if not largest(ms) > 0:
            continue
        usual_ms = {stage: float_or_none(median(ms[:, stage_of == stage]), 2) for stage in stages}
        lines = []
        for stage, columns in groups:
            slowest = columns[np.nan_to_num(ms[:, columns], nan=-math.inf).argmax(axis=1)]
            values = [float_or_none(value, 2) for value in ms[np.arange(len(bins)), slowest]]
            lines.append({"usual_ms": usual_ms[stage], "ms": values, "rank": rank_of[slowest].tolist()})
        figures.append({"title": title, "meaning": _meaning(run, name), "lines": lines})
    if not figures:
        return None
    return {
        "steps": step_ranges(run, bins),
        "step_ms": float_or_none(median(step_times_ms(run, sample_evenly(rows, _STEPS_FOR_THE_MEDIAN)))),
        "groups": [
            {
                "stage": stage,
                "ranks": len(columns),
                "suspects": np.intersect1d(rank_of[columns], suspects).astype(int).tolist(),
            }
            for stage, columns in groups
        ],
        "pooled": len(groups) < len(run.ranks),
        "hosts": {place.rank: printable(place.host) for place in run.ranks},
        "figures": figures,
    }


def _meaning(run: StepTable, phase: str) -> str:
    if phase in ("communication", "optimizer"):
        return "This time includes waiting. A red row usually waits for another rank, and is not slow itself."
    if phase == "compute" and compute_group_size(run) > 1:
        return "A red row is a straggler, or waits for one in its TP, CP or EP group."
    return "A red row is a straggler, and a red column a slow moment."


def _means_by_rank(run: StepTable, rows: Array) -> dict[str, Array]:
    by_phase = {**phases(run, rows), "gc": run.table["host_gc_ms"][rows]}
    return {name: mean(values, axis=0) for name, values in by_phase.items()}
