"""The step graph of a run's steps, whatever their source."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.numbers import sample_evenly
from mindspeed_perf.analysis.recorded_step import RecordedStep
from mindspeed_perf.analysis.simulation.builder import build_graph
from mindspeed_perf.analysis.simulation.engine import Obstacle, Unreplayable
from mindspeed_perf.analysis.simulation.recorded import recorded_operations, sampled_steps
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.simulation.traced import traced_operations
from mindspeed_perf.analysis.sources.export_columns import has_recorded_operations
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable


def has_every_rank(run: StepTable, rows: Array) -> Array:
    """By row. In the others, the wait for a rank without a record would pass for a slow transfer."""
    return np.asarray(np.isfinite(run.table["step_ms"][rows]).all(axis=1))


def graph_of(run: StepTable, rows: Array, most: int | None = None) -> StepGraph:
    """Of a sample of the rows, which has at most `most`. Raises `Unreplayable`."""
    is_recorded = run.trace is None or has_recorded_operations(run.trace)
    if is_recorded and (is_whole := has_every_rank(run, rows)).any():
        rows = rows[is_whole]
    if run.graph_source is not None:
        graph: StepGraph = run.graph_source(run, rows, most)
        return graph
    rows = rows if most is None else sample_evenly(rows, most)
    if run.trace is None or is_recorded:
        return graph_of_steps(run, sampled_steps(run, rows))
    return build_graph(traced_operations(run, rows, run.trace))


def graph_of_steps(run: StepTable, steps: dict[int, RecordedStep | None]) -> StepGraph:
    """The steps are by row. Raises `Unreplayable`."""
    operations = recorded_operations(run, steps)
    has_steps = np.isfinite(run.table["step_ms"][operations.rows]).all(axis=0)
    if (has_steps & (np.bincount(operations.column, minlength=len(run.ranks)) == 0)).any():
        raise Unreplayable(Obstacle.RANKS_WITHOUT_SPANS)
    return build_graph(operations)
