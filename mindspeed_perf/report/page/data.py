"""What the page draws, reduced so that its size depends little on the number of ranks or steps."""

from __future__ import annotations

import math

import numpy as np

from mindspeed_perf.analysis.diagnosis import Diagnosis
from mindspeed_perf.analysis.job_facts import compute_group_size
from mindspeed_perf.analysis.numbers import float_or_none, largest, mean, median, sample_evenly, smallest
from mindspeed_perf.analysis.progress import Work, tracked
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.records import Json
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.summary import Summary, phases, step_times_ms
from mindspeed_perf.analysis.timeline import Timeline, load_timeline, rows_with_spans
from mindspeed_perf.report.plural import counted
from mindspeed_perf.report.spans import describe_span
from mindspeed_perf.report.summary import PHASE_TITLES
from mindspeed_perf.report.wording import gibibytes, printable

_MOST_POINTS = 500
_MOST_HEAT_ROWS, _MOST_HEAT_COLUMNS = 128, 60
_MOST_TIMELINE_RANKS = 16
_MOST_TIMELINE_SPANS = 80_000
_STEPS_TO_FIND_THE_SLOWEST_RANK = 200
#: Beyond the four steps that it always holds, the page takes more while all of these allow.
_MOST_TIMELINE_STEPS, _SPANS_FOR_MORE_STEPS, _SPANS_READ_FOR_MORE_STEPS = 32, 20_000, 400_000
#: A finding with more ranks singles none out.
_MOST_SUSPECTS = 16
_MOST_MARKS = 200
_HEAT_TITLES = {**PHASE_TITLES, "communication": "Transfers and waiting", "gc": "Garbage collection"}


def suspect_ranks(summary: Summary, diagnosis: Diagnosis) -> list[int]:
    """Those behind a hang or a death first, and then those of the faults in their order."""
    named = [finding.ranks for finding in diagnosis.faults if finding.remedy.hosts_to_check]
    if summary.health.suspects:
        named.insert(0, summary.health.suspects.ranks)
    return list(dict.fromkeys(rank for ranks in named if len(ranks) <= _MOST_SUSPECTS for rank in ranks))


def history(run: StepTable, rows: Array) -> Json | None:
    """Figures by step. A point that stands for several steps keeps their extremes, so spikes show."""
    if not len(rows):
        return None
    bins = _split(rows, _MOST_POINTS)
    step_ms = [step_times_ms(run, part) for part in bins]
    losses = [mean(run.table["loss"][part], axis=1) for part in bins]
    return {
        "steps": _step_ranges(run, bins),
        "binned": len(bins) < len(rows),
        "step_ms": _points(step_ms),
        "loss": _points(losses),
        "device_gib": _points([largest(run.table["allocated_bytes"][part], axis=1) / 2**30 for part in bins]),
        "host_gib": _points([largest(run.table["host_rss_bytes"][part], axis=1) / 2**30 for part in bins]),
        "breaks": _breaks(run, bins),
        "marks": _marks(run, run.steps[rows[0]], run.steps[rows[-1]]),
    }


def _breaks(run: StepTable, bins: list[Array]) -> list[int]:
    """The points that follow a step with no record. A trace holds chosen steps, so it has none."""
    if run.trace is not None:
        return []
    firsts = run.steps[[part[0] for part in bins]]
    recorded = np.diff(np.searchsorted(run.coverage.job_steps, firsts))
    return [int(place) + 1 for place in np.flatnonzero(recorded < np.diff(firsts))]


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


