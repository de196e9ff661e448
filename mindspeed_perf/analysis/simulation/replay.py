"""The step graph of a run's steps, whatever their source."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.simulation.builder import build_graph
from mindspeed_perf.analysis.simulation.engine import Obstacle, Unreplayable
from mindspeed_perf.analysis.simulation.recorded import recorded_operations
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.simulation.traced import traced_operations
from mindspeed_perf.analysis.sources.export_columns import has_recorded_operations
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable


def has_every_rank(run: StepTable, rows: Array) -> Array:
    """By row. In the others, the wait for a rank without a record would pass for a slow transfer."""
    return np.asarray(np.isfinite(run.table["step_ms"][rows]).all(axis=1))


def graph_of(run: StepTable, rows: Array) -> StepGraph:
    """Of a sample of the rows. Raises `Unreplayable`."""
    if run.trace is None or has_recorded_operations(run.trace):
        whole = rows[has_every_rank(run, rows)]
        operations = recorded_operations(run, whole if len(whole) else rows)
        has_steps = np.isfinite(run.table["step_ms"][operations.rows]).all(axis=0)
        if (has_steps & (np.bincount(operations.column, minlength=len(run.ranks)) == 0)).any():
            raise Unreplayable(Obstacle.RANKS_WITHOUT_SPANS)
        return build_graph(operations)
    return build_graph(traced_operations(run, rows, run.trace))
