"""Operations from a public trace, whose transfers each have a stream of their own.

The dependencies are those of the format's authors, so that `slowdown` means what it means to them.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Iterator, NamedTuple

import numpy as np

from mindspeed_perf.analysis.groups import group_ids, members_of
from mindspeed_perf.analysis.job_facts import rank_attribute
from mindspeed_perf.analysis.numbers import sample_evenly
from mindspeed_perf.analysis.recorded_step import Pause
from mindspeed_perf.analysis.simulation.engine import Obstacle, Unreplayable
from mindspeed_perf.analysis.simulation.operations import Collectives, Operations, Order
from mindspeed_perf.analysis.sources.optypes import CLIP, EMBEDDING, GATHER, OPTYPES, TRANSFERS
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.sources.trace_table import TraceTable
from mindspeed_perf.analysis.timeline import Messages
from mindspeed_perf.schema.spans import SpanKind, Trait

_COMPUTES = SpanKind.having(Trait.COMPUTE)
_ACROSS_REPLICAS = (GATHER, "grads-reduce-scatter", "separate-grads-all-reduce")
_ROW_BUDGET = 4_000_000
_SLACK_MS = 0.05


@dataclass
class _Rows:
    """An entry for each operation of a step, rank after rank, in order of their starts."""

    name: Array
    column: Array
    seq_id: Array
    chunk: Array
    depth: Array
    microbatch: Array
    #: By operation and step.
    start: Array
    end: Array


class _Message(NamedTuple):
    dp_rank: int
    tp_rank: int
    direction: str
    sending_stage: int
    nth: int


def traced_operations(run: StepTable, rows: Array, trace: TraceTable) -> Operations:
    ops, rows = _sample(run, rows, trace)
    names, type_of = np.unique(ops.name, return_inverse=True)
    kind = np.array([_kind(str(name)) for name in names])[type_of]
    if not (kind == SpanKind.FORWARD).any():
        raise Unreplayable(Obstacle.NO_FORWARDS)

    order: list[tuple[int, int]] = []
    messages: dict[_Message, dict[str, int]] = {}
    for own in members_of(group_ids(ops.column)):
        order += _collective_order(ops, own, kind)
        order += _transfer_order(run, ops, own, kind, messages)
    # A send and a receive that were one call are one operation, which waits for both.
    call_of = _calls(ops, kind)
    later, earlier = call_of[np.array(order, dtype=int).reshape(-1, 2).T]
    matched = {message: sides for message, sides in messages.items() if len(sides) == 2}
    sends, receives = (call_of[[sides[side] for sides in matched.values()]] for side in ("send", "recv"))
    forward = np.array([message.direction == "forward" for message in matched], dtype=bool)

    end_ms = np.where((call_of == np.arange(len(kind)))[:, None], ops.end, ops.start)
    gc_ms = np.where((kind == SpanKind.GC)[:, None], ops.end - ops.start, 0)
    return Operations(
        rows,
        measured_ms=ops.end.max(axis=0),
        kind=kind,
        type=type_of,
        is_transfer=np.isin(kind, SpanKind.having(Trait.COMMUNICATION)),
        column=ops.column,
        chunk=ops.chunk,
        microbatch=ops.microbatch,
        start_ms=ops.start,
        end_ms=end_ms,
        pauses={SpanKind.GC: Pause(gc_ms, np.zeros_like(gc_ms))},
        order=Order(later, earlier),
        collectives=list(_collectives(run, ops, type_of)),
        messages=Messages(sends, receives, sends, receives, forward),
        lead_in=None,
    )


def _kind(name: str) -> SpanKind:
    if name not in TRANSFERS and ("-send" in name or "-recv" in name):
        raise Unreplayable(Obstacle.UNKNOWN_OPERATION, name)
    # These sum little, so they must not be compared with the sync of all gradients.
    if name == CLIP or name.endswith("all-reduce"):
        return SpanKind.SHARED_GRAD_SYNC
    return OPTYPES[name][0] if name in OPTYPES else SpanKind.OTHER


def _calls(ops: _Rows, kind: Array) -> Array:
    """For each row itself, or for a transfer the first on its rank with the same times in every step."""
    same_as_previous = np.zeros(len(kind), dtype=bool)
    transfers = np.flatnonzero((kind == SpanKind.P2P) & (ops.end > ops.start).all(axis=1))
    previous, current = transfers[:-1], transfers[1:]
    same_times = (ops.start[previous] == ops.start[current]) & (ops.end[previous] == ops.end[current])
    same_as_previous[current] = same_times.all(axis=1) & (ops.column[previous] == ops.column[current])
    call_of = np.arange(len(kind))
    call_of[transfers] = np.maximum.accumulate(np.where(same_as_previous[transfers], 0, transfers))
    return call_of


def _collectives(run: StepTable, ops: _Rows, type_of: Array) -> Iterator[Collectives]:
    for chosen, shared in (
        (np.isin(ops.name, _ACROSS_REPLICAS), ("stage", "tp_rank")),
        (ops.name == EMBEDDING, ("dp_rank", "tp_rank")),
        (ops.name == CLIP, ()),
    ):
        members = np.flatnonzero(chosen)
        keys = (rank_attribute(run, name)[ops.column[members]] for name in shared)
        yield Collectives(members, group_ids(type_of[members], ops.seq_id[members], *keys))


def _sample(run: StepTable, rows: Array, trace: TraceTable) -> tuple[_Rows, Array]:
    """Those of the steps that have the commonest set of operations."""
    rows = sample_evenly(rows, max(6, _ROW_BUDGET * len(run.steps) // len(trace.step)))
    kept = np.flatnonzero(np.isin(trace.step, run.steps[rows]))
    op = group_ids(trace.rank[kept], trace.optype[kept], trace.seq_id[kept])
    place = np.full((op.max() + 1, len(rows)), -1)
    place[op, np.searchsorted(run.steps[rows], trace.step[kept])] = kept
    shapes = [present.tobytes() for present in (place >= 0).T]
    commonest = Counter(shapes).most_common(1)[0][0]
    alike = np.array([shape == commonest for shape in shapes])
    place, rows = place[:, alike], rows[alike]
    place = place[place[:, 0] >= 0]
    first = place[:, 0]
    place = place[
        np.lexsort(
            (trace.seq_id[first], trace.duration_ms[first] > 0, trace.start_ms[first], trace.rank[first])
        )
    ]
    first = place[:, 0]
    start = trace.start_ms[place].astype(float)
    start -= start.min(axis=0)
    column = np.searchsorted(rank_attribute(run, "rank"), trace.rank[first])
    name = np.array(trace.optypes)[trace.optype[first]]
    labels = (trace.seq_id[first], trace.mc[first], trace.gmc[first], trace.mb_id[first])
    return _Rows(name, column, *labels, start, start + trace.duration_ms[place]), rows


def _chain(ops: Array | list[int]) -> Iterator[tuple[int, int]]:
    return zip(ops[1:], ops[:-1])


def _collective_order(ops: _Rows, own: Array, kind: Array) -> list[tuple[int, int]]:
    """(later, earlier) pairs for everything on one rank but its sends and receives."""
    computes = own[np.isin(kind[own], _COMPUTES)]
    others = own[~np.isin(kind[own], (*_COMPUTES, SpanKind.P2P))]
    if not len(computes):
        return list(_chain(others))
    start, end = ops.start[:, 0], ops.end[:, 0]
    # What starts before the last backward runs beside the compute stream; the rest follows it.
    beside = others[start[others] < start[computes[-1]] + (end[computes[-1]] - start[computes[-1]]) / 2]
    after = [int(op) for op in others if op not in beside]
    order = [*_chain(computes), *_chain(beside), *_chain([computes[-1], *after])]
    syncs = [op for op in after if kind[op] != SpanKind.GC]
    if len(beside) and syncs:
        order.append((syncs[0], beside[-1]))
    for op in beside:
        same_chunk = computes[(ops.chunk[computes] == ops.chunk[op]) | (ops.chunk[op] < 0)]
        if kind[op] == SpanKind.PARAM_GATHER:
            needing = same_chunk[start[same_chunk] >= start[op]][:1]
            order += [(compute, op) for compute in needing]
        else:
            order += [(op, compute) for compute in same_chunk[end[same_chunk] <= start[op] + _SLACK_MS][-1:]]
    return order


def _transfer_order(
    run: StepTable, ops: _Rows, own: Array, kind: Array, messages: dict[_Message, dict[str, int]]
) -> list[tuple[int, int]]:
    """(later, earlier) pairs for one rank's sends and receives, which are also entered in `messages`."""
    place = run.ranks[ops.column[own[0]]]
    deepest = place.stages * run.chunks - 1
    start, end = ops.start[:, 0], ops.end[:, 0]
    order: list[tuple[int, int]] = []
    computes = own[np.isin(kind[own], _COMPUTES)]
    warm_up = int(np.argmax(kind[computes] == SpanKind.BACKWARD)) if len(computes) else 0
    for name in TRANSFERS:
        direction, _, side = name.partition("-")
        transfers, served = own[ops.name[own] == name], own[ops.name[own] == f"{direction}-compute"]
        order += _chain(transfers)
        if not len(transfers) or not len(served):
            continue
        if direction == "backward" and warm_up >= 2:
            order.append((transfers[0], computes[warm_up - 2]))
        depth = np.where(ops.depth[served] >= 0, ops.depth[served], place.stage)
        peer = depth + (1 if (direction == "forward") == (side == "send") else -1)
        real = (peer >= 0) & (peer <= deepest)
        # Some tracers also write a row where the model's ends had nothing to send or receive.
        if len(transfers) != real.sum():
            if side == "recv":
                transfers = transfers[start[transfers] <= start[served[-1]] + _SLACK_MS]
            else:
                transfers = transfers[end[transfers] >= end[served[0]] - _SLACK_MS]
        places = np.flatnonzero(real) if len(transfers) == real.sum() else np.arange(len(served))
        places = places[-len(transfers) :] if side == "recv" else places
        nth = np.cumsum(real) - 1
        for transfer, at in zip(transfers.tolist(), places.tolist()):
            if side == "send":
                order.append((transfer, served[at]))
            else:
                order.append((served[at], transfer))
                order += [(transfer, served[at - 1])] if at else []
            if real[at]:
                sender = place.stage if side == "send" else peer[at] % place.stages
                message = _Message(place.dp_rank, place.tp_rank, direction, sender, nth[at])
                messages.setdefault(message, {})[side] = transfer
    return order
