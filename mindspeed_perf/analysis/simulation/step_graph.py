"""A sample of steps as events that can be replayed with some of their delays changed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mindspeed_perf.analysis.numbers import ratio
from mindspeed_perf.analysis.simulation.engine import EventGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.spans import SpanKind, Trait

#: An event's `kind` where it is none of a span: an operation starts, or a collective's last member arrives.
GAP, MEETING = -1, -2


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
    """Each event happens its delay after the latest of those that it waits for."""

    events: EventGraph
    #: By step: its row in the step table, and how long it took.
    rows: Array
    measured_ms: Array
    #: By event: what its delay is spent on. See `Operations`.
    kind: Array
    type: Array
    is_transfer: Array
    column: Array
    chunk: Array
    microbatch: Array
    #: By event and step, as measured.
    delays: Array
    #: The parts of `delays` that went to each kind of pause.
    pauses: dict[SpanKind, Array]
    links: Links

    def of_steps(self, chosen: Array) -> StepGraph:
        """With only some of its steps, chosen by a mask."""
        return replace(
            self,
            rows=self.rows[chosen],
            measured_ms=self.measured_ms[chosen],
            delays=self.delays.compress(chosen, axis=1),
            pauses={kind: ms.compress(chosen, axis=1) for kind, ms in self.pauses.items()},
            links=replace(self.links, seen=self.links.seen[:, chosen]),
        )

    def step_ms(self, delays: Array) -> Array:
        return np.asarray(self.events.end(delays), dtype=float)

    @cached_property
    def baseline(self) -> Array:
        """The delays with each gap at its median over the steps.

        With the measured gaps a replay would equal the measurement by construction. This way its error
        shows how much of the time the recorded operations do not explain.
        """
        gaps, delays = np.flatnonzero(self.kind == GAP), self.delays.copy()
        paused_ms = self._paused_ms(gaps)
        unexplained_ms = np.maximum(delays.take(gaps, axis=0) - paused_ms, 0)
        # Sorting millions of short rows is quicker than `np.median` over them.
        unexplained_ms.sort(axis=1)
        low, high = (len(self.rows) - 1) // 2, len(self.rows) // 2
        median_ms = (unexplained_ms[:, low] + unexplained_ms[:, high]) / 2
        delays[gaps] = median_ms[:, None] + paused_ms
        return delays

    @cached_property
    def baseline_ms(self) -> Array:
        return self.step_ms(self.baseline)

    @cached_property
    def compute(self) -> tuple[Array, Array]:
        """The events that end forwards and backwards, and their delays without pauses."""
        events = np.flatnonzero(np.isin(self.kind, SpanKind.having(Trait.COMPUTE)))
        return events, np.maximum(self.delays.take(events, axis=0) - self._paused_ms(events), 0)

    def slowdown(self) -> float:
        """Operations as recorded, over the same with compute at its mean and transfers at their median."""
        recorded = np.where((self.kind == GAP)[:, None], 0, self.delays)
        # By type, and last for the events that have none.
        usual_ms = np.zeros(self.type.max() + 2, recorded.dtype)
        for each in np.flatnonzero(np.bincount(self.type + 1)[1:]):
            events = np.flatnonzero(self.type == each)
            average = np.median if self.is_transfer[events[0]] else np.mean
            usual_ms[each] = average(recorded.take(events, axis=0))
        # Every step is the same then, so one is replayed.
        return ratio(self.step_ms(recorded).mean(), self.step_ms(usual_ms[self.type][:, None]).mean())

    def _paused_ms(self, events: Array) -> Array | int:
        return sum(pause.take(events, axis=0) for pause in self.pauses.values())
