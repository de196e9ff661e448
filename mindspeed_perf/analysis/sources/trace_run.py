"""A public trace as a StepTable, so that everything that reads our own runs reads it too."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Sequence

import numpy as np

from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.sources.export_facts import exported_figures, exported_header, exported_place
from mindspeed_perf.analysis.sources.launches import RecordedLaunch
from mindspeed_perf.analysis.sources.optypes import OPTYPES, TRANSFERS, has_peer, kinds_and_flags
from mindspeed_perf.analysis.sources.rank_log import COLUMNS, SPAN_DTYPE, Array, Place, RankLog
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.sources.trace_table import TraceTable
from mindspeed_perf.schema.errors import UserError
from mindspeed_perf.schema.layout import Rank
from mindspeed_perf.schema.spans import KIND_KEYS, SpanKind
from mindspeed_perf.stacks.arguments import schedule_name

# A moment in several kinds counts for the first, so a transfer counts only where nothing hides it.
_PRECEDENCE = (
    SpanKind.FORWARD,
    SpanKind.BACKWARD,
    SpanKind.OPTIMIZER,
    SpanKind.P2P,
    SpanKind.GRAD_SYNC,
    SpanKind.SHARED_GRAD_SYNC,
    SpanKind.PARAM_GATHER,
)
_SMALL_TABLE = 100_000
_ROUNDING_MS = 0.05


@dataclass(frozen=True)
class IncompleteSteps(Note):
    ranks: list[int]
    steps: int


@dataclass(frozen=True)
class UnknownOptypes(Note):
    names: list[str]


@dataclass
class _TracedRun(StepTable):
    #: A trace often holds one rank of each TP group, so only whole groups can be missing.
    absent: list[int] = field(default_factory=list)

    @property
    def missing_ranks(self) -> list[int]:
        return self.absent


class _Spans:
    """The table's rows as span records, made only for the steps that are drawn.

    They come in the order of their starts, in which transfers were posted and are matched.
    """

    def __init__(self, table: TraceTable, order: Array, start_ms: Array, chunks: int) -> None:
        self._table, self._order, self._start_ms, self._chunks = table, order, start_ms, chunks
        self._kinds, self._flags = kinds_and_flags(table)

    def records(self, place: Rank, first: int, count: int) -> Array:
        table, rows = self._table, self._order[first : first + count]
        rows = rows[np.lexsort((table.seq_id[rows], self._start_ms[rows]))]
        spans = np.empty(len(rows), SPAN_DTYPE)
        spans["step"], spans["name"], spans["detail"] = table.step[rows], table.optype[rows], -1
        spans["kind"], spans["flags"] = self._kinds[spans["name"]], self._flags[spans["name"]]
        computes = np.isin(spans["kind"], (SpanKind.FORWARD, SpanKind.BACKWARD))
        spans["chunk"], spans["microbatch"] = table.mc[rows], np.where(computes, table.mb_id[rows], -1)
        spans["host_start_ms"] = spans["device_start_ms"] = self._start_ms[rows]
        spans["host_ms"] = spans["device_ms"] = table.duration_ms[rows]
        if self._chunks > 1:
            _unlink_placeholders(spans, place, self._chunks)
        return spans


def _unlink_placeholders(spans: Array, place: Rank, chunks: int) -> None:
    """With interleaving, a trace may list transfers that were never made. They must not be matched."""
    start_ms, end_ms = spans["host_start_ms"], spans["host_start_ms"] + spans["host_ms"]
    for name, (kind, _) in TRANSFERS.items():
        listed, computes = np.flatnonzero(spans["flags"] == OPTYPES[name][1]), spans["kind"] == kind
        real = has_peer(name, place, spans["chunk"][computes], chunks)
        if len(listed) <= real.sum() or not len(real):
            continue
        # Leaving out those that serve no compute, there is one for each, but perhaps for the model's end.
        if name.endswith("send"):
            serving = listed[end_ms[listed] >= end_ms[computes].min() - _ROUNDING_MS][: len(real)]
            kept = real[: len(serving)]
        else:
            serving = listed[start_ms[listed] <= start_ms[computes].max() + _ROUNDING_MS][: len(real)]
            kept = real[len(real) - len(serving) :]
        made = serving if len(serving) == real.sum() else serving[kept]
        spans["flags"][np.setdiff1d(listed, made)] = 0


@dataclass
class _TracedLog(RankLog):
    source: _Spans | None = None

    def span_records(self, places: Sequence[Place]) -> list[bytes]:
        return [
            self.source.records(self.place, int(first), int(count)).tobytes()
            if self.source and count > 0
            else b""
            for _, first, count in places
        ]


def as_run(table: TraceTable, title: str) -> StepTable:
    steps, row = np.unique(table.step, return_inverse=True)
    numbers, first, column = np.unique(table.rank, return_index=True, return_inverse=True)
    if len(steps) * len(numbers) > max(_SMALL_TABLE, 4 * len(row)):
        raise UserError(
            f"{title}: {len(row)} rows are too few for {len(steps)} steps on {len(numbers)} ranks; "
            "check the columns step and rank"
        )
    kind = kinds_and_flags(table)[0][table.optype]
    computes = (kind == SpanKind.FORWARD) | (kind == SpanKind.BACKWARD)
    chunks = int(table.mc[computes].max(initial=0)) + 1
    ranks, absent = _places(numbers, table.dp_rank[first], table.stage[first], chunks)
    ranks = [exported_place(table, place) for place in ranks]

    began_ms = np.full(len(steps), math.inf)
    np.minimum.at(began_ms, row, table.start_ms)
    start_ms = table.start_ms - began_ms[row]
    cell = row * len(ranks) + column
    order = np.lexsort((start_ms, cell))
    shape = (len(steps), len(ranks))
    figures = _figures(shape, cell[order], kind[order], start_ms[order], table.duration_ms[order])
    figures["step"] = np.broadcast_to(steps[:, None], shape)
    figures["microbatches"] = figures["microbatches"] / chunks
    figures.update(exported_figures(table, cell, shape))
    warm_up = np.nan_to_num(figures.get("warm_up", np.zeros(shape))).max(axis=1) > 0
    present = figures["span_count"] > 0
    cube = np.array([np.where(present, figures.get(name, math.nan), math.nan) for name in COLUMNS])

    layout = ranks[0].layout(chunks, schedule_name({}, ranks[0].stages, chunks))
    source = _Spans(table, order, start_ms, chunks)
    launch = RecordedLaunch("trace")
    for index, place in enumerate(ranks):
        own = cube[:, present[:, index], index].T
        launch.logs[place.rank] = _TracedLog(
            Path(title),
            exported_header(table, place, layout, launch.name),
            table.optypes,
            own,
            [],
            None,
            source=source,
        )
    notes: list[Note] = []
    if not present.all():
        lacking = numbers[~present.all(axis=0)].tolist()
        notes.append(IncompleteSteps(lacking, int((~present.all(axis=1)).sum())))
    if unknown := [name for name in table.optypes if name not in OPTYPES]:
        notes.append(UnknownOptypes(unknown))
    zeros = np.zeros(len(steps), dtype=int)
    by_name = dict(zip(COLUMNS, cube))
    return _TracedRun(
        title, [launch], ranks, steps, zeros, warm_up, by_name, launch.first.header, [*notes], table, absent
    )


def _places(numbers: Array, dp_rank: Array, stage: Array, chunks: int) -> tuple[list[Rank], list[int]]:
    """The traced ranks, and the first rank of each group of which none was traced."""
    stages, dp_size = int(stage.max()) + 1, int(dp_rank.max()) + 1
    members: dict[tuple[int, int], list[int]] = {}
    for rank, replica, own_stage in zip(numbers.tolist(), dp_rank.tolist(), stage.tolist()):
        members.setdefault((replica, own_stage), []).append(rank)
    width, absent = max(map(len, members.values())), []
    # Megatron numbers a group's ranks in a row, so the gaps show how many were not traced.
    for group in (stage * dp_size + dp_rank, dp_rank * stages + stage):
        stride = int((numbers[group > 0] // group[group > 0]).min()) if group.any() else width
        if stride >= width and (numbers // stride == group).all():
            width, absent = stride, (np.setdiff1d(np.arange(stages * dp_size), group) * stride).tolist()
            break

    def neighbour(replica: int, other_stage: int, tp_rank: int) -> int | None:
        wraps = chunks > 1 and stages > 1
        peers = members.get((replica, other_stage % stages if wraps else other_stage), [])
        return peers[tp_rank] if tp_rank < len(peers) else None

    world_size = max(stages * dp_size * width, int(numbers.max()) + 1)
    places = [
        Rank(
            rank,
            world_size,
            stage=own_stage,
            stages=stages,
            dp_rank=replica,
            dp_size=dp_size,
            tp_rank=tp_rank,
            tp_size=width,
            prev_rank=neighbour(replica, own_stage - 1, tp_rank),
            next_rank=neighbour(replica, own_stage + 1, tp_rank),
        )
        for (replica, own_stage), ranks in members.items()
        for tp_rank, rank in enumerate(ranks)
    ]
    return sorted(places, key=lambda place: place.rank), absent


def _figures(
    shape: tuple[int, int], cell: Array, kind: Array, start_ms: Array, length_ms: Array
) -> dict[str, Array]:
    """Steps by ranks, for what a trace measures. The operations come sorted by cell, then by start."""
    cells, end_ms = shape[0] * shape[1], start_ms + length_ms

    def total(chosen: Array, amounts: Array | None = None) -> Array:
        return np.bincount(cell[chosen], amounts, cells).reshape(shape).astype(float)

    def latest(chosen: Array, times_ms: Array) -> Array:
        found = np.full(cells, -math.inf)
        np.maximum.at(found, cell[chosen], times_ms[chosen])
        return np.where(np.isfinite(found), found, math.nan).reshape(shape)

    # Each cell's times get a range of their own, so that one running maximum serves all cells.
    base_ms = cell * (end_ms.max() + 1)
    figures, counted, covered_ms = {}, np.zeros(len(cell), dtype=bool), np.zeros(shape)
    for each in _PRECEDENCE:
        counted |= kind == each
        starts, ends = (base_ms + start_ms)[counted], (base_ms + end_ms)[counted]
        reached = np.maximum.accumulate(np.append(0, ends))[:-1]
        now_ms = total(counted, np.maximum(ends - np.maximum(starts, reached), 0))
        figures[f"{KIND_KEYS[each]}_ms"], covered_ms = np.maximum(now_ms - covered_ms, 0), now_ms
    # A transfer's row holds its wait.
    figures["p2p_wait_ms"] = figures["param_wait_ms"] = np.zeros(shape)
    if not (kind == SpanKind.OPTIMIZER).any():
        del figures["optimizer_ms"]
    if (kind == SpanKind.GC).any():
        figures["host_gc_ms"] = total(kind == SpanKind.GC, length_ms[kind == SpanKind.GC])

    everything, computes = (
        np.ones(len(cell), dtype=bool),
        (kind == SpanKind.FORWARD) | (kind == SpanKind.BACKWARD),
    )
    step_ms = np.nanmax(latest(everything, end_ms), axis=1, keepdims=True)
    figures["step_ms"] = figures["train_ms"] = np.broadcast_to(step_ms, shape)
    # A trace does not say when its steps began, so they are laid end to end.
    figures["start_s"] = np.broadcast_to((np.cumsum(step_ms, axis=0) - step_ms) / 1e3, shape)
    figures["pipeline_ms"] = latest(computes, end_ms) + latest(computes, -start_ms)
    figures["microbatches"] = total(kind == SpanKind.FORWARD)
    counts = total(everything)
    figures.update(
        segment=np.zeros(shape), first_span=counts.cumsum().reshape(shape) - counts, span_count=counts
    )
    return figures
