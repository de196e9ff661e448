"""Step lines as rows of numbers."""

from __future__ import annotations

from dataclasses import dataclass
from math import nan
from typing import Any, Iterable, Literal, Optional, Union, get_args

import msgspec
import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from mindspeed_perf.analysis.sources.json_text import REFUSALS, parse
from mindspeed_perf.analysis.sources.records import Json
from mindspeed_perf.schema.index import is_step
from mindspeed_perf.schema.rollups import LARGEST_FIGURE, figure

# fmt: off
_Plain = Literal[
    "step", "start_s", "step_ms", "train_ms", "pipeline_ms", "loss", "batch_size", "microbatches", "tokens",
    "overhead_ms", "dropped_steps", "failed", "graph", "host_rss_bytes", "detail_step", "profiled",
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
_NOWHERE = (nan, nan, nan)
#: The `type` of a step whose line has a section that is no object.
_DAMAGED = "damaged"
_DAMAGE = (ArithmeticError, TypeError, *REFUSALS)


def _struct(name: str, keys: Iterable[str], missing: float, *more: tuple[str, Any, None]) -> Any:
    return msgspec.defstruct(name, [*((key, Any, missing) for key in keys), *more], gc=False)


_DeviceSection = _struct("Device", _DEVICE_KEYS, 0.0)
_HostSection = _struct("Host", _HOST_KEYS, 0.0)
_MemorySection = _struct("Memory", _MEMORY, nan)
_Line = _struct(
    "Line",
    _PLAIN,
    nan,
    ("device_ms", Optional[_DeviceSection], None),
    ("host_ms", Optional[_HostSection], None),
    ("memory", Optional[_MemorySection], None),
    *((key, Any, None) for key in ("type", "spans", "details", "timers")),
)
_decode = msgspec.json.Decoder(_Line).decode
#: A `_Line`: the figures of a step line, in the order of COLUMNS. Quicker to make than a dictionary.
StepLine = Any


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


def parse_step(text: bytes) -> Json | None:
    line = parse(text)
    return line if is_step(line) else None


def decode_step(text: bytes) -> StepLine | None:
    """None where `parse_step` gives None."""
    try:
        line = _decode(text.decode())  # From bytes, damage inside a key would pass for an unknown key.
        if line.type != "step":
            return None
        if (
            isinstance(line.step, int)
            and abs(line.step) < LARGEST_FIGURE
            and abs(line.start_s) < LARGEST_FIGURE
        ):
            return line
    except _DAMAGE:
        pass
    content = parse_step(text)  # It takes more, such as NaN.
    return None if content is None else as_step_line(content)


def as_step_line(content: Json) -> StepLine:
    try:
        return msgspec.convert(content, _Line)
    except _DAMAGE:
        return _Line(step=content["step"], type=_DAMAGED)


def evaluation_ms(line: StepLine) -> float:
    ms = line.device_ms.evaluate if line.device_ms else 0.0
    return float(ms) if isinstance(ms, (int, float)) and abs(ms) < LARGEST_FIGURE else 0.0


def read_figures(lines: Iterable[StepLine]) -> Figures:
    rows: list[NDArray[Any]] = []
    timers, damaged = {}, 0
    for line in lines:
        try:
            rows.append(_row(line))
        except _DAMAGE:
            damaged += 1
            continue
        if isinstance(line.timers, dict):
            timers[len(rows) - 1] = {
                name: tuple(figure(timer, key) for key in TIMER_FIGURES)
                for name, timer in line.timers.items()
            }
    table = np.array(rows, dtype=float).reshape(len(rows), len(COLUMNS))
    sizes = np.abs(table)
    table[sizes >= LARGEST_FIGURE] = nan
    table[sizes < 1 / LARGEST_FIGURE] = 0  # Dividing by these would overflow.
    return Figures(table, timers, damaged)


def _row(line: StepLine) -> NDArray[Any]:
    if line.type == _DAMAGED:
        raise ValueError(line.step)
    segment, first_span, span_count = line.spans or _NOWHERE
    detail_segment, first_detail, detail_count = line.details or _NOWHERE
    values = (
        astuple(line)[: len(_PLAIN)]
        + astuple(line.device_ms or _DeviceSection())
        + astuple(line.host_ms or _HostSection())
        + astuple(line.memory or _MemorySection())
        + (segment, first_span, span_count, detail_segment, first_detail, detail_count)
    )
    return np.fromiter(values, float, len(COLUMNS))  # It takes None, and text such as a loss of "nan".
