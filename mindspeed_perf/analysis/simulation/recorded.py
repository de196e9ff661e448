"""Builds the replay from our own spans. Each rank does one thing at a time, in the recorded order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator

import numpy as np

from mindspeed_perf.analysis.groups import group_ids, over_groups
from mindspeed_perf.analysis.job_facts import compute_groups, rank_attribute, schedule_of
from mindspeed_perf.analysis.numbers import median, sample_evenly
from mindspeed_perf.analysis.progress import Work, tracked
from mindspeed_perf.analysis.simulation.graph import Obstacle, Unreplayable
from mindspeed_perf.analysis.simulation.model import GAP, Builder, Links, StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.timeline import (
    Messages,
    Timeline,
    load_timeline,
    match_messages,
    ordinals,
    rows_with_spans,
)
from mindspeed_perf.schema.spans import FUSED, SpanKind

_OPERATIONS = (
    *(SpanKind.FORWARD, SpanKind.BACKWARD, SpanKind.OPTIMIZER),
    *(SpanKind.P2P, SpanKind.P2P_WAIT, SpanKind.GRAD_SYNC, SpanKind.SHARED_GRAD_SYNC, SpanKind.PARAM_GATHER),
)
_PAUSES = {
    "data": SpanKind.DATA,
    "gc": SpanKind.GC,
    "cleaning": SpanKind.CLEANING,
    "param": SpanKind.PARAM_WAIT,
}
_SPAN_BUDGET = 4_000_000
_FEWEST_STEPS, _MOST_STEPS = 6, 64
# What clocks, and a collective's members, may differ by.
_SLACK_MS = 0.3
_MOST_UNWAITED_LEAD = 0.1
# A wait on a transfer that is already over takes far less than this.
_BLOCKED_MS = 0.2


@dataclass
class _Step:
    row: int
    #: By operation.
    spans: Array
    column: Array
    start: Array
    end: Array
    loss_start: Array
    #: For each kind of pause: the time inside each operation, and in the gap before it.
    pauses: dict[str, tuple[Array, Array]]

    @property
    def shape(self) -> bytes:
        parts = (
            self.column,
            self.spans["kind"],
            self.spans["chunk"],
            self.spans["flags"],
            np.isnan(self.loss_start),
        )
        return b"".join(part.tobytes() for part in parts)


def build(run: StepTable, rows: Array) -> StepGraph:
    if schedule_of(run) is None:
        raise Unreplayable(Obstacle.UNKNOWN_SCHEDULE, run.schedule)
    steps = _sample(run, rows)
    spans, column = steps[0].spans, steps[0].column
    kind, stage = spans["kind"].astype(int), rank_attribute(run, "stage")[column]
    if (spans["flags"] & FUSED).any():
        raise Unreplayable(Obstacle.FUSED)
    start, end, loss_start = (
        np.stack([getattr(step, name) for step in steps], 1) for name in ("start", "end", "loss_start")
    )
    sampled = np.array([step.row for step in steps])
    step_ms = run.table["step_ms"][sampled]

    builder = Builder(len(steps))
    starts = builder.add(start, kind=GAP, column=column)
    messages = match_messages(run.ranks, spans, column)
    # A wait for a message whose sender has no record keeps its measured length.
    explained = np.isin(kind, (SpanKind.P2P, SpanKind.P2P_WAIT))
    sort = np.where(kind == SpanKind.SHARED_GRAD_SYNC, 64 + ordinals(group_ids(column, kind)), kind)
    labels = {"column": column, "chunk": spans["chunk"], "microbatch": spans["microbatch"]}

    # Many scripts sum the loss over the replicas in every microbatch. That splits the forward in two.
    losses = np.flatnonzero(~np.isnan(loss_start[:, 0]))
    loss_groups = _groups(run, column, kind, losses, ("stage", "tp_rank"))
    if not _end_together(loss_groups, loss_start[losses], end[losses]):
        losses = losses[:0]
    end_kind = kind.copy()
    end_kind[losses] = sort[losses] = SpanKind.LOSS
    ends = builder.add(
        end, kind=end_kind, sort=sort, is_transfer=explained | (end_kind > SpanKind.BACKWARD), **labels
    )
    work = ends.copy()
    labels = {name: values[losses] for name, values in labels.items()}
    work[losses] = builder.add(loss_start[losses], kind=SpanKind.FORWARD, sort=SpanKind.FORWARD, **labels)
    builder.wait(work, starts)
    if len(losses):
        builder.join(loss_groups, work[losses], ends[losses])

    # The ranks of a TP, CP or EP group compute in step: one that comes early waits inside its span.
    computes = np.flatnonzero(kind <= SpanKind.BACKWARD)
    partners = group_ids(compute_groups(run)[column[computes]], ordinals(column[computes]))
    if _end_together(partners, start[computes], end[computes]):
        builder.join(partners, starts[computes], work[computes])

    is_first = np.diff(column, prepend=-1) != 0
    builder.wait(starts[~is_first], ends[np.flatnonzero(~is_first) - 1])
    for members, groups in _collectives(run, column, kind, stage, spans["name"], steps[0].row, start, end):
        builder.join(groups, starts[members], ends[members])
    links = _add_messages(builder, messages, column, starts, ends, start, end)

    model = builder.build(sampled, np.asarray(median(step_ms, axis=1)), links)
    # Steps follow each other, so what a rank does after its last operation comes before its first.
    is_last = np.roll(is_first, -1)
    outside_ms = step_ms[:, column[is_first]].T - (end[is_last] - start[is_first])
    model.delays[starts[is_first]] = np.maximum(np.nan_to_num(outside_ms), 0)
    _place_pauses(model, steps, starts, work, computes, partners)
    return model


def _sample(run: StepTable, rows: Array) -> list[_Step]:
    plain = rows[~((run.table["evaluate_ms"][rows] + run.table["checkpoint_ms"][rows]) > 0).any(axis=1)]
    rows = rows_with_spans(run, plain if len(plain) else rows)
    if not len(rows):
        raise Unreplayable(Obstacle.NO_SPANS)
    spans_per_step = max(1.0, float(np.nansum(run.table["span_count"][rows[-1]])))
    rows = sample_evenly(rows, int(np.clip(_SPAN_BUDGET / spans_per_step, _FEWEST_STEPS, _MOST_STEPS)))
    alike: dict[bytes, list[_Step]] = {}
    for row in tracked(rows.tolist(), Work.LOADING_STEPS):
        timeline = load_timeline(run, row)
        step = None if timeline is None else _operations(timeline, row)
        if step is not None:
            alike.setdefault(step.shape, []).append(step)
    if not alike:
        raise Unreplayable(Obstacle.NO_DEVICE_TIMES)
    # During a ramp-up steps differ in shape. The commonest counts, and among equals the latest.
    return max(alike.values(), key=lambda steps: (len(steps), steps[-1].row))


def _operations(timeline: Timeline, row: int) -> _Step | None:
    spans, column = timeline.spans, timeline.column
    chosen = np.flatnonzero(np.isin(spans["kind"], _OPERATIONS))
    # A parameter gather inside the optimizer is part of the optimizer.
    after = np.roll(chosen, -1)
    inside = (column[chosen] == column[after]) & (timeline.start_ms[after] < timeline.end_ms[chosen] - 1e-3)
    chosen = chosen[~((spans["kind"][chosen] == SpanKind.PARAM_GATHER) & inside & (after > chosen))]
    if not (spans["kind"][chosen] == SpanKind.FORWARD).any() or timeline.on_host[chosen].any():
        return None

    def owners(kind: int) -> tuple[Array, Array, Array]:
        """The spans of a kind, the operation that ended next after each, and whether it lay inside that."""
        inner = np.flatnonzero((spans["kind"] == kind) & np.isin(column, column[chosen]))
        owner = np.minimum(np.searchsorted(chosen, inner), len(chosen) - 1)
        trailing = (column[chosen[owner]] != column[inner]) | (chosen[owner] < inner)
        owner = np.where(trailing, np.searchsorted(column[chosen], column[inner]), owner)
        return (
            inner,
            owner,
            ~trailing & (spans["host_start_ms"][inner] >= spans["host_start_ms"][chosen[owner]]),
        )

    pauses = {}
    for name, kind in _PAUSES.items():
        inner, owner, within = owners(kind)
        length = timeline.end_ms[inner] - timeline.start_ms[inner]
        pauses[name] = (
            np.bincount(owner, length * within, len(chosen)).astype(np.float32),
            np.bincount(owner, length * ~within, len(chosen)).astype(np.float32),
        )
    loss_start = np.full(len(chosen), np.nan)
    inner, owner, within = owners(SpanKind.LOSS)
    within &= (spans["kind"][chosen[owner]] == SpanKind.FORWARD) & ~timeline.on_host[inner]
    loss_start[owner[within]] = timeline.start_ms[inner[within]]
    start, end = timeline.start_ms[chosen], timeline.end_ms[chosen]
    return _Step(row, spans[chosen], column[chosen], start, end, loss_start, pauses)


def _groups(run: StepTable, column: Array, kind: Array, members: Array, shared: tuple[str, ...]) -> Array:
    """Groups the nth operation of a kind across the ranks that agree in the `shared` attributes."""
    nth = ordinals(group_ids(column[members], kind[members]))
    return group_ids(nth, *(rank_attribute(run, name)[column[members]] for name in shared))


def _end_together(groups: Array, start: Array, end: Array) -> bool:
    """Whether these behave as collectives. That depends on flags and scripts, so it is read off the times."""
    company = np.bincount(groups)[groups] > 1 if len(groups) else np.zeros(0, dtype=bool)
    if not company.any():
        return False
    last_start = over_groups(np.maximum, groups, start)
    early_ms, lead_ms = (np.maximum(last_start - times, 0)[company] for times in (end, start))
    # An overlapped sync is launched before its span, so it can end a little before the last rank's begins.
    sat_out_their_lead = early_ms.sum() < _MOST_UNWAITED_LEAD * lead_ms.sum()
    return bool((early_ms > _SLACK_MS).mean() < 0.03 or sat_out_their_lead)


def _collectives(
    run: StepTable, column: Array, kind: Array, stage: Array, name: Array, row: int, start: Array, end: Array
) -> Iterator[tuple[Array, Array]]:
    logs = run.launches[run.launch_of[row]].logs
    tied = np.zeros(len(kind), dtype=bool)
    for index in np.flatnonzero(
        (kind == SpanKind.SHARED_GRAD_SYNC) & np.isin(stage, (0, run.ranks[0].stages - 1))
    ):
        names = logs[run.ranks[column[index]].rank].names
        tied[index] = name[index] < len(names) and names[name[index]].startswith("embedding")
    lane = ("dp_rank", "tp_rank", "cp_rank")
    # For each, the groups that it may span, the widest first.
    candidates = (
        (kind == SpanKind.GRAD_SYNC, [("stage", "tp_rank")]),
        (kind == SpanKind.PARAM_GATHER, [("stage", "tp_rank")]),
        (tied, [lane]),
        (kind == SpanKind.OPTIMIZER, [(), ("dp_rank", "cp_rank"), ("stage", "tp_rank")]),
    )
    for chosen, choices in candidates:
        members = np.flatnonzero(chosen)
        for shared in choices:
            groups = _groups(run, column, kind, members, shared)
            if _end_together(groups, start[members], end[members]):
                yield members, groups
                break


def _add_messages(
    builder: Builder, messages: Messages, column: Array, starts: Array, ends: Array, start: Array, end: Array
) -> Links:
    """A transfer starts when both sides have posted it; before that, a rank only waits for its peer."""
    sent, posted = messages.send_posted, messages.recv_posted
    ready = np.maximum(start[sent], start[posted])
    sides = [messages.recv_done, messages.send_done]
    # Where the library buffers sends, a sender does not wait for its receiver.
    waits = messages.send_done >= 0
    if waits.any() and (end[messages.send_done] < ready - _SLACK_MS)[waits].mean() > 0.03:
        sides.pop()
    bound, seen = np.full(ready.shape, np.inf), np.zeros(ready.shape, dtype=bool)
    overs = [np.where((done >= 0)[:, None], end[done] - ready, np.inf) for done in sides]
    timed = np.minimum.reduce(overs)
    quick_ms = 2 * np.percentile(timed[np.isfinite(timed)], 25) + _SLACK_MS if np.isfinite(timed).any() else 0
    together = (np.abs(overs[0] - overs[-1]) <= _SLACK_MS) & (len(sides) == 2)
    # An operation with several messages shows only how long its last took. The likeliest is one posted
    # just before the operation ended, then one whose two sides ended together, then the one posted last.
    likelihoods = [ready + (2 * (over <= quick_ms) + together) * (np.ptp(start) + 1) for over in overs]
    likeliest = np.full(start.shape, -np.inf)
    for done, likelihood in zip(sides, likelihoods):
        np.maximum.at(likeliest, done[done >= 0], likelihood[done >= 0])
    for done, over, likelihood in zip(sides, overs, likelihoods):
        blocked = (start[done] <= ready) | (end[done] - start[done] > _BLOCKED_MS)
        seen = np.where(over < bound, blocked & (likelihood >= likeliest[done]), seen)
        bound = np.minimum(bound, over)
    bound = np.maximum(bound, 0)
    sender, receiver = column[sent], column[posted]
    usual = np.full(len(sent), float(np.median(bound[seen])) if seen.any() else 0.0)
    pairs = group_ids(sender, receiver)
    for members in np.split(np.argsort(pairs, kind="stable"), np.cumsum(np.bincount(pairs))[:-1]):
        if seen[members].any():
            usual[members] = np.median(bound[members][seen[members]])
    transfer = np.where(seen, bound, np.minimum(bound, usual[:, None]))
    arrivals = builder.add(
        ready + transfer, kind=SpanKind.P2P, sort=32 + messages.forward, is_transfer=True, column=sender
    )
    builder.wait(arrivals, starts[sent])
    builder.wait(arrivals, starts[posted])
    for done in sides:
        builder.wait(ends[done[done >= 0]], arrivals[done >= 0])
    return Links(arrivals, sender, receiver, seen)


def _place_pauses(
    model: StepGraph, steps: list[_Step], starts: Array, work: Array, computes: Array, partners: Array
) -> None:
    spans, column = steps[0].spans, steps[0].column
    twins = group_ids(column, spans["kind"], spans["chunk"])
    for name in _PAUSES:
        within, before = (np.stack([step.pauses[name][side] for step in steps], 1) for side in (0, 1))
        if not (within.any() or before.any()):
            continue
        # Coupled ranks sit out each other's pauses, inside their compute spans.
        within[computes] = over_groups(np.maximum, partners, within[computes])
        room = model.delays[work]
        if name in ("gc", "cleaning"):
            # Timed on the host: the device lost only what the operation took beyond its undisturbed twins.
            calm = (within == 0).astype(float)
            total, count = (over_groups(np.add, twins, values.sum(axis=1)) for values in (room * calm, calm))
            room = np.maximum(room - (total / np.maximum(count, 1))[:, None], 0)
        pause = model.pauses[_PAUSES[name]] = np.zeros_like(model.delays)
        pause[work], pause[starts] = np.minimum(within, room), np.minimum(before, model.delays[starts])
