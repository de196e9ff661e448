"""What our export says beside its operations: each rank's step figures, and how the job was launched."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mindspeed_perf.analysis.groups import over_groups
from mindspeed_perf.analysis.sources.figures import Figure
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.records import (
    Header,
    Json,
    number,
    parse_header,
    section,
)
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.sources.trace_table import TraceTable
from mindspeed_perf.schema.layout import Layout, Rank
from mindspeed_perf.schema.rollups import LARGEST_FIGURE

#: The figures that causes look at, and how a TP and CP group's make one. Its ranks wait for each other
#: inside their compute, so there the least is the truest.
_FIGURES: dict[Figure, np.ufunc] = {
    **dict.fromkeys(("forward_ms", "backward_ms", "loss_function_ms", "step_ms"), np.fmin),
    **dict.fromkeys(("data_ms", "host_gc_ms", "host_cleaning_ms", "evaluate_ms", "checkpoint_ms"), np.fmax),
    **dict.fromkeys(("tokens", "alloc_retries", "allocated_bytes", "peak_allocated_bytes"), np.fmax),
    **dict.fromkeys(("step_peak_allocated_bytes", "peak_reserved_bytes"), np.fmax),
}
_PREFIX, _WARM_UP = "step_figure_", "warm_up"
# The other settings may hold paths.
_SETTINGS = ("MINDSPEED_PERF_GC", "MINDSPEED_PERF_CLEAN")


def figure_columns(run: StepTable, row: int, group_of: Array, column: Array) -> dict[str, Array]:
    """`column` is -1 for all but one of each rank's rows, since the figures need saying only once."""
    figures: dict[str, Array] = {
        name: over_groups(join, group_of, run.table[name][row]) for name, join in _FIGURES.items()
    }
    figures[_WARM_UP] = np.full(len(group_of), float(run.warm_up[row]))
    return {_PREFIX + name: np.where(column >= 0, each[column], np.nan) for name, each in figures.items()}


def exported_figures(table: TraceTable, cell: Array, shape: tuple[int, int]) -> dict[str, Array]:
    """Steps by ranks, with `warm_up` among them. `cell` is each row's place in such an array, flattened."""
    figures = {}
    for name in (*_FIGURES, _WARM_UP):
        values = table.extra.get(_PREFIX + name, np.zeros(0))
        given = (values >= 0) & (values < LARGEST_FIGURE)
        if given.any():
            figures[name] = np.full(shape, np.nan)
            figures[name].flat[cell[given]] = values[given]
    return figures


def job_facts(run: StepTable, columns: list[int]) -> Json:
    """For the file's metadata. Where a run's header has a key for the same, it is that key."""
    header, layout = run.header, run.layout
    return {
        "device": {"kind": header.device_kind, "name": header.device_name},
        "versions": header.versions,
        "settings": {name: value for name, value in header.settings.items() if name in _SETTINGS},
        "arguments": header.arguments,
        "accepts": header.accepts,
        "sizes": {"cp": layout.cp_size, "ep": layout.ep_size},
        "places": {
            str(place.rank): {"host": place.host, "device": place.device, "total_bytes": place.total_bytes}
            for place in (run.ranks[column] for column in columns)
        },
    }


def exported_place(table: TraceTable, place: Rank) -> Rank:
    """The place that the rows give, with what the metadata adds."""
    facts, sizes = section(section(table.job, "places"), str(place.rank)), section(table.job, "sizes")
    cp_size, ep_size = (max(1, int(number(sizes.get(axis)) or 1)) for axis in ("cp", "ep"))
    # The rows show only how many ranks each traced one stands for.
    cp_size = cp_size if place.tp_size % cp_size == 0 else 1
    return replace(
        place,
        host=str(facts.get("host", "")),
        device=str(facts.get("device", "")),
        total_bytes=int(number(facts.get("total_bytes")) or 0) or None,
        tp_size=place.tp_size // cp_size,
        cp_size=cp_size,
        ep_size=ep_size,
    )


def exported_header(table: TraceTable, place: Rank, layout: Layout, launch: str) -> Header:
    header = parse_header({**table.job, "rank": place.rank})
    return replace(header, place=place, layout=layout, launch=launch, format=0)
