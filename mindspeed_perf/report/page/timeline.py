"""What the pipeline timeline draws: a few steps of a few pipelines, with the suspects first."""

from __future__ import annotations

import math

import numpy as np

from mindspeed_perf.analysis.causes.memory.leak import MemoryLeak
from mindspeed_perf.analysis.diagnosis import Diagnosis
from mindspeed_perf.analysis.episodes import Pattern
from mindspeed_perf.analysis.finding import Evidence, Finding
from mindspeed_perf.analysis.numbers import float_or_none, mean, median, sample_evenly
from mindspeed_perf.analysis.progress import Work, tracked
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.records import Json
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.summary import Summary, phases, step_times_ms
from mindspeed_perf.analysis.timeline import Timeline, load_timeline, rows_with_spans
from mindspeed_perf.report.plural import counted
from mindspeed_perf.report.spans import describe_span
from mindspeed_perf.report.wording import printable

_MOST_TIMELINE_RANKS = 16
#: About 450 kB. The first step is drawn whatever its size.
_MOST_TIMELINE_SPANS = 16_000
_STEPS_TO_FIND_THE_SLOWEST_RANK = 200
_MOST_FINDINGS_WITH_A_STEP = 2
#: After the steps that it has a reason for, the page takes the slowest while these allow.
_MOST_TIMELINE_STEPS, _SPANS_READ_FOR_MORE_STEPS = 32, 400_000
#: A finding with more ranks singles none out.
_MOST_SUSPECTS = 16


def suspect_ranks(summary: Summary, diagnosis: Diagnosis) -> list[int]:
    """Those behind a hang or a death first, and then those of the faults that continue."""
    # A leak does not show in a timeline, so it takes no other suspect's place there.
    faults = sorted(diagnosis.continuing_faults, key=_is_leak)
    named = [finding.ranks for finding in faults if len(finding.ranks) < summary.ranks]
    if summary.health.suspects:
        named.insert(0, summary.health.suspects.ranks)
    return list(dict.fromkeys(rank for ranks in named if len(ranks) <= _MOST_SUSPECTS for rank in ranks))


def _is_leak(finding: Finding[Evidence]) -> bool:
    return isinstance(finding.evidence, MemoryLeak)


def timeline(run: StepTable, rows: Array, diagnosis: Diagnosis, suspects: list[int]) -> Json | None:
    rows = rows_with_spans(run, rows)
    if not len(rows):
        return None
    columns, choice = _chosen_pipelines(run, rows, suspects)
    styles: dict[tuple[str, str, str, str], int] = {}
    steps: list[Json] = []
    for row, reasons in tracked(list(_chosen_steps(run, rows, diagnosis).items()), Work.DRAWING_STEPS):
        # The next step is about as large as the others.
        spans = sum(len(drawn["spans"]) for drawn in steps)
        if steps and spans + spans / len(steps) > _MOST_TIMELINE_SPANS:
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


def _chosen_steps(run: StepTable, rows: Array, diagnosis: Diagnosis) -> dict[int, list[str]]:
    step_ms = np.nan_to_num(step_times_ms(run, rows))
    by_time = rows[np.argsort(step_ms, kind="stable")]
    paused = (run.table["evaluate_ms"][by_time] > 0) | (run.table["checkpoint_ms"][by_time] > 0)
    plain = ~paused.any(axis=1)
    ordinary = by_time[plain] if plain.any() else by_time
    picks = {
        **_steps_with_faults(ordinary, diagnosis),
        "typical": ordinary[len(ordinary) // 2],
        "slowest of those with spans": by_time[-1],
        "latest": rows[-1],
        "quickest": by_time[0],
    }
    reasons: dict[int, list[str]] = {}
    for reason, row in picks.items():
        reasons.setdefault(int(row), []).append(reason)
    spans_per_step = max(1.0, float(np.nansum(run.table["span_count"][rows[-1]])))
    for row in by_time[::-1][: min(_MOST_TIMELINE_STEPS, int(_SPANS_READ_FOR_MORE_STEPS / spans_per_step))]:
        reasons.setdefault(int(row), [])
    return reasons


def _steps_with_faults(by_time: Array, diagnosis: Diagnosis) -> dict[str, int]:
    """A typical step of the whole job may not show a fault that began late, or strikes only sometimes."""
    picks = {}
    for number, finding in enumerate(diagnosis.findings[:_MOST_FINDINGS_WITH_A_STEP], 1):
        if finding.evidence.is_fault and finding.continues:
            struck = by_time[np.isin(by_time, finding.episode.rows)]
            if len(struck) and not _is_leak(finding) and finding.episode.pattern is not Pattern.THROUGHOUT:
                picks[f"shows finding {number}"] = int(struck[len(struck) // 2])
    return picks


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
