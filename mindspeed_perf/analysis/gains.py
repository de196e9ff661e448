"""What a fix would gain, by replaying the steps in which its cause was at work."""

from __future__ import annotations

from contextlib import suppress
from typing import Callable, Iterator, NamedTuple, Sequence, Tuple, Union

import numpy as np

from mindspeed_perf.analysis.episodes import Episode
from mindspeed_perf.analysis.numbers import largest, mean, median, ratio
from mindspeed_perf.analysis.simulation.engine import Unreplayable
from mindspeed_perf.analysis.simulation.replay import graph_of
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.summary import step_times_ms
from mindspeed_perf.analysis.timeline import rows_with_spans
from mindspeed_perf.schema.spans import SpanKind, Trait

#: Gives some events of a graph, and by event and step the milliseconds that they would save. The graph may
#: hold any of the analysed steps; those outside the fix's episode are left as they are.
Fix = Callable[[StepGraph], Tuple[Union[Array, slice], Array]]
Fixes = Sequence[Tuple[Fix, Episode]]
_COMPUTE = SpanKind.having(Trait.COMPUTE)
_ENOUGH_STEPS = 10
_MOST_BATCH_SIZES = 4


class Gain(NamedTuple):
    """Shares of the time from an episode's first step to its last."""

    overall: float
    #: In its latest steps, which differs for a drift.
    latest: float


class Replays:
    """Builds and keeps the graphs that episodes need, since the main graph may hold few of their steps."""

    def __init__(self, run: StepTable, graph: StepGraph | None) -> None:
        """`graph` samples all the analysed steps."""
        self._run, self._graph = run, graph
        self._by_rows: dict[bytes, StepGraph | None] = {}

    def graph_for(self, rows: Array) -> StepGraph | None:
        """One that holds enough of those rows. None if none of them can be replayed."""
        if self._graph is None:
            return None
        held = np.isin(self._graph.rows, rows).sum()
        if held >= min(len(rows), len(self._graph.rows), _ENOUGH_STEPS) or self._run.trace is not None:
            return self._graph if held else None
        return self.graph_of_only(rows)

    def graph_of_only(self, rows: Array) -> StepGraph | None:
        """Of a few of those rows, and no others."""
        key = rows.tobytes()
        if key not in self._by_rows and self._graph is not None:
            replayable = rows if self._run.trace is not None else rows_with_spans(self._run, rows)
            self._by_rows[key] = None
            with suppress(Unreplayable):
                self._by_rows[key] = graph_of(self._run, replayable, _ENOUGH_STEPS)
        return self._by_rows.get(key)

    def gain(self, fix: Fix, episode: Episode, after: Fixes = ()) -> Gain | None:
        """Of one fix alone, or once those in `after` are made. None if the episode has no replay."""
        shares, weights_ms, latest = [], [], 0.0
        for rows in by_batch_size(self._run, episode.rows):
            if (graph := self.graph_for(rows)) is None:
                continue
            before_ms = graph.step_ms(fixed_delays(graph, after)) if after else graph.baseline_ms
            saved_ms = before_ms - graph.step_ms(fixed_delays(graph, [*after, (fix, episode)]))
            # With the time that the replay does not explain.
            step_ms = before_ms + np.maximum(graph.measured_ms - graph.baseline_ms, 0)
            active = np.flatnonzero(np.isin(graph.rows, rows))
            recent = active[-max(3, len(active) // 4) :] if episode.is_lasting else active
            share, latest = (
                np.nan_to_num(saved_ms[each].sum() / step_ms[each].sum()) for each in (active, recent)
            )
            shares.append(share)
            weights_ms.append(len(rows) * max(step_ms[active].mean(), 1e-9))
        if not shares:
            return None
        overall = np.average(shares, weights=weights_ms)
        return Gain(float(overall * episode.time_share), float(latest * episode.time_share))


def by_batch_size(run: StepTable, rows: Array) -> list[Array]:
    """Steps with another number of microbatches need another graph. Of a long ramp, a few stand for all."""
    microbatches = np.nan_to_num(largest(run.table["microbatches"][rows], axis=1))
    parts = [rows[microbatches == count] for count in np.unique(microbatches)]
    parts.sort(key=lambda own: own[-1])
    joined = np.array_split(np.arange(len(parts)), min(len(parts), _MOST_BATCH_SIZES) or 1)
    return [np.sort(np.concatenate([parts[index] for index in some])) for some in joined if len(some)]


def share_in_steps(run: StepTable, rows: Array) -> float:
    """Of the time from the first of those steps to the last. The rest is in checkpoints and evaluations."""
    first, last = run.steps[rows[[0, -1]]].tolist()
    logs = [run.launches[index].typical_log for index in np.unique(run.launch_of[rows])]
    saves = [event for log in logs for event in log.events if event.type == "checkpoint"]
    saves_ms = sum(event.elapsed_ms or 0.0 for event in saves if first <= (event.step or 0) < last)
    evaluation_ms = np.nan_to_num(mean(median(run.table["evaluate_ms"][rows[:-1]], axis=1)))
    if run.coverage.totals is not None:  # A sample would miss them, or give them too much weight.
        evaluation_ms = sum(log.evaluation_ms for log in logs) / sum(log.step_count for log in logs)
    step_ms = mean(step_times_ms(run, rows))
    share = ratio(step_ms, step_ms + evaluation_ms + saves_ms / (last - first + 1))
    return share if 0 < share <= 1 else 1.0


def fixed_delays(graph: StepGraph, fixes: Fixes) -> Array:
    """The graph's delays with each fix made in the steps of its episode."""
    delays = graph.baseline.copy()
    for events, saved_ms in _savings(graph, fixes, graph.compute[1].copy()):
        delays[events] = np.maximum(delays[events] - saved_ms, 0)
    return delays


def work_after(graph: StepGraph, fixes: Fixes) -> Array:
    """The times of `graph.compute`, less what those fixes take out of them."""
    left_ms = graph.compute[1].copy()
    for _ in _savings(graph, fixes, left_ms):
        pass
    return np.maximum(left_ms, 1e-6, out=left_ms)


def _savings(graph: StepGraph, fixes: Fixes, left_ms: Array) -> Iterator[tuple[Array | slice, Array]]:
    """Each fix's events and what they save. It takes the savings in compute out of `left_ms`."""
    computes, work_ms = graph.compute
    for fix, episode in fixes:
        if not (is_active := np.isin(graph.rows, episode.rows)).any():
            continue
        events, saved_ms = fix(graph)
        saved_ms = np.nan_to_num(saved_ms) * is_active
        if isinstance(events, np.ndarray) and np.isin(graph.kind[events], _COMPUTE).all():
            # Slow devices, long microbatches and heavy stages multiply each other.
            own = np.searchsorted(computes, events)
            saved_ms = saved_ms * left_ms[own] / np.maximum(work_ms[own], 1e-6)
            left_ms[own] -= saved_ms
        yield events, saved_ms
