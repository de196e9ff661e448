"""One recorded step as the rows of the public trace format.

The format's analyser takes its dependencies from one step and expects fixed rows in it, so an operation
that did not occur gets a row of no length.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.groups import group_ids
from mindspeed_perf.analysis.job_facts import rank_attribute
from mindspeed_perf.analysis.sources.export_columns import operation_columns
from mindspeed_perf.analysis.sources.export_facts import figure_columns
from mindspeed_perf.analysis.sources.optypes import CLIP, EMBEDDING, GATHER, OPTYPES, TRANSFERS, has_peer
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.sources.trace_table import TraceTable
from mindspeed_perf.analysis.timeline import Timeline, look_up
from mindspeed_perf.schema.layout import Rank
from mindspeed_perf.schema.spans import FUSED, LAUNCH_ONLY, UNFINISHED, SpanKind
from mindspeed_perf.stacks.timer_names import OPTIMIZER_UPDATE

_COMPUTES = {SpanKind.FORWARD: "forward-compute", SpanKind.BACKWARD: "backward-compute"}
_NAMES = list(OPTYPES)


@dataclass
class _Rows:
    """A rank's operations of one type, in order."""

    start_ms: Array
    end_ms: Array
    microbatch: Array | int = -1
    chunk: Array | int = -1
    #: The span of each, and that of the later wait for it, counted on the rank; -1 for none.
    span: Array | int = -1
    wait: Array | int = -1


def _row(start_ms: float, end_ms: float, chunk: int = -1, span: Array | int = -1) -> _Rows:
    return _Rows(np.array([start_ms]), np.array([end_ms]), chunk=chunk, span=span)


