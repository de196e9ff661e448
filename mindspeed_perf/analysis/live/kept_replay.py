"""Replays for a job that is followed: a step's spans are read once, and the work for one table is bounded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Dict, Optional, Tuple

import numpy as np

from mindspeed_perf.analysis.numbers import sample_evenly
from mindspeed_perf.analysis.recorded_step import RecordedStep
from mindspeed_perf.analysis.simulation.engine import Obstacle, Unreplayable
from mindspeed_perf.analysis.simulation.recorded import MOST_STEPS, load_steps, replayable_rows, spans_in_step
from mindspeed_perf.analysis.simulation.replay import graph_of, graph_of_steps
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable

_SPAN_BUDGET, _FEWEST_STEPS, _FEWEST_LATEST = 400_000, 4, 3
#: With more spans in a step, a job gets one graph for each table, and few new steps in it.
MANY_SPANS = 50_000
_MOST_NEW_STEPS, _MOST_NEW_SPANS = 2, 300_000
#: The launch, the step and its number of spans, which grows if a rank that was behind adds its own.
_Key = Tuple[str, int, float]
_Steps = Dict[_Key, Optional[RecordedStep]]


def is_large(run: StepTable, rows: Array) -> bool:
    return bool(len(rows)) and spans_in_step(run, rows[-1]) > MANY_SPANS


@dataclass
class _OneGraph:
    """Answers every question with some of its steps."""

    graph: StepGraph | Unreplayable

    def __call__(self, run: StepTable, rows: Array, most: int | None) -> StepGraph:
        if isinstance(self.graph, Unreplayable):
            raise self.graph
        held = np.isin(self.graph.rows, rows)
        if not held.any():
            raise Unreplayable(Obstacle.NO_SPANS)
        return self.graph if held.all() else self.graph.of_steps(held)


class KeptReplay:
    def __init__(self) -> None:
        #: Those that the present table has used, and those of the table before.
        self._steps: _Steps = {}
        self._earlier: _Steps = {}
        self._columns: list[int] = []

    def attach(self, table: StepTable, rows: Array) -> None:
        columns = [place.rank for place in table.ranks]
        self._earlier, self._steps = self._steps if columns == self._columns else {}, {}
        self._columns = columns
        table.graph_source = self._graph
        if is_large(table, rows):
            try:
                with np.errstate(all="ignore"):
                    run, own = table.latest_configuration(rows)
                    table.graph_source = _OneGraph(graph_of(run, own))
            except Unreplayable as error:
                table.graph_source = _OneGraph(error)
            self._earlier = {}

    def _graph(self, run: StepTable, rows: Array, most: int | None) -> StepGraph:
        rows = replayable_rows(run, rows)
        count = int(np.clip(_SPAN_BUDGET / spans_in_step(run, rows[-1]), _FEWEST_STEPS, most or MOST_STEPS))
        names = [launch.name for launch in run.launches]
        labels = (run.launch_of[rows], run.steps[rows], np.nansum(run.table["span_count"][rows], axis=1))
        keys = {
            row: (names[launch], step, spans)
            for row, launch, step, spans in zip(*(each.tolist() for each in (rows, *labels)))
        }
        # A step that could not be loaded is tried again: its spans may have come since.
        known = {key: step for key, step in {**self._earlier, **self._steps}.items() if step is not None}
        is_known = np.array([key in known for key in keys.values()])
        if is_large(run, rows) and is_known.sum() >= count - _MOST_NEW_STEPS:
            new = int(np.clip(_MOST_NEW_SPANS / spans_in_step(run, rows[-1]), 1, _MOST_NEW_STEPS))
            rows = np.union1d(rows[is_known], rows[-new:])
            is_known = np.array([keys[row] in known for row in rows.tolist()])
        chosen = _chosen(run, rows, is_known, count).tolist()
        if unread := [row for row in chosen if keys[row] not in known]:
            known.update(
                (keys[row], step) for row, step in load_steps(run, unread).items() if step is not None
            )
        self._steps.update((keys[row], known.get(keys[row])) for row in chosen)
        return graph_of_steps(run, {row: known.get(keys[row]) for row in chosen})


def _chosen(run: StepTable, rows: Array, is_known: Array, count: int) -> Array:
    """The latest, and a spread of the others, for which those that are loaded come first."""
    if len(rows) <= count:
        return rows
    latest = max(_FEWEST_LATEST, count // 4)
    room, older, is_known = count - latest, rows[:-latest], is_known[:-latest]
    kept = older[is_known]
    if len(kept) < room:
        kept = np.union1d(kept, sample_evenly(older[~is_known], room - len(kept)))
    while len(kept) > room:
        # The one whose neighbours are nearest to each other. The first stays.
        steps = run.steps[np.append(kept, rows[-latest])]
        kept = np.delete(kept, 1 + np.argmin(steps[2:] - steps[:-2]))
    return np.append(kept, rows[-latest:])
