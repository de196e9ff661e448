"""The step graph of a run's steps, whatever their source."""

from __future__ import annotations

from mindspeed_perf.analysis.simulation.builder import build_graph
from mindspeed_perf.analysis.simulation.recorded import recorded_operations
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.simulation.traced import traced_operations
from mindspeed_perf.analysis.sources.export_columns import has_recorded_operations
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable


def graph_of(run: StepTable, rows: Array) -> StepGraph:
    """Of a sample of the rows. Raises `Unreplayable`."""
    if run.trace is None or has_recorded_operations(run.trace):
        return build_graph(recorded_operations(run, rows))
    return build_graph(traced_operations(run, rows, run.trace))