class _RankStep:
    def __init__(self, timeline: Timeline, own: slice, chunks: int) -> None:
        column = timeline.column[own.start]
        self.column, self.first_span = int(column), int(own.start)
        self.place: Rank = timeline.ranks[column]
        self.rows: dict[str, _Rows] = {}
        self._chunks, self._names = chunks, timeline.names[column]
        self._spans = timeline.spans[own]
        self._start_ms, self._end_ms = timeline.start_ms[own], timeline.end_ms[own].copy()

    def of_kind(self, kind: int) -> Array:
        return np.flatnonzero(self._spans["kind"] == kind)

    def is_complete(self) -> bool:
        forwards, backwards = self.of_kind(SpanKind.FORWARD), self.of_kind(SpanKind.BACKWARD)
        computes = self._spans[np.append(forwards, backwards)]
        return bool(
            0 < len(forwards) == len(backwards)
            and (computes["microbatch"] >= 0).all()
            and (self._chunks == 1 or (computes["chunk"] >= 0).all())
            and not (computes["flags"] & (FUSED | UNFINISHED)).any()
        )

    def add_pipeline(self) -> None:
        self.rows["gc"] = self._collections()
        for kind, name in _COMPUTES.items():
            own = self.of_kind(kind)
            spans = self._spans[own]
            chunk = np.maximum(spans["chunk"], 0).astype(int)
            self.rows[name] = _Rows(self._start_ms[own], self._end_ms[own], spans["microbatch"], chunk, own)
        for name, (kind, _) in TRANSFERS.items():
            self.rows[name] = self._with_placeholders(name, self.rows[_COMPUTES[kind]])

    def _collections(self) -> _Rows:
        """All in one row, at the longest. A compute that one held up gives that time back."""
        spans, pauses = self._spans, self.of_kind(SpanKind.GC)
        if not len(pauses):
            done_ms = self._end_ms[self.of_kind(SpanKind.BACKWARD)].max()
            return _row(done_ms, done_ms)
        computes = np.flatnonzero(np.isin(spans["kind"], list(_COMPUTES)))
        length_ms = self._end_ms - self._start_ms
        for pause in pauses[np.argsort(spans["host_ms"][pauses])]:
            start_ms = self._start_ms[pause]
            since_ms = spans["host_start_ms"][pause] - spans["host_start_ms"][computes]
            for held in computes[(since_ms >= 0) & (since_ms < spans["host_ms"][computes])]:
                alike = (spans["kind"] == spans["kind"][held]) & (spans["chunk"] == spans["chunk"][held])
                # A device with a backlog works on while the host pauses.
                excess_ms = self._end_ms[held] - self._start_ms[held] - length_ms[alike].min()
                self._end_ms[held] -= np.clip(excess_ms, 0, spans["host_ms"][pause])
                start_ms = self._end_ms[held]
        return _row(start_ms, start_ms + float(spans["host_ms"][pauses].sum()))

    def _transfers(self, name: str) -> _Rows:
        kind, goes = self._spans["kind"], (self._spans["flags"] & OPTYPES[name][1]) > 0
        posted, waits = (
            np.flatnonzero(goes & (kind == SpanKind.P2P)),
            np.flatnonzero(goes & (kind == SpanKind.P2P_WAIT)),
        )
        waited = look_up(self._spans["detail"][waits], waits, np.arange(len(posted)))
        overlapped = ((self._spans["flags"][posted] & LAUNCH_ONLY) > 0) & (waited >= 0)
        end_ms = self._end_ms[np.where(overlapped, waited, posted)]
        return _Rows(self._start_ms[posted], end_ms, span=posted, wait=np.where(overlapped, waited, -1))

    def _with_placeholders(self, name: str, computes: _Rows) -> _Rows:
        """With interleaving the format pairs transfers with computes by count, at the model's ends too."""
        transfers = self._transfers(name)
        real = has_peer(name, self.place, np.asarray(computes.chunk), self._chunks)
        if self._chunks == 1 or real.sum() != len(transfers.start_ms):
            return transfers
        sends = name.endswith("send")
        start_ms = (computes.end_ms if sends else computes.start_ms).copy()
        start_ms[real] = transfers.start_ms
        start_ms = np.maximum.accumulate(start_ms) if sends else np.minimum.accumulate(start_ms[::-1])[::-1]
        start_ms[real] = transfers.start_ms
        end_ms = start_ms.copy()
        end_ms[real] = transfers.end_ms
        span, wait = np.full((2, len(real)), -1)
        span[real], wait[real] = transfers.span, transfers.wait
        return _Rows(start_ms, end_ms, span=span, wait=wait)

    def add_syncs(self, replicated: bool) -> None:
        done_ms = self.rows["backward-compute"].end_ms.max()
        shared, embedding = self.of_kind(SpanKind.SHARED_GRAD_SYNC), self._named(EMBEDDING)
        parts = {"grads-reduce-scatter": self.of_kind(SpanKind.GRAD_SYNC)} if replicated else {}
        parts["layernorm-grads-all-reduce"] = np.setdiff1d(shared, embedding)
        if self.place.stage in (0, self.place.stages - 1):
            parts[EMBEDDING] = embedding
        for name, own in parts.items():
            self.rows[name] = self._joined(own, done_ms, chunk=0 if name == "grads-reduce-scatter" else -1)
            done_ms = self.rows[name].end_ms[0]
        self.rows["optimizer"] = self._joined(self.of_kind(SpanKind.OPTIMIZER), done_ms)

    def split_optimizer(self, last_arrival_ms: float, gathers: bool) -> None:
        """Ranks meet for the gradient norm, so all up to there, waiting included, counts as clipping."""
        start_ms, end_ms = self.rows["optimizer"].start_ms[0], self.rows["optimizer"].end_ms[0]
        if gathers:
            gather = self.rows[GATHER] = self._joined(self.of_kind(SpanKind.PARAM_GATHER), end_ms, chunk=0)
            if start_ms <= gather.start_ms[0] < end_ms:
                end_ms = max(start_ms, end_ms - (gather.end_ms[0] - gather.start_ms[0]))
        # A chained optimizer clips outside any timer.
        marks_ms = [
            *self._end_ms[self._named(CLIP)],
            *self._start_ms[self._named(OPTIMIZER_UPDATE)],
            last_arrival_ms if last_arrival_ms < end_ms else start_ms,
        ]
        met_ms = np.clip(marks_ms[0], start_ms, end_ms)
        self.rows[CLIP] = _row(start_ms, met_ms)
        self.rows["optimizer"] = _row(met_ms, end_ms, span=self.rows["optimizer"].span)

    def _named(self, name: str) -> Array:
        codes = [code for code, each in enumerate(self._names) if each == name]
        return np.flatnonzero(np.isin(self._spans["name"], codes))

    def _joined(self, own: Array, otherwise_ms: float, chunk: int = -1) -> _Rows:
        start_ms = self._start_ms[own].min() if len(own) else otherwise_ms
        length_ms = (self._end_ms[own] - self._start_ms[own]).sum()
        return _row(start_ms, start_ms + length_ms, chunk, span=own[0] if len(own) else -1)