def heat_map(run: StepTable, rows: Array) -> Json | None:
    """Ranks by steps. A row that stands for several ranks shows the slowest, so one straggler shows."""
    if not len(rows):
        return None
    bins = _split(rows, _MOST_HEAT_COLUMNS)
    means = [_means_by_rank(run, part) for part in bins]
    stage_of = np.array([place.stage for place in run.ranks])
    rank_of = np.array([place.rank for place in run.ranks])
    stages = np.unique(stage_of).tolist()
    lines_per_stage = max(1, _MOST_HEAT_ROWS // len(stages))
    groups = []
    for stage in stages:
        groups += [(stage, columns) for columns in _split(np.flatnonzero(stage_of == stage), lines_per_stage)]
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
        "steps": _step_ranges(run, bins),
        "step_ms": float_or_none(median(step_times_ms(run, sample_evenly(rows, _MOST_POINTS)))),
        "groups": [{"stage": stage, "ranks": len(columns)} for stage, columns in groups],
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


def memory_bars(summary: Summary) -> list[Json]:
    """Each stage's peaks, with their widths in percent. Empty where memory was not measured."""
    if not any(stage.peak_memory_bytes for stage in summary.stages):
        return []
    sizes = [
        {
            "allocated": stage.peak_memory_bytes or 0,
            "reserved": stage.peak_reserved_bytes or 0,
            "total": stage.total_memory_bytes or 0,
        }
        for stage in summary.stages
    ]
    full_width = max(max(own.values()) for own in sizes)
    return [
        {
            "stage": stage.stage,
            "allocated": gibibytes(stage.peak_memory_bytes),
            "reserved": gibibytes(stage.peak_reserved_bytes),
            "widths": {name: round(100 * size / full_width, 2) for name, size in own.items()},
        }
        for stage, own in zip(summary.stages, sizes)
    ]


def timeline(run: StepTable, rows: Array, suspects: list[int]) -> Json | None:
    rows = rows_with_spans(run, rows)
    if not len(rows):
        return None
    columns, choice = _chosen_pipelines(run, rows, suspects)
    styles: dict[tuple[str, str, str, str], int] = {}
    steps: list[Json] = []
    for row, reasons in tracked(list(_chosen_steps(run, rows).items()), Work.DRAWING_STEPS):
        room = _MOST_TIMELINE_SPANS if reasons else _SPANS_FOR_MORE_STEPS
        if sum(len(drawn["spans"]) for drawn in steps) > room:
            break
        step = load_timeline(run, row)
        if step is not None and np.isin(step.column, columns).any():
            label = f"Step {step.step}" + (f" ({', '.join(reasons)})" if reasons else "")
            steps.append({"step": step.step, "label": label, **_drawn_step(step, columns, styles)})
    if not steps:
        return None
    places = [run.ranks[column] for column in columns]
    return {
        "choice": choice,
        "ranks": [{"rank": p.rank, "stage": p.stage, "host": printable(p.host)} for p in places],
        "chunks": run.chunks,
        "styles": [dict(zip(("name", "kind", "peers", "marks"), style)) for style in styles],
        "steps": steps,
    }


def _chosen_steps(run: StepTable, rows: Array) -> dict[int, list[str]]:
    step_ms = np.nan_to_num(step_times_ms(run, rows))
    by_time = rows[np.argsort(step_ms, kind="stable")]
    paused = (run.table["evaluate_ms"][by_time] > 0) | (run.table["checkpoint_ms"][by_time] > 0)
    plain = ~paused.any(axis=1)
    ordinary = by_time[plain] if plain.any() else by_time
    picks = {
        "typical": ordinary[len(ordinary) // 2],
        "slowest of those with spans": by_time[-1],
        "quickest": by_time[0],
        "latest": rows[-1],
    }
    reasons: dict[int, list[str]] = {}
    for reason, row in picks.items():
        reasons.setdefault(int(row), []).append(reason)
    spans_per_step = max(1.0, float(np.nansum(run.table["span_count"][rows[-1]])))
    for row in by_time[::-1][: min(_MOST_TIMELINE_STEPS, int(_SPANS_READ_FOR_MORE_STEPS / spans_per_step))]:
        reasons.setdefault(int(row), [])
    return reasons


def _chosen_pipelines(run: StepTable, rows: Array, suspects: list[int]) -> tuple[list[int], str]:
    """The columns to draw, pipeline after pipeline, and a sentence if some are left out."""
    members: dict[tuple[int, int, int], list[int]] = {}
    for column, place in sorted(enumerate(run.ranks), key=lambda entry: entry[1].stage):
        members.setdefault((place.dp_rank, place.cp_rank, place.tp_rank), []).append(column)
    pipelines = [members[key] for key in sorted(members)]
    room = max(2, _MOST_TIMELINE_RANKS // run.ranks[0].stages)
    if len(pipelines) <= room:
        return [column for pipeline in pipelines for column in pipeline], ""
    column_of = {place.rank: column for column, place in enumerate(run.ranks)}
    suspect_columns = [column_of[rank] for rank in suspects if rank in column_of]
    wanted = suspect_columns or [_slowest_column(run, rows)]
    shown: list[list[int]] = []
    for column in wanted:
        pipeline = next(pipeline for pipeline in pipelines if column in pipeline)
        if pipeline not in shown and len(shown) < room - 1:  # One stays for a healthy pipeline.
            shown.append(pipeline)
    others, spare = [pipeline for pipeline in pipelines if pipeline not in shown], room - len(shown)
    shown += [others[index * len(others) // spare] for index in range(spare)]
    why = "a suspect" if suspect_columns else "whose compute and data wait most exceed its stage's median"
    choice = (
        f"Showing {len(shown)} of {counted(len(pipelines), 'pipeline')}. The first holds rank "
        f"{run.ranks[wanted[0]].rank}, {why}. mindspeed-perf trace writes every rank."
    )
    return [column for pipeline in shown for column in pipeline], choice


def _slowest_column(run: StepTable, rows: Array) -> int:
    by_phase = phases(run, sample_evenly(rows, _STEPS_TO_FIND_THE_SLOWEST_RANK))
    excess_ms = mean(by_phase["compute"] + np.nan_to_num(by_phase["data"]), axis=0)
    stage_of = np.array([place.stage for place in run.ranks])
    for stage in np.unique(stage_of):
        excess_ms[stage_of == stage] -= median(excess_ms[stage_of == stage])
    return int(np.nan_to_num(excess_ms, nan=-math.inf).argmax())


def _drawn_step(step: Timeline, columns: list[int], styles: dict[tuple[str, str, str, str], int]) -> Json:
    line_of = {column: line for line, column in enumerate(columns)}
    drawn = np.flatnonzero(np.isin(step.column, columns))
    length_ms = step.end_ms - step.start_ms
    # The longest are painted first, so that none hides a span inside it.
    drawn = drawn[np.argsort(-length_ms[drawn], kind="stable")]
    zero_ms = step.start_ms[drawn].min()
    spans = []
    for index in drawn.tolist():
        span, column = step.spans[index], int(step.column[index])
        name, kind, flags = int(span["name"]), int(span["kind"]), int(span["flags"])
        style = describe_span(step.names[column], step.ranks[column], name, kind, flags)
        spans.append(
            [
                line_of[column],
                styles.setdefault(style, len(styles)),
                float_or_none(step.start_ms[index] - zero_ms, 3),
                float_or_none(length_ms[index], 3),
                int(span["microbatch"]),
                int(span["chunk"]),
                int(step.on_host[index]),
            ]
        )
    place_of = {index: place for place, index in enumerate(drawn.tolist())}
    pairs = zip(step.messages.send_posted.tolist(), step.messages.recv_done.tolist())
    messages = [[place_of[a], place_of[b]] for a, b in pairs if a in place_of and b in place_of]
    return {"spans": spans, "messages": messages}


def _split(items: Array, most: int) -> list[Array]:
    """The longer parts are spread among the shorter, so that an axis over them stays even."""
    parts = min(most, len(items))
    return np.split(items, np.arange(1, parts) * len(items) // parts)


def _step_ranges(run: StepTable, bins: list[Array]) -> list[list[int]]:
    return [[int(run.steps[part[0]]), int(run.steps[part[-1]])] for part in bins]
