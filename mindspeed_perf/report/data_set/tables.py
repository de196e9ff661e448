"""A rank's records as Arrow tables. What was not measured is null."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from mindspeed_perf.analysis.sources.figures import (
    COLUMNS,
    DETAIL_PLACE,
    SPAN_PLACE,
    TIMER_FIGURES,
    Figure,
    Figures,
)
from mindspeed_perf.analysis.sources.rank_log import Array, RankLog
from mindspeed_perf.analysis.sources.records import Json
from mindspeed_perf.report.wording import printable
from mindspeed_perf.schema.details import DetailKind
from mindspeed_perf.schema.spans import KIND_KEYS

_PLACE = ("rank", "stage", "dp_rank", "tp_rank", "cp_rank", "ep_rank")
_FLAGS = ("failed", "graph", "detail_step", "profiled")
_RECORDS_AT_ONCE = 50_000
_SPAN_KINDS = [KIND_KEYS.get(number, "other") for number in range(256)]
_DETAIL_KINDS = ["other"] * 256
for _kind in DetailKind:
    _DETAIL_KINDS[_kind] = _kind.name.lower()


def steps(log: RankLog, lines: list[Json], figures: Figures, redone: Array) -> Any:
    numbers = figures.column("step")
    columns = {name: _repeated(getattr(log.place, name), len(numbers)) for name in _PLACE}
    columns["host"] = _named([log.place.host], np.zeros(len(numbers), dtype=int))
    for name in COLUMNS:
        values = figures.column(name)
        if name in _FLAGS:
            columns[name] = pa.array(values > 0)
        elif name.endswith(("_ms", "_s")):
            columns[name] = pa.array(values, from_pandas=True)
        elif name == "loss":
            # A loss that diverged is NaN; one that the rank does not have is null.
            diverged = [line["step"] for line in lines if isinstance(line.get("loss"), str)]
            columns[name] = pa.array(values, mask=np.isnan(values) & ~np.isin(numbers, diverged))
        elif name not in SPAN_PLACE + DETAIL_PLACE:
            columns[name] = _integers(values)
    columns["redone"] = pa.array(np.isin(numbers, redone))
    return pa.table(columns)


def timers(log: RankLog, figures: Figures) -> Any:
    rows = [row for row, by_name in figures.timers.items() for _ in by_name]
    names = [printable(name) for by_name in figures.timers.values() for name in by_name]
    measured = [values for by_name in figures.timers.values() for values in by_name.values()]
    count, host_ms, device_ms = np.array(measured).reshape(-1, len(TIMER_FIGURES)).T
    return pa.table(
        {
            "rank": _repeated(log.place.rank, len(rows)),
            "step": _integers(figures.column("step")[rows]),
            "name": pa.array(names, pa.string()),
            "count": _integers(count),
            "host_ms": pa.array(host_ms, from_pandas=True),
            "device_ms": pa.array(device_ms, from_pandas=True),
        }
    )


def spans(log: RankLog, figures: Figures) -> Iterator[Any]:
    for parts in _batches(log.spans, figures, SPAN_PLACE):
        yield pa.table(_record_columns(log, parts, _SPAN_KINDS))


def details(log: RankLog, figures: Figures) -> Iterator[Any]:
    for parts in _batches(log.details, figures, DETAIL_PLACE):
        columns = _record_columns(log, parts, _DETAIL_KINDS)
        # A group's number means something only within one rank's file.
        del columns["group"]
        numbers = np.concatenate([records["group"] for _, records in parts])
        columns["group_name"] = _named([group.name for group in log.groups], numbers)
        columns["group_first_rank"] = _looked_up(
            [group.first_rank for group in log.groups], pa.int32(), numbers
        )
        columns["group_size"] = _looked_up([group.size for group in log.groups], pa.int32(), numbers)
        yield pa.table(columns)


def _batches(
    read: Callable[..., Array | None], figures: Figures, place: Sequence[Figure]
) -> Iterator[list[tuple[float, Array]]]:
    """Steps with their records, a bounded number at a time."""
    parts, count = [], 0
    places = [figures.column(name).tolist() for name in place]
    for step, *where in zip(figures.column("step").tolist(), *places):
        records = read(*where)
        if records is not None:
            parts.append((step, records))
            count += len(records)
        if count >= _RECORDS_AT_ONCE:
            yield parts
            parts, count = [], 0
    if parts:
        yield parts


def _record_columns(log: RankLog, parts: list[tuple[float, Array]], kinds: list[str]) -> dict[str, Any]:
    records = np.concatenate([own for _, own in parts])
    columns = {
        "rank": _repeated(log.place.rank, len(records)),
        "step": _integers(np.repeat([step for step, _ in parts], [len(own) for _, own in parts])),
        "position": pa.array(np.concatenate([np.arange(len(own), dtype=np.int32) for _, own in parts])),
        "name": _named(log.names, records["name"]),
        "kind": _named(kinds, records["kind"]),
    }
    for name in records.dtype.names or ():
        if name.endswith("_ms"):
            columns[name] = pa.array(records[name], from_pandas=True)
        elif name not in columns:
            # Signed and wide, since Spark and older engines lack the unsigned types.
            values = records[name].astype(np.int64)
            columns[name] = pa.array(values, mask=values < 0)
    return columns


def _repeated(value: int, count: int) -> Any:
    return pa.array(np.full(count, value, dtype=np.int32))


def _integers(values: Array) -> Any:
    return pa.array(np.nan_to_num(values).astype(np.int64), mask=np.isnan(values))


def _named(names: list[str], numbers: Array) -> Any:
    return _looked_up([printable(name) for name in names], pa.string(), numbers)


def _looked_up(values: list[Any], arrow_type: Any, numbers: Array) -> Any:
    unknown = (numbers < 0) | (numbers.astype(np.int64) >= len(values))
    return pa.array(values, arrow_type).take(pa.array(numbers.astype(np.int64), mask=unknown))
