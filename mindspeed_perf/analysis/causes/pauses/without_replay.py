"""How far pauses lengthened their steps, where no replay can tell. A device can outlast a pause."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.numbers import median, ratio, robust_std, sample_evenly
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.timeline import rows_with_spans, spans_of
from mindspeed_perf.schema.spans import SpanKind, Trait

_FEWEST_PAIRS, _MOST_STEPS = 3, 16
_MOST_ERROR = 0.25


def exposure_without_replay(context: Context, kind: SpanKind, by_rank_ms: Array, active: Array) -> float:
    """The share of the worst rank's pauses that the step lost. All of them, unless something shows less."""
    by_rank_ms = np.nan_to_num(by_rank_ms)
    exposure = _against_neighbouring_steps(context, by_rank_ms, active)
    if exposure is None and Trait.HOST_ONLY in kind.traits:
        exposure = _against_the_backlog(context, kind, by_rank_ms, active)
    return 1.0 if exposure is None else float(np.clip(exposure, 0, 1))


def _against_neighbouring_steps(context: Context, by_rank_ms: Array, active: Array) -> float | None:
    """Compares a step with the one before it, which another fault's onset or end rarely lies between."""
    active, worst_ms = active[active > 0], by_rank_ms.max(axis=1)
    rise_ms = worst_ms[active] - worst_ms[active - 1]
    is_large_rise = rise_ms > by_rank_ms[active].max(initial=0, axis=1).sum() / max(len(active), 1) / 2
    later, rise_ms = active[is_large_rise], rise_ms[is_large_rise]
    # On the rank that paused, since after a pause between two steps the others wait in the next one.
    step_ms, column = context.figure("step_ms"), by_rank_ms[later].argmax(axis=1)
    exposures = (step_ms[later, column] - step_ms[later - 1, column]) / rise_ms
    count = np.isfinite(exposures).sum()
    if count < _FEWEST_PAIRS or robust_std(exposures) / np.sqrt(count) > _MOST_ERROR:
        return None
    return float(median(exposures))


def _against_the_backlog(context: Context, kind: SpanKind, by_rank_ms: Array, active: Array) -> float | None:
    if context.run.trace is not None:
        return None
    lost_ms = paused_ms = 0.0
    for row in sample_evenly(rows_with_spans(context.run, context.rows[active]), _MOST_STEPS):
        own_ms = by_rank_ms[context.positions(row)]
        spans = spans_of(context.run, row, int(own_ms.argmax()))
        if spans is not None and (idle_ms := _idle_ms(spans, kind)) is not None:
            lost_ms, paused_ms = lost_ms + idle_ms, paused_ms + own_ms.max()
    return ratio(lost_ms, paused_ms) if paused_ms else None


def _idle_ms(spans: Array, kind: SpanKind) -> float | None:
    """The most that one rank's device can have sat idle in a step's pauses. None without device times."""
    pauses = spans[spans["kind"] == kind]
    timed = spans[np.isin(spans["kind"], SpanKind.having(Trait.EXCLUSIVE))]
    timed = timed[np.isfinite(timed["device_start_ms"] + timed["device_ms"])]
    if not len(timed):
        return None
    asked_ms = np.concatenate((timed["host_start_ms"], timed["host_start_ms"] + timed["host_ms"]))
    reached_ms = np.concatenate((timed["device_start_ms"], timed["device_start_ms"] + timed["device_ms"]))
    total_ms = 0.0
    for start_ms, length_ms in zip(pauses["host_start_ms"].tolist(), pauses["host_ms"].tolist()):
        end_ms = start_ms + length_ms
        # The device is busy at least until it reaches the last event that the host had asked for.
        busy_until_ms = reached_ms[asked_ms <= start_ms].max(initial=start_ms)
        idle_ms = end_ms - busy_until_ms
        around = (timed["host_start_ms"] <= start_ms) & (timed["host_start_ms"] + timed["host_ms"] > start_ms)
        for span in timed[around & np.isin(timed["kind"], SpanKind.having(Trait.COMPUTE))]:
            alike = timed[(timed["kind"] == span["kind"]) & (timed["chunk"] == span["chunk"])]
            paused_too = alike["host_start_ms"][:, None] <= pauses["host_start_ms"]
            paused_too &= (alike["host_start_ms"] + alike["host_ms"])[:, None] > pauses["host_start_ms"]
            calm_ms = np.nan_to_num(median(alike["device_ms"][~paused_too.any(axis=1)]))
            idle_ms = min(idle_ms, span["device_ms"] - calm_ms)
        total_ms += max(0.0, float(idle_ms))
    return total_ms
