"""What a trace must hold, whichever kind of file it came from."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any, Callable, Sequence

import numpy as np

from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.records import Json
from mindspeed_perf.analysis.sources.trace_table import TraceTable
from mindspeed_perf.schema.errors import UserError

#: Of a file once it is unpacked.
MOST_BYTES = 256 * 2**20
MOST_ROWS = 20_000_000
TOO_LARGE = f"it holds more than {MOST_BYTES >> 20} MiB or {MOST_ROWS:,} rows; save fewer steps to a file"
_MOST_EXTRA_COLUMNS = 48
_LARGEST_WORLD = 2**20
#: The least and the most that each column may hold. Where the least is -1, an empty cell means that.
COUNT_RANGES = {
    "rank": (0, _LARGEST_WORLD - 1),
    "dp_rank": (0, _LARGEST_WORLD - 1),
    "stage": (0, _LARGEST_WORLD - 1),
    "step": (0, 2**32 - 1),
    "seq_id": (0, 2**31 - 1),
    "mb_id": (-1, 2**15 - 1),
    "mc": (-1, 126),
    "gmc": (-1, 2**31 - 1),
}
TIME_COLUMNS = ("start_ts", "duration")
NUMBER_COLUMNS = (*COUNT_RANGES, *TIME_COLUMNS)
TRACE_COLUMNS = ("optype", *NUMBER_COLUMNS)
_LONGEST_S = 1e6
_LATEST_START_S = 1e10
_MOST_OPTYPES = 2**16
_LONGEST_QUOTE = 40
# What pasting from a terminal, a page or a chat leaves around a name.
_DECORATION = re.compile(r"\x1b\[[0-9;]*m|</?\w+>|&nbsp;|[\x00*`'\"\u200b]")


class NotATrace(UserError):
    """The file is something else altogether, so the user may have meant a run directory."""


@dataclass
class RawColumns:
    """A file's columns before any check."""

    #: `optype` counts in this list, and is -1 for an empty cell.
    optypes: list[str]
    optype: Array
    #: The format's by name and the others by title, with NaN for an empty cell.
    numbers: dict[str, Array]
    #: Names a row as the user can find it, such as "line 12".
    where: Callable[[int], str]
    job: Json = field(default_factory=dict)

    @classmethod
    def from_arrow(cls, optype: Any, numbers: dict[str, Any], where: Callable[[int], str]) -> RawColumns:
        """`optype` is dictionary-encoded, and the numbers are floats."""
        if not len(optype):
            raise UserError("the table has no rows; export it again with at least one step")
        optype = optype.unify_dictionaries().combine_chunks()
        codes = optype.indices.fill_null(-1).to_numpy().astype(np.int64)
        floats = {name: column.to_numpy() for name, column in numbers.items()}
        return cls(optype.dictionary.to_pylist(), codes, floats, where)


def column_name(title: str) -> str:
    """`DP Rank` and `dp-rank` are `dp_rank`, and `Duration (s)` is `duration`."""
    letters = re.sub(r"[\s_\-\"\ufeff\u200b]+|[(\[]\s*(s|secs?|seconds)\s*[)\]]", "", title.lower())
    return next((name for name in TRACE_COLUMNS if name.replace("_", "") == letters), "")


def find_columns(titles: Sequence[str]) -> dict[str, int]:
    """Each column's place among the titles: the format's by name, and the first few others by title."""
    places: dict[str, int] = {}
    for place, name in enumerate(map(column_name, titles)):
        if name in places:
            raise UserError(f"columns {places[name] + 1} and {place + 1} are both {name}; keep one")
        if name:
            places[name] = place
    others = {title: place for place, title in enumerate(titles) if title.strip() and not column_name(title)}
    if missing := [name for name in TRACE_COLUMNS if name not in places]:
        fix = f"add it, or rename one of {', '.join(map(quoted, list(others)[:4]))}" if others else "add it"
        raise UserError(f"there is no column {' or '.join(missing)}; {fix}")
    return {**places, **dict(list(others.items())[:_MOST_EXTRA_COLUMNS])}


def quoted(text: str) -> str:
    return repr(text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "...")