class StepRows:
    """Converts a run's steps, for one rank of each TP and CP group."""

    def __init__(self, run: StepTable) -> None:
        groups: dict[tuple[int, int], int] = {}
        for column, place in sorted(enumerate(run.ranks), key=lambda e: (e[1].cp_rank, e[1].tp_rank)):
            groups.setdefault((place.dp_rank, place.stage), column)
        self.columns = sorted(groups.values())
        self._run, self._chunks = run, run.chunks
        self._group_of = group_ids(rank_attribute(run, "dp_rank"), rank_attribute(run, "stage"))
        # Without replicas nothing is exchanged, and the format has no such rows.
        self._replicated = run.ranks[0].dp_size * run.ranks[0].cp_size > 1
        self._gathers = self._replicated and bool((run.table["param_gather_ms"] > 0).any())

    def table(self, timeline: Timeline) -> TraceTable | None:
        """None if a rank lacks span detail, or whole microbatches with their numbers and chunks."""
        bounds = [np.searchsorted(timeline.column, [column, column + 1]) for column in self.columns]
        if any(first == end for first, end in bounds):
            return None
        ranks = [_RankStep(timeline, slice(first, end), self._chunks) for first, end in bounds]
        if not all(rank.is_complete() for rank in ranks):
            return None
        for rank in ranks:
            rank.add_pipeline()
            rank.add_syncs(self._replicated)
        last_arrival_ms = max(rank.rows["optimizer"].start_ms[0] for rank in ranks)
        for rank in ranks:
            rank.split_optimizer(last_arrival_ms, self._gathers)
        _meet_at_embeddings(ranks)
        if self._gathers:
            _open_with_gathers(ranks)
        return self._as_table(timeline, ranks)

    def _as_table(self, timeline: Timeline, ranks: list[_RankStep]) -> TraceTable:
        parts = [(rank, name, rows) for rank in ranks for name, rows in rank.rows.items()]
        counts = [len(rows.start_ms) for _, _, rows in parts]

        def gathered(field: str) -> Array:
            values = (getattr(rows, field) for _, _, rows in parts)
            return np.concatenate([np.full(count, value) for count, value in zip(counts, values)])

        optype = np.repeat([_NAMES.index(name) for _, name, _ in parts], counts)
        facts = [(r.place.rank, r.place.dp_rank, r.place.stage, r.column, r.first_span) for r, _, _ in parts]
        rank, dp_rank, stage, column, first_span = np.repeat(facts, counts, axis=0).T
        start_ms, chunk, microbatch = gathered("start_ms"), gathered("chunk"), gathered("microbatch")
        span, wait = (np.where(own >= 0, first_span + own, -1) for own in map(gathered, ("span", "wait")))
        row = int(np.searchsorted(self._run.steps, timeline.step))
        once_for_each_rank = np.where(optype == _NAMES.index("optimizer"), column, -1)
        return TraceTable(
            _NAMES,
            optype,
            rank,
            dp_rank,
            stage,
            step=np.full(len(rank), timeline.step),
            seq_id=np.concatenate([np.arange(count) for count in counts]),
            mb_id=microbatch,
            mc=chunk,
            gmc=np.where(microbatch >= 0, chunk * ranks[0].place.stages + stage, -1),
            start_ms=start_ms - start_ms.min(),
            duration_ms=np.maximum(gathered("end_ms") - start_ms, 0),
            extra={
                **operation_columns(timeline, self._group_of, span, wait, start_ms.min()),
                **figure_columns(self._run, row, self._group_of, once_for_each_rank),
            },
        )


def _meet_at_embeddings(ranks: list[_RankStep]) -> None:
    """The format has both ends of a pipeline meet there. Untied, they meet just after, in the clipping."""
    ends = [rank for rank in ranks if EMBEDDING in rank.rows]
    met_ms: dict[int, float] = {}
    for rank in ends:
        arrived_ms = rank.rows[EMBEDDING].start_ms[0]
        met_ms[rank.place.dp_rank] = max(arrived_ms, met_ms.get(rank.place.dp_rank, arrived_ms))
    for rank in ends:
        embedding, clip, at_ms = rank.rows[EMBEDDING], rank.rows[CLIP], met_ms[rank.place.dp_rank]
        if embedding.end_ms[0] < at_ms <= clip.end_ms[0]:
            embedding.end_ms[0], clip.start_ms[0] = at_ms, max(at_ms, clip.start_ms[0])


def _open_with_gathers(ranks: list[_RankStep]) -> None:
    """Megatron ends a step with the gather, and the format begins one with it. All move by the same time."""
    shift_ms = max(
        rank.rows[GATHER].end_ms[0] - min(rows.start_ms.min(initial=np.inf) for rows in rank.rows.values())
        for rank in ranks
    )
    for rank in ranks:
        rank.rows[GATHER].start_ms -= shift_ms
        rank.rows[GATHER].end_ms -= shift_ms
