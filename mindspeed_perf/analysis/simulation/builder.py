"""Turns operations into a step graph: a start and an end for each, and an arrival for each message."""

from __future__ import annotations

from typing import Any

import numpy as np

from mindspeed_perf.analysis.groups import group_ids
from mindspeed_perf.analysis.recorded_step import HOST_STALL
from mindspeed_perf.analysis.simulation.engine import EventGraph
from mindspeed_perf.analysis.simulation.operations import Operations
from mindspeed_perf.analysis.simulation.step_graph import GAP, MEETING, Links, StepGraph
from mindspeed_perf.analysis.simulation.transfers import time_transfers
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.spans import SpanKind, Trait

#: What is kept about each event, with the value for an event that has none.
_LABELS: dict[str, Any] = {
    **dict.fromkeys(("kind", "type", "column", "chunk", "microbatch"), -1),
    "is_transfer": False,
}
# A gap of this share of the step is no longer the schedule's own code.
_STALL_SHARE = 0.01


class _Events:
    def __init__(self) -> None:
        self.count = 0
        self.times: list[Array] = []
        self.labels: dict[str, list[Array]] = {name: [] for name in _LABELS}
        self.later: list[Array] = []
        self.earlier: list[Array] = []

    def add(self, times: Array, **labels: Any) -> Array:
        """Events with their measured times; returns their numbers."""
        self.times.append(times)
        for name, parts in self.labels.items():
            parts.append(np.broadcast_to(labels.get(name, _LABELS[name]), len(times)))
        self.count += len(times)
        return np.arange(self.count - len(times), self.count)

    def wait(self, later: Array, earlier: Array) -> None:
        self.later.append(later)
        self.earlier.append(earlier)


def build_graph(operations: Operations) -> StepGraph:
    events = _Events()
    starts = events.add(operations.start_ms, kind=GAP, column=operations.column)
    ends = events.add(operations.end_ms, **{name: getattr(operations, name) for name in _LABELS})
    events.wait(ends, starts)
    events.wait(starts[operations.order.later], ends[operations.order.earlier])
    for members, groups in operations.collectives:
        as_soon_as_possible = np.full((groups.max(initial=-1) + 1, len(operations.rows)), -np.inf)
        meetings = events.add(as_soon_as_possible, kind=MEETING)[groups]
        events.wait(meetings, starts[members])
        events.wait(ends[members], meetings)
    links = _add_messages(events, operations, starts, ends)

    graph = EventGraph(events.count, np.concatenate(events.later), np.concatenate(events.earlier))
    delays = graph.delays(np.concatenate(events.times))
    if operations.lead_in is None:
        delays[: len(starts)] = 0
    else:
        delays[starts[operations.lead_in.first_operations]] = operations.lead_in.ms
    return StepGraph(
        graph,
        operations.rows,
        operations.measured_ms,
        **{name: np.concatenate(parts) for name, parts in events.labels.items()},
        delays=delays,
        pauses=_pauses(operations, delays, starts, ends),
        links=links,
    )


def _add_messages(events: _Events, operations: Operations, starts: Array, ends: Array) -> Links:
    """A transfer starts when both sides have posted it; before that, a rank only waits for its peer."""
    messages = operations.messages
    transfers = time_transfers(messages, operations.column, operations.start_ms, operations.end_ms)
    sender, receiver = operations.column[messages.send_posted], operations.column[messages.recv_posted]
    type_by_direction = operations.type.max() + 1 + messages.forward
    arrivals = events.add(
        transfers.arrival_ms, kind=SpanKind.P2P, type=type_by_direction, is_transfer=True, column=sender
    )
    events.wait(arrivals, starts[messages.send_posted])
    events.wait(arrivals, starts[messages.recv_posted])
    for done in transfers.waiting:
        events.wait(ends[done[done >= 0]], arrivals[done >= 0])
    return Links(arrivals, sender, receiver, transfers.seen)


def _pauses(operations: Operations, delays: Array, starts: Array, ends: Array) -> dict[SpanKind, Array]:
    pauses = {}
    for kind, pause in operations.pauses.items():
        # By operation and step. Few operations have a pause, so only those are looked at.
        inside, before = _nonzero(pause.inside_ms), _nonzero(pause.before_ms)
        at_ends, at_starts = (ends[inside[0]], inside[1]), (starts[before[0]], before[1])
        most_ms = delays[at_ends]
        if Trait.HOST_ONLY in kind.traits and len(most_ms):
            # The device lost only what the operation took beyond the same operations without a pause.
            calm_ms = _calm_ms(operations, delays.take(ends, axis=0), pause.inside_ms == 0)
            most_ms = np.maximum(most_ms - calm_ms[inside[0]], 0)
        pauses[kind] = np.zeros(delays.shape, delays.dtype)
        pauses[kind][at_ends] = np.minimum(pause.inside_ms[inside], most_ms)
        pauses[kind][at_starts] = np.minimum(pause.before_ms[before], delays[at_starts])
    if operations.lead_in is not None:
        # The starts are the first events.
        gap, step = _nonzero(delays[: len(starts)] > _STALL_SHARE * np.median(operations.measured_ms))
        if len(gap):
            stalled_ms = delays[gap, step] - sum(paused_ms[gap, step] for paused_ms in pauses.values())
            pauses[HOST_STALL] = np.zeros(delays.shape, delays.dtype)
            pauses[HOST_STALL][gap, step] = np.maximum(stalled_ms, 0)
    return pauses


def _nonzero(values: Array) -> tuple[Array, Array]:
    """Twice as quick as `np.nonzero` in two dimensions."""
    return np.divmod(np.flatnonzero(values != 0), values.shape[1])


def _calm_ms(operations: Operations, own_ms: Array, is_calm: Array) -> Array:
    """By operation: the mean time of such operations on its rank, where they had no pause."""
    alike = group_ids(operations.column, operations.kind, operations.chunk)
    # `einsum` sums short rows several times quicker than `sum`.
    total_ms = np.bincount(alike, np.einsum("ij->i", own_ms * is_calm, dtype=float))
    count = np.bincount(alike, np.einsum("ij->i", is_calm, dtype=int))
    return np.asarray((total_ms / np.maximum(count, 1))[alike])
