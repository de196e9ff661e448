"""Step lines as rows of numbers."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from math import nan
from typing import Any, Iterable, Literal, Union, get_args

import numpy as np
from numpy.typing import NDArray

from mindspeed_perf.analysis.sources.records import Json, section
from mindspeed_perf.schema.rollups import LARGEST_FIGURE, figure

# fmt: off
_Plain = Literal[
    "step", "start_s", "step_ms", "train_ms", "pipeline_ms", "loss", "batch_size", "microbatches", "tokens",
    "overhead_ms", "dropped_steps", "failed", "graph", "host_rss_bytes", "detail_step",
]
_Device = Literal["forward_ms", "backward_ms", "data_ms", "optimizer_ms", "evaluate_ms", "checkpoint_ms"]
_Communication = Literal[
    "p2p_ms", "p2p_wait_ms", "grad_sync_ms", "shared_grad_sync_ms", "param_gather_ms", "param_wait_ms",
]
_Host = Literal["host_data_ms", "host_gc_ms", "host_cleaning_ms"]
_Memory = Literal[
    "allocated_bytes", "reserved_bytes", "peak_allocated_bytes", "peak_reserved_bytes",
    "step_peak_allocated_bytes", "step_peak_reserved_bytes", "alloc_retries",
]
# fmt: on
_SpanPlace = Literal["segment", "first_span", "span_count"]
_DetailPlace = Literal["detail_segment", "first_detail", "detail_count"]
#: The name of a step figure. It is a type so that mypy finds a misspelt one.
Figure = Union[
    _Plain, _Device, _Communication, Literal["loss_function_ms"], _Host, _Memory, _SpanPlace, _DetailPlace
]

_PLAIN, _MEMORY = get_args(_Plain), get_args(_Memory)
COMMUNICATION: tuple[Figure, ...] = get_args(_Communication)
SPAN_PLACE: tuple[Figure, ...] = get_args(_SpanPlace)
DETAIL_PLACE: tuple[Figure, ...] = get_args(_DetailPlace)
#: A phase that did not occur in a step is 0; one that occurred and could not be measured is NaN.
COLUMNS: tuple[Figure, ...] = tuple(name for names in get_args(Figure) for name in get_args(names))
TIMER_FIGURES = ("count", "host_ms", "device_ms")
# The keys of a step line's `device_ms` and `host_ms`.
_DEVICE_KEYS = (*(name[: -len("_ms")] for name in (*get_args(_Device), *COMMUNICATION)), "loss")
_HOST_KEYS = tuple(name[len("host_") : -len("_ms")] for name in get_args(_Host))
_ZEROS = (0.0,) * len(COLUMNS)
_ROW = struct.Struct(f"{len(COLUMNS)}d")
_NOWHERE = (None, None, None)
_DAMAGE = (ArithmeticError, AttributeError, TypeError, ValueError)


@dataclass
class Figures:
    #: A row for each step and a column for each of COLUMNS.
    rows: NDArray[Any]
    #: By row, for the steps in which the user's own timers ran: each timer's TIMER_FIGURES.
    timers: dict[int, dict[str, tuple[float, ...]]]
    #: Lines that were left out, for a value of the wrong type.
    damaged: int

    def column(self, name: Figure) -> NDArray[Any]:
        return self.rows[:, COLUMNS.index(name)]


def read_figures(lines: Iterable[Json]) -> Figures:
    rows: list[bytes] = []
    timers, damaged = {}, 0
    for line in lines:
        try:
            rows.append(_row(line))
        except _DAMAGE:
            damaged += 1
            continue
        if "timers" in line:
            timers[len(rows) - 1] = {
                name: tuple(figure(timer, key) for key in TIMER_FIGURES)
                for name, timer in section(line, "timers").items()
            }
    table = np.frombuffer(bytearray().join(rows)).reshape(len(rows), len(COLUMNS))
    sizes = np.abs(table)
    table[sizes >= LARGEST_FIGURE] = nan
    table[sizes < 1 / LARGEST_FIGURE] = 0  # Dividing by these would overflow.
    return Figures(table, timers, damaged)


def _row(line: Json) -> bytes:
    device, host, memory = line.get("device_ms") or {}, line.get("host_ms") or {}, line.get("memory") or {}
    segment, first_span, span_count = line.get("spans") or _NOWHERE
    detail_segment, first_detail, detail_count = line.get("details") or _NOWHERE
    values = (
        *map(line.get, _PLAIN),
        *map(device.get, _DEVICE_KEYS, _ZEROS),
        *map(host.get, _HOST_KEYS, _ZEROS),
        *map(memory.get, _MEMORY),
        *(segment, first_span, span_count, detail_segment, first_detail, detail_count),
    )
    try:
        return _ROW.pack(*[nan if value is None else value for value in values])
    except struct.error:  # Text, such as a loss of "nan", or damage.
        return np.array(values, dtype=float).tobytes()
