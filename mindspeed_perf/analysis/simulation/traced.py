"""Builds the replay from a public trace, whose transfers each have a stream of their own.

The dependencies are those of the format's authors, so that `slowdown` means what it means to them.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any, Iterator

import numpy as np

from mindspeed_perf.analysis.groups import group_ids
from mindspeed_perf.analysis.job_facts import rank_attribute
from mindspeed_perf.analysis.numbers import sample_evenly
from mindspeed_perf.analysis.simulation.graph import Obstacle, Unreplayable
from mindspeed_perf.analysis.simulation.model import GAP, Builder, Links, StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.sources.trace_table import TraceTable
from mindspeed_perf.schema.spans import SpanKind

_P2P = ("forward-send", "forward-recv", "backward-send", "backward-recv")
_KINDS = {
    "forward-compute": SpanKind.FORWARD,
    "backward-compute": SpanKind.BACKWARD,
    "gc": SpanKind.GC,
    "optimizer": SpanKind.OPTIMIZER,
    "params-all-gather": SpanKind.PARAM_GATHER,
    "grads-reduce-scatter": SpanKind.GRAD_SYNC,
    **dict.fromkeys(_P2P, SpanKind.P2P),
}
_ACROSS_REPLICAS = ("params-all-gather", "grads-reduce-scatter", "separate-grads-all-reduce")
_ACROSS_THE_JOB, _ACROSS_THE_ENDS = "optimizer-clip-main-grad", "embedding-grads-all-reduce"
_ROW_BUDGET = 4_000_000
_SLACK_MS = 0.05


@dataclass
class _Operations:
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


def build(run: StepTable, rows: Array, trace: TraceTable) -> StepGraph:
    ops, rows = _operations(run, rows, trace)
    names, sort = np.unique(ops.name, return_inverse=True)
    for name in names:
        if name not in _P2P and ("-send" in name or "-recv" in name):
            raise Unreplayable(Obstacle.UNKNOWN_OPERATION, str(name))
    kind = np.array(
        [_KINDS.get(name, SpanKind.SHARED_GRAD_SYNC if _is_sync(name) else SpanKind.OTHER) for name in names]
    )[sort]
    if not (kind == SpanKind.FORWARD).any():
        raise Unreplayable(Obstacle.NO_FORWARDS)
    builder = Builder(len(rows))
    starts = builder.add(ops.start, kind=GAP, column=ops.column)
    is_transfer = np.isin(
        kind, (SpanKind.P2P, SpanKind.PARAM_GATHER, SpanKind.GRAD_SYNC, SpanKind.SHARED_GRAD_SYNC)
    )
    labels = {"column": ops.column, "chunk": ops.chunk, "microbatch": ops.microbatch}
    ends = builder.add(ops.end, kind=kind, sort=sort, is_transfer=is_transfer, **labels)
    builder.wait(ends, starts)

    order: list[tuple[int, int]] = []
    messages: dict[tuple[Any, ...], list[int]] = {}
    for own in np.split(np.arange(len(kind)), np.flatnonzero(np.diff(ops.column)) + 1):
        order += _collective_order(ops, own, kind)
        order += _transfer_order(run, ops, own, kind, messages)
    later, earlier = np.array(order, dtype=int).reshape(-1, 2).T
    builder.wait(starts[later], ends[earlier])

    pairs = np.array([pair for pair in messages.values() if len(pair) == 2], dtype=int).reshape(-1, 2)
    builder.join(np.repeat(np.arange(len(pairs)), 2), starts[pairs.ravel()], ends[pairs.ravel()])
    stage, replica, shard = (
        rank_attribute(run, name)[ops.column] for name in ("stage", "dp_rank", "tp_rank")
    )
    for chosen, keys in (
        (np.isin(ops.name, _ACROSS_REPLICAS), (stage, shard)),
        (ops.name == _ACROSS_THE_ENDS, (replica, shard)),
        (ops.name == _ACROSS_THE_JOB, ()),
    ):
        groups = group_ids(*(key[chosen] for key in (sort, ops.seq_id, *keys)))
        builder.join(groups, starts[chosen], ends[chosen])

    # Each side of a transfer has its own time, and a sender's may be over before the transfer is.
    receives = np.repeat(np.char.endswith(ops.name[pairs.ravel()], "recv")[:, None], len(rows), axis=1)
    first, second = (np.repeat(ops.column[side], 2) for side in pairs.T)
    model = builder.build(rows, ops.end.max(axis=0), Links(ends[pairs.ravel()], first, second, receives))
    # These dependencies are looser than the job's own, so a gap may hide a wait, and must not be kept.
    model.delays[starts] = 0
    model.pauses[SpanKind.GC] = np.where((model.kind == SpanKind.GC)[:, None], model.delays, 0)
    return model


def _is_sync(name: str) -> bool:
    return name == _ACROSS_THE_JOB or name.endswith("all-reduce")


def _operations(run: StepTable, rows: Array, trace: TraceTable) -> tuple[_Operations, Array]:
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
    return _Operations(name, column, *labels, start, start + trace.duration_ms[place]), rows


def _chain(ops: Array | list[int]) -> Iterator[tuple[int, int]]:
    return zip(ops[1:], ops[:-1])


def _collective_order(ops: _Operations, own: Array, kind: Array) -> list[tuple[int, int]]:
    """(later, earlier) pairs for everything on one rank but its sends and receives."""
    computes = own[np.isin(kind[own], (SpanKind.FORWARD, SpanKind.BACKWARD))]
    others = own[~np.isin(kind[own], (SpanKind.FORWARD, SpanKind.BACKWARD, SpanKind.P2P))]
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
    run: StepTable, ops: _Operations, own: Array, kind: Array, messages: dict[tuple[Any, ...], list[int]]
) -> list[tuple[int, int]]:
    """(later, earlier) pairs for one rank's sends and receives, which are also entered in `messages`."""
    place = run.ranks[ops.column[own[0]]]
    deepest = place.stages * run.chunks - 1
    start, end = ops.start[:, 0], ops.end[:, 0]
    order: list[tuple[int, int]] = []
    computes = own[np.isin(kind[own], (SpanKind.FORWARD, SpanKind.BACKWARD))]
    warm_up = int(np.argmax(kind[computes] == SpanKind.BACKWARD)) if len(computes) else 0
    for name in _P2P:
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
                messages.setdefault((place.dp_rank, place.tp_rank, direction, sender, nth[at]), []).append(
                    transfer
                )
    return order
