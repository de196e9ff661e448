"""Step lines as rows of numbers."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from math import nan
from typing import Any, Iterable

import numpy as np
from numpy.typing import NDArray

from mindspeed_perf.analysis.sources.records import Json, section
from mindspeed_perf.schema.rollups import LARGEST_FIGURE, figure
from mindspeed_perf.schema.spans import COMMUNICATION_KEYS

_PLAIN = (
    *(
        "step",
        "start_s",
        "step_ms",
        "train_ms",
        "pipeline_ms",
        "loss",
        "batch_size",
        "microbatches",
        "tokens",
    ),
    *("overhead_ms", "dropped_steps", "failed", "graph", "host_rss_bytes", "detail_step"),
)
_DEVICE = ("forward", "backward", "data", "optimizer", "evaluate", "checkpoint", *COMMUNICATION_KEYS)
_HOST = ("data", "gc", "cleaning")
_MEMORY = (
    *("allocated_bytes", "reserved_bytes", "peak_allocated_bytes", "peak_reserved_bytes"),
    *("step_peak_allocated_bytes", "step_peak_reserved_bytes", "alloc_retries"),
)
SPAN_PLACE = ("segment", "first_span", "span_count")
DETAIL_PLACE = ("detail_segment", "first_detail", "detail_count")
#: A phase that did not occur in a step is 0; one that occurred and could not be measured is NaN.
COLUMNS = (
    *_PLAIN,
    *(f"{kind}_ms" for kind in _DEVICE),
    "loss_function_ms",
    *(f"host_{kind}_ms" for kind in _HOST),
    *_MEMORY,
    *SPAN_PLACE,
    *DETAIL_PLACE,
)
TIMER_FIGURES = ("count", "host_ms", "device_ms")
_DEVICE_KEYS = (*_DEVICE, "loss")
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

    def column(self, name: str) -> NDArray[Any]:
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
        *map(host.get, _HOST, _ZEROS),
        *map(memory.get, _MEMORY),
        *(segment, first_span, span_count, detail_segment, first_detail, detail_count),
    )
    try:
        return _ROW.pack(*[nan if value is None else value for value in values])
    except struct.error:  # Text, such as a loss of "nan", or damage.
        return np.array(values, dtype=float).tobytes()
