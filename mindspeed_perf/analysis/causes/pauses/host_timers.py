"""Which of the user's timers covers the time that a host spends outside the schedule."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.numbers import sample_evenly
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.timeline import rows_with_spans, spans_of
from mindspeed_perf.schema.spans import SpanKind, Trait

_MOST_STEPS, _MOST_RANKS = 8, 16
# A timer's time, over the work that it is to explain. One that is far longer covers other things too.
_LEAST_COVER, _MOST_COVER = 0.5, 1.6


class CoveringTimer(NamedTuple):
    name: str
    #: In a step, on the rank on which it is longest.
    ms: float
    #: The ranks on which it covers the work.
    columns: Array


def covering_timer(context: Context, rows: Array, work_ms: Array) -> CoveringTimer | None:
    """`work_ms` is by column, a mean over those rows."""
    run = context.run
    by_name = {
        name: np.nan_to_num(np.fmax(figures["host_ms"][rows], figures["device_ms"][rows])).mean(axis=0)
        for name, figures in run.timers.items()
    }
    if not by_name and run.header.format > 1:
        return None
    busiest = np.argsort(-work_ms, kind="stable")[:_MOST_RANKS]
    from_spans, in_schedule = _timers_in_spans(context, rows, busiest)
    found = []
    for name, timer_ms in (by_name or from_spans).items():
        covers = (timer_ms >= _LEAST_COVER * work_ms.max()) & (timer_ms <= _MOST_COVER * work_ms)
        if name not in in_schedule and (covers & (timer_ms > 0)).any():
            # Spans were read for only some ranks. If all of those have it, it stands for the others too.
            is_everywhere = not by_name and covers[busiest].all()
            columns = np.arange(len(work_ms)) if is_everywhere else np.flatnonzero(covers)
            found.append(CoveringTimer(name, float(timer_ms[covers].max()), columns))
    return min(found, key=lambda timer: abs(timer.ms - work_ms.max()), default=None)


def _timers_in_spans(context: Context, rows: Array, columns: Array) -> tuple[dict[str, Array], set[str]]:
    """Each timer's mean by column, which is all that format 1 has; and those that overlap with compute."""
    run = context.run
    by_name: dict[str, Array] = {}
    in_schedule = set()
    rows = sample_evenly(rows_with_spans(run, rows), _MOST_STEPS)
    for row in rows:
        for column in columns:
            if (spans := spans_of(run, row, column)) is None:
                continue
            names = run.launches[run.launch_of[row]].logs[run.ranks[column].rank].names
            computes = spans[np.isin(spans["kind"], SpanKind.having(Trait.COMPUTE))]
            starts_ms, ends_ms = computes["host_start_ms"], computes["host_start_ms"] + computes["host_ms"]
            timers = spans[(spans["kind"] == SpanKind.USER) & (spans["name"] < len(names))]
            for code in np.unique(timers["name"]).tolist():
                own = timers[timers["name"] == code]
                by_column = by_name.setdefault(names[code], np.zeros(len(run.ranks)))
                by_column[column] += own["host_ms"].sum() / len(rows)
                start_ms, length_ms = own[["host_start_ms", "host_ms"]][own["host_ms"].argmax()].tolist()
                overlap_ms = np.minimum(ends_ms, start_ms + length_ms) - np.maximum(starts_ms, start_ms)
                if np.maximum(overlap_ms, 0).sum() > length_ms / 4:
                    in_schedule.add(names[code])
    return by_name, in_schedule
