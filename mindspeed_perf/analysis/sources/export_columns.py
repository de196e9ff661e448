"""What our export adds to the public trace format, so that it is diagnosed as its run is.

The format's own rows follow its authors' model, in which every transfer has a stream of its own and a
compute includes its waits. Their analyser refuses other rows, but ignores other columns. So each row also
names the operation that the rank ran, and the later wait for it, if there was one.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator

import numpy as np

from mindspeed_perf.analysis.groups import group_ids, over_groups
from mindspeed_perf.analysis.recorded_step import (
    PAUSES,
    Pause,
    RecordedStep,
    next_on_rank,
    operation_spans,
    recorded_step,
)
from mindspeed_perf.analysis.sources.optypes import EMBEDDING, kinds_and_flags
from mindspeed_perf.analysis.sources.rank_log import SPAN_DTYPE, Array
from mindspeed_perf.analysis.sources.trace_table import TraceTable
from mindspeed_perf.analysis.timeline import Timeline, look_up, ordinals
from mindspeed_perf.schema.spans import LAUNCH_ONLY, SpanKind

_OPERATION, _WAIT = "op", "wait"
#: The `wait_index` of a transfer that was launched and never waited for.
_NEVER = -1
_LOSS_START = "op_loss_start"
_LARGEST = 1e10


def _times(role: str, step: RecordedStep, origin_ms: float) -> dict[str, Array]:
    """By column title, in milliseconds."""
    times = {f"{role}_start": step.start_ms - origin_ms, f"{role}_duration": step.end_ms - step.start_ms}
    for kind, pause in step.pauses.items():
        times[f"{role}_{kind.key}_before"] = pause.before_ms
        if role == _OPERATION:
            times[f"{role}_{kind.key}_inside"] = pause.inside_ms
    return times


def _titles(role: str) -> Iterator[str]:
    yield from (f"{role}_index", f"{role}_start", f"{role}_duration")
    for kind in PAUSES:
        yield f"{role}_{kind.key}_before"
        if role == _OPERATION:
            yield f"{role}_{kind.key}_inside"


_TITLES = (*_titles(_OPERATION), _LOSS_START, *_titles(_WAIT))


def operation_columns(
    timeline: Timeline, group_of: Array, span: Array, wait: Array, origin_ms: float
) -> dict[str, Array]:
    """`span` and `wait` are each row's spans in the timeline, or -1. `group_of` is each rank's TP group."""
    columns = {title: np.full(len(span), np.nan, np.float32) for title in _TITLES}
    step = recorded_step(timeline)
    if step is None:
        return columns
    spans = operation_spans(timeline)
    kept = np.flatnonzero(np.isin(spans, np.append(span, wait)))
    step = _only(_slowest_of_each_group(step, group_of), kept)
    for role, own in ((_OPERATION, span), (_WAIT, wait)):
        operation = look_up(spans[kept], np.arange(len(kept)), own)
        rows, operation = np.flatnonzero(operation >= 0), operation[operation >= 0]
        columns[f"{role}_index"][rows] = ordinals(step.column)[operation]
        for title, ms in _times(role, step, origin_ms).items():
            columns[title][rows] = ms[operation] / 1e3
        if role == _OPERATION:
            columns[_LOSS_START][rows] = (step.loss_start_ms[operation] - origin_ms) / 1e3
            columns[f"{_WAIT}_index"][rows[(step.spans["flags"][operation] & LAUNCH_ONLY) > 0]] = _NEVER
    return columns


def _slowest_of_each_group(step: RecordedStep, group_of: Array) -> RecordedStep:
    """One rank stands for its TP and CP group, which goes on only when its last member does."""
    kind = step.spans["kind"]
    peers = group_ids(group_of[step.column], kind, ordinals(group_ids(step.column, kind)))

    def most(values: Array) -> Array:
        return over_groups(np.fmax, peers, values)

    return replace(
        step,
        start_ms=most(step.start_ms),
        end_ms=most(step.end_ms),
        loss_start_ms=most(step.loss_start_ms),
        pauses={kind: Pause(most(p.inside_ms), most(p.before_ms)) for kind, p in step.pauses.items()},
    )


def _only(step: RecordedStep, kept: Array) -> RecordedStep:
    """An operation without a row becomes part of the gap before the next, with its pauses."""
    dropped = np.setdiff1d(np.flatnonzero(np.isin(step.column, step.column[kept])), kept)
    heir, _ = next_on_rank(kept, step.column[kept], dropped, step.column[dropped])
    pauses = {}
    for kind, pause in step.pauses.items():
        inherited_ms = np.bincount(heir, (pause.inside_ms + pause.before_ms)[dropped], len(kept))
        pauses[kind] = Pause(pause.inside_ms[kept], pause.before_ms[kept] + inherited_ms)
    return RecordedStep(
        step.spans[kept],
        step.column[kept],
        step.start_ms[kept],
        step.end_ms[kept],
        step.loss_start_ms[kept],
        step.is_embedding_sync[kept],
        pauses,
    )


def has_recorded_operations(table: TraceTable) -> bool:
    if not all(title in table.extra for title in _TITLES):
        return False
    return bool((table.extra[f"{_OPERATION}_index"] >= 0).any())


def exported_step(table: TraceTable, step: int, ranks: Array) -> RecordedStep | None:
    """The inverse of `operation_columns`. None if the step lacks them, or they are damaged."""
    rows = np.flatnonzero((table.step == step) & (table.extra[f"{_OPERATION}_index"] >= 0))
    rows = rows[np.argsort(table.seq_id[rows], kind="stable")]
    wait_index = table.extra[f"{_WAIT}_index"][rows]
    waited = np.flatnonzero(wait_index >= 0)
    kinds, directions = kinds_and_flags(table)
    optype, column = table.optype[rows], np.searchsorted(ranks, table.rank[rows])

    def of_both(name: str) -> Array:
        """For the rows' operations, and then for their waits."""
        of_waits = table.extra.get(f"{_WAIT}_{name}")
        for_waits = np.zeros(len(waited)) if of_waits is None else of_waits[rows[waited]]
        return np.append(table.extra[f"{_OPERATION}_{name}"][rows], for_waits)

    # The same entries as `of_both`. The rows of a send and a receive that were one call give one operation.
    entries = np.zeros(len(rows), SPAN_DTYPE)
    entries["kind"], entries["flags"] = kinds[optype], directions[optype]
    entries["chunk"], entries["microbatch"] = table.mc[rows], table.mb_id[rows]
    entries["detail"] = ordinals(group_ids(column, optype))
    waits = entries[waited]
    waits["kind"] = SpanKind.P2P_WAIT
    entries["flags"][~np.isnan(wait_index)] |= LAUNCH_ONLY
    entries, column = np.append(entries, waits), np.append(column, column[waited])
    if not (entries["kind"] == SpanKind.FORWARD).any() or not (of_both("index") < _LARGEST).all():
        return None
    operation = group_ids(column, of_both("index"))
    entries["flags"] = over_groups(np.bitwise_or, operation, entries["flags"])
    first = np.unique(operation, return_index=True)[1]

    def ms(name: str) -> Array:
        return np.asarray(of_both(name)[first] * 1e3)

    start_ms, duration_ms = ms("start"), ms("duration")
    pauses = {kind: Pause(ms(f"{kind.key}_inside"), ms(f"{kind.key}_before")) for kind in PAUSES}
    lengths_ms = np.concatenate([duration_ms, *(side for pause in pauses.values() for side in pause)])
    if not ((np.abs(start_ms) < _LARGEST).all() and ((lengths_ms >= 0) & (lengths_ms < _LARGEST)).all()):
        return None
    spans, end_ms = entries[first], start_ms + duration_ms
    is_forward = spans["kind"] == SpanKind.FORWARD
    loss_start_ms = np.where(is_forward, np.clip(ms("loss_start"), start_ms, end_ms), np.nan)
    is_embedding = np.array([name == EMBEDDING for name in table.optypes])[np.append(optype, optype[waited])]
    return RecordedStep(spans, column[first], start_ms, end_ms, loss_start_ms, is_embedding[first], pauses)