def checked_table(raw: RawColumns) -> TraceTable:
    optypes, optype = _optypes(raw)
    counts = {name: _counts(raw, name) for name in COUNT_RANGES}
    table = TraceTable(
        optypes,
        optype,
        start_ms=_seconds(raw, "start_ts", -_LONGEST_S, _LATEST_START_S) * 1e3,
        duration_ms=_seconds(raw, "duration", 0, _LONGEST_S) * 1e3,
        extra={title: values for title, values in raw.numbers.items() if title not in NUMBER_COLUMNS},
        job=raw.job,
        **counts,
    )
    _refuse_moving_ranks(table, raw)
    _refuse_absurd_layouts(table, raw)
    _refuse_repeats(table, raw)
    return table


def _refuse(raw: RawColumns, name: str, wrong: Array, fix: str) -> None:
    if wrong.any():
        row = int(wrong.argmax())
        value = raw.numbers[name][row]
        shown = "empty or NaN" if np.isnan(value) else f"{value:.10g}"
        raise UserError(f"{raw.where(row)}: {name} is {shown}; {fix}")


def _optype_name(text: str) -> str:
    """`Forward Compute` and `forward_compute` are `forward-compute`, or they would pass as unknown."""
    bare = _DECORATION.sub("", unicodedata.normalize("NFKC", text))
    return "-".join(bare.lower().replace("_", " ").split())


def _optypes(raw: RawColumns) -> tuple[list[str], Array]:
    spelled = [_optype_name(name) for name in raw.optypes]
    empty = np.array([not name for name in spelled] + [True])[raw.optype]
    if empty.any():
        raise UserError(
            f"{raw.where(int(empty.argmax()))}: optype is empty; name the operation, such as forward-compute"
        )
    names = sorted({spelled[code] for code in np.flatnonzero(np.bincount(raw.optype))})
    if len(names) > _MOST_OPTYPES:
        raise UserError(f"optype has {len(names)} different values; give each operation its type's name")
    place_of = {name: place for place, name in enumerate(names)}
    return names, np.array([place_of.get(name, -1) for name in spelled])[raw.optype]


def _counts(raw: RawColumns, name: str) -> Array:
    least, most = COUNT_RANGES[name]
    values = raw.numbers[name]
    if least == -1:
        values = np.where(np.isnan(values), -1, values)
    fits = (values >= least) & (values <= most) & (values == np.floor(values))
    _refuse(raw, name, ~fits, f"give a whole number from {least} to {most}")
    return values.astype(np.int64)


def _seconds(raw: RawColumns, name: str, least: float, most: float) -> Array:
    values = raw.numbers[name]
    _refuse(raw, name, np.isnan(values), "give seconds, or delete the row")
    _refuse(raw, name, values < least, f"give seconds, no less than {least:,.0f}")
    _refuse(raw, name, values > most, f"give seconds, no more than {most:,.0f}")
    return values


def _refuse_moving_ranks(table: TraceTable, raw: RawColumns) -> None:
    _, first, column = np.unique(table.rank, return_index=True, return_inverse=True)
    for name, values in (("dp_rank", table.dp_rank), ("stage", table.stage)):
        moved = values != values[first][column]
        if moved.any():
            earlier = int(first[column[moved.argmax()]])
            fix = f"rank {table.rank[earlier]} has {values[earlier]} in {raw.where(earlier)}"
            _refuse(raw, name, moved, f"{fix}, so correct one of them, or keep one job to a file")


def _refuse_absurd_layouts(table: TraceTable, raw: RawColumns) -> None:
    if (table.dp_rank.max() + 1) * (table.stage.max() + 1) > _LARGEST_WORLD:
        name = "dp_rank" if table.dp_rank.max() > table.stage.max() else "stage"
        values = raw.numbers[name]
        _refuse(raw, name, values == values.max(), "count replicas and stages from 0, without gaps")


def _refuse_repeats(table: TraceTable, raw: RawColumns) -> None:
    timeline, operation = table.step * _LARGEST_WORLD + table.rank, (table.optype << 31) + table.seq_id
    order = np.lexsort((operation, timeline))
    repeats = np.flatnonzero((np.diff(timeline[order]) == 0) & (np.diff(operation[order]) == 0))
    if len(repeats):
        place = repeats[order[repeats + 1].argmin()]
        first, second = int(order[place]), int(order[place + 1])
        raise UserError(
            f"{raw.where(second)} repeats {raw.where(first)}: {quoted(table.optypes[table.optype[first]])} "
            f"with seq_id {table.seq_id[first]} on rank {table.rank[first]} in step {table.step[first]}; "
            "delete one, or give it its own seq_id"
        )
