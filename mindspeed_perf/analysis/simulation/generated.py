"""One pipeline's step, generated from a schedule, for the engine that replays recorded steps."""

from __future__ import annotations

import functools
from collections import Counter
from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.simulation.engine import EventGraph
from mindspeed_perf.analysis.simulation.exchanges import play
from mindspeed_perf.analysis.simulation.schedules import Action, Schedule
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.spans import RECV_NEXT, RECV_PREV, SEND_PREV, SpanKind

# A longer step repeats its steady state. Three groups of microbatches are the fewest that show it whole.
_FEWEST_GROUPS, _MOST_FORWARDS = 3, 128
# Overlapped transfers let stages run ahead of each other, so uneven chunks take longer to settle.
_SETTLING_GROUPS = 1
#: Events times variants in one run of the engine.
_MOST_TIMES = 4_000_000


class StepCosts(NamedTuple):
    """Milliseconds. Each array has a column for each variant of the step, and all variants run at once."""

    #: By position, for one microbatch.
    forward: Array
    backward: Array
    #: By position: what the step's first forward there waits for its parameters.
    parameter_wait: Array
    #: By stage: a message to or from the next one. The last stage's next is the first.
    transfer: Array
    #: By stage: before its first operation, and after its last backward.
    lead_in: Array
    gradient_sync: Array
    #: One row each: between the first and the last stage; and once all stages have their gradients.
    embedding_sync: Array
    optimizer: Array


class _Events:
    """An event's cost is a row of the `StepCosts`, one below the other."""

    def __init__(self, schedule: Schedule) -> None:
        self.stages, positions = schedule.stages, schedule.stages * schedule.chunks
        rows = np.cumsum([0, *[positions] * 3, *[self.stages] * 3, 1]).tolist()
        self.first_row = dict(zip(StepCosts._fields, rows))
        self.rows: list[int] = []
        self.later: list[int] = []
        self.earlier: list[int] = []
        self.messages: dict[tuple[int, bool, int], int] = {}

    def add(self, cost: str, row: int, after: list[int]) -> int:
        self.rows.append(self.first_row[cost] + row)
        self.wait(len(self.rows) - 1, after)
        return len(self.rows) - 1

    def wait(self, event: int, after: list[int]) -> None:
        self.later += [event] * len(after)
        self.earlier += after


class _Stage:
    def __init__(self, events: _Events, number: int) -> None:
        self.number, self._events = number, events
        #: What its next operation comes after.
        self.reached = [events.add("lead_in", number, [])]
        self.passes: list[tuple[int, Action]] = []
        self._posted: Counter[int] = Counter()

    def compute(self, action: Action) -> None:
        position, is_forward = (
            action.chunk * self._events.stages + self.number,
            action.kind is SpanKind.FORWARD,
        )
        if is_forward and action.microbatch == 0:
            self.reached = [self._events.add("parameter_wait", position, self.reached)]
        self.reached = [self._events.add("forward" if is_forward else "backward", position, self.reached)]
        self.passes.append((self.reached[0], action))

    def post(self, *directions: int) -> list[int]:
        """A transfer starts when both sides have posted it."""
        events, arrivals = self._events, []
        for direction in filter(None, directions):
            link = (self.number - bool(direction & (SEND_PREV | RECV_PREV))) % events.stages
            key = (link, not direction & (SEND_PREV | RECV_NEXT), self._posted[direction])
            self._posted[direction] += 1
            if key not in events.messages:
                events.messages[key] = events.add("transfer", link, [])
            arrivals.append(events.messages[key])
            events.wait(arrivals[-1], self.reached)
        return arrivals

    def wait(self, messages: list[int]) -> None:
        self.reached = self.reached + messages


class GeneratedStep:
    def __init__(self, schedule: Schedule, microbatches: int, overlaps_transfers: bool) -> None:
        events = _Events(schedule)
        stages = [_Stage(events, number) for number in range(schedule.stages)]
        for stage in stages:
            play(stage, schedule, microbatches, overlaps_transfers)
        synced = [events.add("gradient_sync", stage.number, stage.reached) for stage in stages]
        events.add("optimizer", 0, [*synced, events.add("embedding_sync", 0, [synced[0], synced[-1]])])
        self.microbatches, self._schedule = microbatches, schedule
        self._rows = np.array(events.rows)
        self._graph = EventGraph(len(events.rows), np.array(events.later), np.array(events.earlier))
        #: The events that end forwards and backwards, and the microbatch of each.
        self._passes = np.array([event for stage in stages for event, _ in stage.passes])
        self.pass_microbatch = np.array([action.microbatch for stage in stages for _, action in stage.passes])
        self._first_forwards = [
            event for event, action in stages[0].passes if action.kind is SpanKind.FORWARD
        ]

    def step_ms(self, costs: StepCosts, microbatches: int, pass_factors: Array | None = None) -> Array:
        """By variant. `pass_factors` lengthens single passes, by pass and variant."""
        table, block = np.concatenate(costs), max(1, _MOST_TIMES // len(self._rows))
        steps_ms = []
        for first in range(0, table.shape[1], block):
            delays = table[:, first : first + block].take(self._rows, axis=0)
            if pass_factors is not None:
                delays[self._passes] *= pass_factors[:, first : first + block]
            steps_ms.append(self._run(delays, microbatches - self.microbatches))
        return np.concatenate(steps_ms)

    def _run(self, delays: Array, more_microbatches: int) -> Array:
        if not more_microbatches:
            return self._graph.end(delays)
        # The first stage's last forwards of two full groups, which are both in the steady state.
        group = self._schedule.group_size
        forwards = group * self._schedule.chunks
        last = self.microbatches // group * forwards - 1
        times = self._graph.run(delays)
        group_ms = times[self._first_forwards[last]] - times[self._first_forwards[last - forwards]]
        return np.asarray(times[-1] + more_microbatches / group * group_ms)


def played_microbatches(schedule: Schedule, microbatches: int, overlaps_transfers: bool) -> int:
    """A long step is cut by whole groups."""
    group = schedule.group_size
    groups = max(_FEWEST_GROUPS, _MOST_FORWARDS // (group * schedule.chunks))
    groups += _SETTLING_GROUPS * overlaps_transfers
    return min(microbatches, groups * group + microbatches % group)


def generated_step(schedule: Schedule, microbatches: int, overlaps_transfers: bool) -> GeneratedStep:
    """It may have fewer microbatches. Its `step_ms` adds the others at the pace of the steady state."""
    played = played_microbatches(schedule, microbatches, overlaps_transfers)
    return _kept_step(schedule, played, overlaps_transfers)


_kept_step = functools.lru_cache(maxsize=32)(GeneratedStep)
