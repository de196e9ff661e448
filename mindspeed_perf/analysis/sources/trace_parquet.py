"""A trace's columns from Parquet."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.trace_checks import NUMBER_COLUMNS, RawColumns, find_columns, quoted
from mindspeed_perf.schema.errors import UserError


def load_pyarrow() -> Any:
    """Only on demand, so that other sources neither need it nor wait for it."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise UserError("Parquet needs the `report` extra: pip install pyarrow") from error
    return pyarrow


def read_parquet(content: bytes) -> RawColumns:
    arrow = load_pyarrow()
    try:
        source = arrow.BufferReader(content)
        titles = arrow.parquet.ParquetFile(source).schema_arrow.names
        title_of = {name: titles[place] for name, place in find_columns(titles).items()}
        file = arrow.parquet.ParquetFile(source, read_dictionary=[title_of["optype"]])
        table = file.read(list(title_of.values()), use_threads=False)
        table.validate(full=True)
        optypes, optype = _names(arrow, table[title_of["optype"]])
        numbers = {name: _numbers(arrow, name, table[title_of[name]]) for name in NUMBER_COLUMNS}
        others = [
            field.name
            for field in file.schema_arrow
            if field.name not in title_of.values() and arrow.types.is_primitive(field.type)
        ]
        extra = {
            title: column.cast(arrow.float64(), safe=False).to_numpy()
            for title, column in zip(others, file.read(others, use_threads=False).columns)
            if not arrow.types.is_temporal(column.type)
        }
    except (arrow.ArrowException, OSError, UnicodeError, KeyError) as error:
        raise UserError("the Parquet data is cut short or damaged; copy or export the file again") from error
    return RawColumns(optypes, optype, numbers, lambda row: f"row {row + 1}", extra)


def _names(arrow: Any, column: Any) -> tuple[list[str], Array]:
    names: list[str] = []
    codes = [np.empty(0)]
    for chunk in column.chunks:
        values = chunk.dictionary.to_pylist() if arrow.types.is_dictionary(chunk.type) else None
        if values is None or not all(isinstance(value, (str, bytes)) for value in values):
            raise _wrong_type("optype", column, "text, such as forward-compute")
        codes.append(_floats(arrow, chunk.indices) + len(names))
        names += [value.decode(errors="replace") if isinstance(value, bytes) else value for value in values]
    return names, np.nan_to_num(np.concatenate(codes), nan=-1).astype(np.int64)


def _numbers(arrow: Any, name: str, column: Any) -> Array:
    kind = column.type.value_type if arrow.types.is_dictionary(column.type) else column.type
    if arrow.types.is_null(kind):
        return np.full(len(column), math.nan)
    if not (arrow.types.is_integer(kind) or arrow.types.is_floating(kind) or arrow.types.is_decimal(kind)):
        raise _wrong_type(name, column, "numbers")
    if kind != column.type or arrow.types.is_decimal(kind):
        column = column.cast(arrow.float64())
    return np.concatenate([np.empty(0), *(_floats(arrow, chunk) for chunk in column.chunks)])


def _floats(arrow: Any, chunk: Any) -> Array:
    """From the buffers, since `to_numpy` imports pandas where that is installed, which takes a second."""
    if not len(chunk):
        return np.empty(0)
    kind = chunk.type
    letter = "f" if arrow.types.is_floating(kind) else "i" if arrow.types.is_signed_integer(kind) else "u"
    present, data = chunk.buffers()
    own = slice(chunk.offset, chunk.offset + len(chunk))
    with np.errstate(invalid="ignore"):  # Widening a signalling NaN warns.
        values = np.frombuffer(data, f"{letter}{kind.bit_width // 8}", own.stop)[own].astype(float)
    if chunk.null_count:
        values[np.unpackbits(np.frombuffer(present, np.uint8), bitorder="little")[own] == 0] = math.nan
    return values


def _wrong_type(name: str, column: Any, wanted: str) -> UserError:
    example = f", such as {quoted(str(column[0]))}" if len(column) else ""
    return UserError(f"column {name} holds {quoted(str(column.type))} values{example}; store it as {wanted}")
