"""A sample of steps, ready to be replayed, and the builder that run directories and traces share."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from mindspeed_perf.analysis.simulation.graph import Graph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.spans import SpanKind, Trait

# What the delay before an event is spent on, where that is no kind of span.
GAP, NOTHING = -1, -2


@dataclass
class Links:
    """An entry for each transfer between two ranks."""

    #: The event whose delay is the transfer's own time, from the moment both ranks had posted it.
    event: Array
    sender: Array
    receiver: Array
    #: By transfer and step: someone was waiting for it, so that its time is measured and not a bound.
    seen: Array


@dataclass
class StepGraph:
    graph: Graph
    #: The run's rows that were sampled, and how long each of those steps took.
    rows: Array
    measured_ms: Array
    #: By event. `sort` tells apart the types of operation that `slowdown` levels; `column` is the rank's.
    kind: Array
    sort: Array
    is_transfer: Array
    column: Array
    chunk: Array
    microbatch: Array
    #: By event and step, as measured.
    delays: Array
    links: Links
    #: The parts of `delays` that went to "data", "gc", "cleaning" and "param" waits.
    pauses: dict[SpanKind, Array] = field(default_factory=dict)

    def paused(self) -> Array:
        return np.asarray(sum(self.pauses.values(), np.zeros_like(self.delays)))

    @cached_property
    def baseline(self) -> Array:
        """The delays with each gap at its median over the steps.

        With the measured gaps a replay would equal the measurement by construction. This way its error
        shows how much of the time the recorded operations do not explain.
        """
        gaps, delays = self.kind == GAP, self.delays.copy()
        paused = self.paused()[gaps]
        delays[gaps] = np.median(np.maximum(delays[gaps] - paused, 0), axis=1, keepdims=True) + paused
        return delays

    @cached_property
    def baseline_ms(self) -> Array:
        return self.step_ms(self.baseline)

    @cached_property
    def compute(self) -> tuple[Array, Array]:
        """The events that end forwards and backwards, and their times without pauses."""
        events = np.flatnonzero(np.isin(self.kind, SpanKind.having(Trait.COMPUTE)))
        return events, np.maximum(self.delays[events] - self.paused()[events], 0)

    def gain(self, events: Array | slice, saved_ms: Array, since_row: int = 0) -> float:
        """The share of step time that is saved if those events take that much less."""
        delays = self.baseline.copy()
        delays[events] = np.maximum(delays[events] - saved_ms, 0)
        counted = self.rows >= since_row
        before_ms = self.baseline_ms[counted].sum()
        return float(1 - self.step_ms(delays)[counted].sum() / before_ms) if before_ms > 0 else 0.0

    def step_ms(self, delays: Array) -> Array:
        return np.asarray(self.graph.run(delays).max(axis=0), dtype=float)

    def slowdown(self) -> float:
        """Operations as recorded, over the same with compute at its mean and transfers at their median."""
        recorded = np.where((self.kind == GAP)[:, None], 0, self.delays)
        ideal = recorded.copy()
        for sort in np.unique(self.sort[self.kind >= 0]):
            events = np.flatnonzero((self.sort == sort) & (self.kind >= 0))
            ideal[events] = (np.median if self.is_transfer[events[0]] else np.mean)(recorded[events])
        ideal_ms = self.step_ms(ideal).mean()
        return float(self.step_ms(recorded).mean() / ideal_ms) if ideal_ms > 0 else float("nan")


class Builder:
    _FIELDS = ("kind", "sort", "is_transfer", "column", "chunk", "microbatch")

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._size = 0
        self._times: list[Array] = []
        self._fields: dict[str, list[Array]] = {name: [] for name in self._FIELDS}
        self._edges: list[tuple[Array, Array]] = []

    def add(self, times: Array, **fields: Any) -> Array:
        """Events with their measured times; returns their numbers."""
        count = len(times)
        self._times.append(times)
        for name, parts in self._fields.items():
            parts.append(np.broadcast_to(fields.get(name, False if name == "is_transfer" else -1), count))
        self._size += count
        return np.arange(self._size - count, self._size)

    def wait(self, later: Any, earlier: Any) -> None:
        self._edges.append((np.asarray(later, dtype=int), np.asarray(earlier, dtype=int)))

    def join(self, groups: Array, starts: Array, ends: Array) -> None:
        """A collective: no member of a group ends before all have started."""
        names, group_of = np.unique(groups, return_inverse=True)
        gates = self.add(np.full((len(names), self._steps), -np.inf), kind=NOTHING)[group_of]
        self.wait(gates, starts)
        self.wait(ends, gates)

    def build(self, rows: Array, measured_ms: Array, links: Links) -> StepGraph:
        graph = Graph(self._size, *(np.concatenate(side) for side in zip(*self._edges)))
        delays = graph.delays(np.concatenate(self._times)).astype(np.float32)
        fields: dict[str, Any] = {name: np.concatenate(parts) for name, parts in self._fields.items()}
        return StepGraph(graph, rows, measured_ms, delays=delays, links=links, **fields)
