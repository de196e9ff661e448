"""A trace's columns from CSV, as spreadsheets, pandas and people save it.

Rows come from `csv`, which unlike Arrow's reader knows each row's line. Arrow converts the cells.
"""

from __future__ import annotations

import csv
import io
import itertools
from typing import Any, Iterable, Iterator

import charset_normalizer
import pyarrow as pa
import pyarrow.compute as pc

from mindspeed_perf.analysis.sources.trace_checks import (
    COUNT_RANGES,
    MOST_ROWS,
    NUMBER_COLUMNS,
    TIME_COLUMNS,
    TOO_LARGE,
    TRACE_COLUMNS,
    NotATrace,
    RawColumns,
    column_name,
    find_columns,
    quoted,
)
from mindspeed_perf.schema.errors import UserError

#: Where a line has several, the first is meant: titles hold commas and spaces, but seldom tabs.
_SEPARATORS = "\t;|, "
_SNIFFED_CHARACTERS = 500
_MOST_TITLE_LINES = 50
_FEWEST_KNOWN_TITLES = 3
_ROWS_AT_ONCE = 4096
_EMPTY = r"(?i)^(|nan|na|#?n/a|<na>|null|none|\\n|-)$"
#: Such as 1,234, where the mark may stand for decimals or for thousands.
_AMBIGUOUS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"


def read_csv(content: bytes) -> RawColumns:
    if max(content.count(b"\n"), content.count(b"\r")) > MOST_ROWS:
        raise UserError(TOO_LARGE)
    # From the start alone, so that a large file of another kind is refused at once.
    header_line, separator = _find_header(itertools.islice(_text(content[: 2**20]), _MOST_TITLE_LINES))
    records = _records(itertools.islice(_text(content), header_line - 1, None), separator, header_line)
    _, titles = next(records)
    places = find_columns(titles)

    lines: list[int] = []
    parts: dict[str, list[Any]] = {name: [] for name in places}
    rows = _rows(records, titles, places)
    while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        batch_lines, batch_rows = zip(*batch)
        lines += batch_lines
        cells = list(zip(*batch_rows))
        for name, place in places.items():
            parts[name].append(pa.array(cells[place], pa.string()))
    columns = {name: _normalized(pa.chunked_array(part, pa.string())) for name, part in parts.items()}
    optype = columns.pop("optype").dictionary_encode()
    return RawColumns.from_arrow(optype, _numbers(columns, lines), lambda row: f"line {lines[row]}")


def _text(content: bytes) -> io.StringIO:
    # A table looks little like a language, so the default threshold would reject some.
    return io.StringIO(str(charset_normalizer.from_bytes(content, threshold=0.8).best()), newline=None)


def _find_header(lines: Iterable[str]) -> tuple[int, str]:
    """The number of the line with the most known titles, and the separator that `csv` finds in it.

    The rows would mislead it, with their decimal commas and their padding.
    """
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    header, most_titles = None, _FEWEST_KNOWN_TITLES - 1
    for number, line in enumerate(lines, 1):
        try:
            separator = sniffer.sniff(line[:_SNIFFED_CHARACTERS], _SEPARATORS).delimiter
        except csv.Error:
            continue
        titles = set(map(column_name, line[:10_000].split(separator))) - {""}
        if len(titles) > most_titles:
            header, most_titles = (number, separator), len(titles)
    if header is None:
        raise NotATrace(f"it is neither Parquet nor CSV with the columns {', '.join(TRACE_COLUMNS)}")
    return header


def _records(lines: Iterator[str], separator: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
    """Each with the line on which it starts."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = first_line
    try:
        for cells in reader:
            yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise UserError(f"line {line} is not CSV ({error}); check its quotes") from error


def _rows(
    records: Iterator[tuple[int, list[str]]], titles: list[str], places: dict[str, int]
) -> Iterator[tuple[int, list[str]]]:
    """Without blank lines, remarks, and the header again where files were joined."""
    needed = max(places[name] for name in TRACE_COLUMNS) + 1
    for line, cells in records:
        # A row's own first cell may start with # too, as Excel's #N/A does.
        is_row = len(cells) >= needed and cells[places["rank"]].strip()[:1].isdigit()
        is_blank = not "".join(cells).strip()
        if is_blank or (not is_row and (cells[0].startswith(("#", "```")) or cells[1:] == titles[1:])):
            continue
        if len(cells) < needed or "".join(cells[len(titles) :]).strip():
            fix = "complete or delete it" if len(cells) < needed else "quote cells that hold a separator"
            raise UserError(
                f"line {line}, which starts with {quoted(cells[0])}, ends at cell {len(cells)} "
                f"where the header has {len(titles)}; {fix}"
            )
        yield line, cells + [""] * (len(titles) - len(cells))


def _normalized(cells: Any) -> Any:
    # Chinese and Japanese keyboards type full-width digits.
    cells = pc.utf8_trim_whitespace(pc.utf8_normalize(cells, "NFKC"))
    return pc.if_else(pc.match_substring_regex(cells, _EMPTY), None, cells)


def _numbers(columns: dict[str, Any], lines: list[int]) -> dict[str, Any]:
    """A file has decimal points or decimal commas: whichever more of its times clearly have."""
    times = pa.chunked_array([chunk for name in TIME_COLUMNS for chunk in columns[name].chunks], pa.string())
    clear = times.filter(pc.invert(pc.match_substring_regex(times, _AMBIGUOUS)))
    commas, points = (len(clear.filter(pc.match_substring(clear, mark))) for mark in ",.")
    mark, example = (",", "0,25") if commas > points else (".", "0.25")

    numbers = {}
    for name, cells in columns.items():
        plain = pc.match_substring_regex(cells, rf"^[+-]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][+-]?\d+)?$")
        if name in COUNT_RANGES:
            plain = pc.and_not(plain, pc.match_substring_regex(cells, _AMBIGUOUS))
        wrong_row = pc.index(plain, False).as_py()
        if wrong_row < 0:
            numbers[name] = pc.replace_substring(cells, ",", ".").cast(pa.float64())
        elif name in NUMBER_COLUMNS:
            wanted = f"seconds, such as {example}" if name in TIME_COLUMNS else "a whole number, such as 3"
            raise UserError(
                f"line {lines[wrong_row]}: {name} is {quoted(cells[wrong_row].as_py())}; give {wanted}, "
                "with no unit or thousands separator, and one decimal mark throughout the file"
            )
    return numbers
