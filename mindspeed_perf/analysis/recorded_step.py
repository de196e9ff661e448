"""One step as the operations that each rank ran, one at a time, with the pauses in and between them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.timeline import Timeline
from mindspeed_perf.schema.spans import SpanKind
from mindspeed_perf.stacks.timer_names import EMBEDDING_SYNC

_OPERATIONS = (
    SpanKind.FORWARD,
    SpanKind.BACKWARD,
    SpanKind.OPTIMIZER,
    SpanKind.P2P,
    SpanKind.P2P_WAIT,
    SpanKind.GRAD_SYNC,
    SpanKind.SHARED_GRAD_SYNC,
    SpanKind.PARAM_GATHER,
)
#: By the number that a record stores.
_IS_OPERATION = np.isin(np.arange(256), _OPERATIONS)
PAUSES = (SpanKind.DATA, SpanKind.GC, SpanKind.CLEANING, SpanKind.PARAM_WAIT)
#: The key of one more kind of pause: a long gap between two operations, with or without a timer around it.
HOST_STALL = SpanKind.USER


class Pause(NamedTuple):
    """By operation: the time that a kind of pause took inside it, and in the gap before it."""

    inside_ms: Array
    before_ms: Array


@dataclass
class RecordedStep:
    """Each array has an entry for each operation, rank after rank, in the order in which they ran."""

    #: Span records; only their kind, flags, chunk, microbatch and detail count.
    spans: Array
    column: Array
    start_ms: Array
    end_ms: Array
    #: When a forward's loss function began; otherwise NaN.
    loss_start_ms: Array
    is_embedding_sync: Array
    pauses: dict[SpanKind, Pause]

    @property
    def shape(self) -> bytes:
        """Equal for steps that have the same operations."""
        labels = (self.spans["kind"], self.spans["chunk"], self.spans["flags"])
        parts = (np.bincount(self.column), *labels, np.isnan(self.loss_start_ms))
        return b"".join(np.ascontiguousarray(part).tobytes() for part in parts)


def operation_spans(timeline: Timeline) -> Array:
    """The indices of the spans that are operations."""
    kind = timeline.spans["kind"]
    spans = np.flatnonzero(_IS_OPERATION[kind])
    # A parameter gather inside the optimizer is part of the optimizer.
    gathers = np.flatnonzero(kind[spans[:-1]] == SpanKind.PARAM_GATHER)
    gather, following = spans[gathers], spans[gathers + 1]
    on_one_rank = timeline.column[gather] == timeline.column[following]
    inside_the_next = on_one_rank & (timeline.start_ms[following] < timeline.end_ms[gather] - 1e-3)
    return np.delete(spans, gathers[inside_the_next])


def recorded_step(timeline: Timeline) -> RecordedStep | None:
    """None if the step has no forward, or an operation without device times."""
    operations = operation_spans(timeline)
    spans, column = timeline.spans.take(operations), timeline.column[operations]
    span_kind = timeline.spans["kind"].copy()
    if not (span_kind == SpanKind.FORWARD).any() or timeline.on_host[operations].any():
        return None
    has_operations = np.bincount(column, minlength=len(timeline.ranks)) > 0

    def owners(kind: SpanKind) -> tuple[Array, Array, Array]:
        """The spans of a kind, the operation that ended next after each, and whether it lay inside that."""
        inner = np.flatnonzero(span_kind == kind)
        inner = inner[has_operations[timeline.column[inner]]]
        owner, wrapped = next_on_rank(operations, column, inner, timeline.column[inner])
        return (
            inner,
            owner,
            ~wrapped & (timeline.spans["host_start_ms"][inner] >= spans["host_start_ms"][owner]),
        )

    # Zeros that are never written take no memory.
    pauses = {kind: Pause(*np.zeros((2, len(spans)), dtype=np.float32)) for kind in PAUSES}
    for kind in PAUSES:
        inner, owner, inside = owners(kind)
        if not len(inner):
            continue
        length_ms = timeline.end_ms[inner] - timeline.start_ms[inner]
        inside_ms = np.bincount(owner, length_ms * inside, len(spans))
        before_ms = np.bincount(owner, length_ms * ~inside, len(spans))
        pauses[kind] = Pause(inside_ms.astype(np.float32), before_ms.astype(np.float32))

    loss_start_ms = np.full(len(spans), np.nan)
    inner, owner, inside = owners(SpanKind.LOSS)
    inside &= (spans["kind"][owner] == SpanKind.FORWARD) & ~timeline.on_host[inner]
    loss_start_ms[owner[inside]] = timeline.start_ms[inner[inside]]

    is_embedding_sync = np.zeros(len(spans), dtype=bool)
    syncs = np.flatnonzero(spans["kind"] == SpanKind.SHARED_GRAD_SYNC)
    for index, own_column, code in zip(syncs.tolist(), column[syncs].tolist(), spans["name"][syncs].tolist()):
        names = timeline.names[own_column]
        is_embedding_sync[index] = code < len(names) and names[code].startswith(EMBEDDING_SYNC)
    start_ms, end_ms = timeline.start_ms[operations], timeline.end_ms[operations]
    return RecordedStep(spans, column, start_ms, end_ms, loss_start_ms, is_embedding_sync, pauses)


def next_on_rank(indices: Array, columns: Array, wanted: Array, wanted_columns: Array) -> tuple[Array, Array]:
    """For each wanted index, the place in `indices` of the next on its rank, and whether it wrapped around.

    Steps follow each other, so what a rank does after its last operation comes before its first.
    """
    place = np.minimum(np.searchsorted(indices, wanted), len(indices) - 1)
    wrapped = (columns[place] != wanted_columns) | (indices[place] < wanted)
    return np.where(wrapped, np.searchsorted(columns, wanted_columns), place), wrapped
