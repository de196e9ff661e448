"""A trace's columns from Parquet."""

from __future__ import annotations

import json
from typing import Any

from mindspeed_perf.analysis.sources.trace_checks import (
    MOST_BYTES,
    MOST_ROWS,
    NUMBER_COLUMNS,
    TOO_LARGE,
    RawColumns,
    find_columns,
    quoted,
)
from mindspeed_perf.analysis.sources.trace_table import JOB_KEY
from mindspeed_perf.schema.errors import UserError

_TEXT_TYPES = ("string", "large_string", "string_view", "binary", "large_binary")
_NUMBER_TYPES = ("int", "uint", "halffloat", "float", "double", "decimal", "bool", "null")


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
        file = arrow.parquet.ParquetFile(arrow.BufferReader(content))
        _refuse_large(file.metadata)
        fields = {name: file.schema_arrow[at] for name, at in find_columns(file.schema_arrow.names).items()}
        optype = fields.pop("optype")
        if _value_type(optype) not in _TEXT_TYPES:
            raise _wrong_type("optype", optype, "text, such as forward-compute")
        for name, field in list(fields.items()):
            if not _value_type(field).startswith(_NUMBER_TYPES):
                if name in NUMBER_COLUMNS:
                    raise _wrong_type(name, field, "numbers")
                del fields[name]
        titles = [optype.name, *(field.name for field in fields.values())]
        file = arrow.parquet.ParquetFile(arrow.BufferReader(content), read_dictionary=[optype.name])
        table = file.read(titles, use_threads=False)
        table.validate(full=True)
        numbers = {name: table[field.name].cast("float64", safe=False) for name, field in fields.items()}
        names = table[optype.name].cast(arrow.dictionary(arrow.int32(), arrow.string()))
        columns = RawColumns.from_arrow(names, numbers, lambda row: f"row {row + 1}")
        job = json.loads((file.schema_arrow.metadata or {}).get(JOB_KEY, "{}"))
        columns.job = job if isinstance(job, dict) else {}
        return columns
    except (arrow.ArrowException, OSError, UnicodeError, KeyError, json.JSONDecodeError) as error:
        raise UserError("the Parquet data is cut short or damaged; copy or export the file again") from error


def _refuse_large(metadata: Any) -> None:
    """From the footer alone, since a few kilobytes can unpack to gigabytes."""
    # Not column by column: asked for a damaged column's size, pyarrow aborts the process.
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    rows, size = sum(group.num_rows for group in groups), sum(group.total_byte_size for group in groups)
    if rows > MOST_ROWS or size > MOST_BYTES:
        raise UserError(TOO_LARGE)


def _value_type(field: Any) -> str:
    is_dictionary = hasattr(field.type, "index_type")
    return str(field.type.value_type if is_dictionary else field.type)


def _wrong_type(name: str, field: Any, wanted: str) -> UserError:
    return UserError(f"column {name} holds {quoted(str(field.type))} values; store it as {wanted}")
