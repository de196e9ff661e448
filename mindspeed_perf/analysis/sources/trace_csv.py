"""A trace's columns from CSV, as spreadsheets, pandas and people save it."""

from __future__ import annotations

import codecs
import contextlib
import csv
import io
import itertools
import math
import re
import unicodedata
from typing import Iterator, Sequence

import numpy as np

from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.trace_checks import (
    NUMBER_COLUMNS,
    TIME_COLUMNS,
    TRACE_COLUMNS,
    NotATrace,
    RawColumns,
    column_name,
    find_columns,
    quoted,
)
from mindspeed_perf.schema.errors import UserError

_SEPARATORS = (",", ";", "\t", "|", " ")
_MOST_TITLE_LINES = 50
_FEWEST_KNOWN_TITLES = 3
_ROWS_AT_ONCE = 4096
_EMPTY = frozenset(("", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "\\n", "-"))
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]+)?")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,' ])[0-9]{3}(\1[0-9]{3})*")
_NOT_PLAIN = re.compile(r"[^0-9eE+.\-]")
_UNIT = re.compile(r"[(\[]?(s|secs?|seconds|-)[)\]]?", re.IGNORECASE)
_MARKS = {".": "point", ",": "comma"}


def read_csv(content: bytes) -> RawColumns:
    text = io.StringIO(_decoded(content), newline=None)
    separator, header_line = _find_header(list(itertools.islice(text, _MOST_TITLE_LINES)))
    text.seek(0)
    records = _records(itertools.islice(text, header_line - 1, None), separator, header_line)
    _, titles = next(records)
    try:
        places = find_columns(titles)
    except UserError as error:
        raise UserError(f"line {header_line}: {error}") from error

    rows = _rows(records, titles, places)
    reader = _NumberReader()
    lines: list[int] = []
    code_of: dict[str, int] = {}
    codes: list[int] = []
    parts: dict[str, list[Array]] = {name: [np.empty(0)] for name in NUMBER_COLUMNS}
    others: dict[int, list[str]] = {p: [] for p in range(len(titles)) if p not in places.values()}
    while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        batch_lines, cells = zip(*batch)
        columns = list(zip(*cells))
        lines += batch_lines
        for place, other in others.items():
            other += [row[place] if place < len(row) else "" for row in cells]
        codes += [code_of.setdefault(cell, len(code_of)) for cell in columns[places["optype"]]]
        for name in NUMBER_COLUMNS:
            parts[name].append(reader.column(name, columns[places[name]], batch_lines))
    reader.finish()
    numbers = {name: np.concatenate(part) for name, part in parts.items()}
    optypes = ["" if name.strip().lower() in _EMPTY else name for name in code_of]
    extra = {}
    for place, other in others.items():
        with contextlib.suppress(ValueError):
            extra[titles[place]] = np.array(
                [math.nan if cell.lower() in _EMPTY else float(cell) for cell in other]
            )
    optype = np.array(codes, dtype=np.int64)
    return RawColumns(optypes, optype, numbers, lambda row: f"line {lines[row]}", extra)


def _decoded(content: bytes) -> str:
    start = content[:256]
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif start.count(0) > len(start) // 4:
        encoding = "utf-16-be" if start[::2].count(0) > start[1::2].count(0) else "utf-16-le"
    else:
        encoding = "utf-8"
    # What we read is ASCII, so titles and remarks in a Windows code page do no harm.
    return content.decode(encoding, errors="replace").replace("\ufeff", "").rstrip("\x1a")


def _find_header(lines: list[str]) -> tuple[str, int]:
    """The separator and line number that give the most known titles."""
    best, found = 0, (",", 0)
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            titles = (title.strip().strip('"') for title in line[:10_000].split(separator, 500))
            known = len(set(map(column_name, titles)) - {""})
            if known > best:
                best, found = known, (separator, number)
        if best == len(TRACE_COLUMNS):
            break
    if best < _FEWEST_KNOWN_TITLES:
        raise NotATrace(
            f"it is a file, but neither Parquet nor CSV with the columns {', '.join(TRACE_COLUMNS)}"
        )
    return found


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
    """Without blank lines, remarks, units, and the header again where files were joined."""
    needed = max(places.values()) + 1
    titled = max(place for place, title in enumerate(titles) if title.strip()) + 1
    rank = places["rank"]
    for line, cells in records:
        if len(cells) != titled or not cells[rank].isdigit():
            filled = [place for place, cell in enumerate(cells) if cell.strip()]
            if not filled or cells[0].lstrip().startswith(("#", "```")) or cells == titles:
                continue
            if all(_UNIT.fullmatch(cells[place].strip()) for place in filled):
                continue
            if len(cells) < needed or filled[-1] >= max(titled, len(titles)):
                fix = "complete or delete it" if len(cells) < needed else "quote cells that hold a separator"
                raise UserError(
                    f"line {line}, which starts with {quoted(cells[filled[0]])}, has {len(cells)} "
                    f"cell{'s' * (len(cells) > 1)} where the header has {titled}; {fix}"
                )
        yield line, cells


class _NumberReader:
    """Reads decimal points or decimal commas, and holds a file to one of them."""

    def __init__(self) -> None:
        #: For each mark, the first cell in which it can only be a decimal one.
        self._decimal: dict[str, str] = {}
        #: For each mark, the first time such as 1,234, in which it might group thousands.
        self._doubtful_times: dict[str, str] = {}
        #: The same for counts, where only grouping gives a whole number.
        self._grouped_counts: dict[str, str] = {}

    def column(self, name: str, cells: Sequence[str], lines: Sequence[int]) -> Array:
        joined = "".join(cells)
        if not _NOT_PLAIN.search(joined) and (
            "." not in joined or (name in TIME_COLUMNS and "." in self._decimal)
        ):
            try:
                return np.array(list(map(float, cells)))
            except ValueError:
                pass  # The slow way names the cell.
        values: dict[str, float] = {}
        for cell, line in zip(cells, lines):
            if cell not in values:
                values[cell] = self._number(name, cell, line)
        return np.array([values[cell] for cell in cells])

    def finish(self) -> None:
        if len(self._decimal) > 1:
            raise UserError(
                f"{self._decimal[',']}, but {self._decimal['.']}; use decimal commas or points throughout"
            )
        for mark, cell in self._doubtful_times.items():
            # A point is the format's own mark, so it needs no proof unless commas are in use.
            if mark not in self._decimal and (self._decimal or mark == ","):
                raise self._ambiguous(mark, cell)
        for mark, cell in self._grouped_counts.items():
            if mark in self._decimal or not self._decimal:
                raise self._ambiguous(mark, cell)

    def _ambiguous(self, mark: str, cell: str) -> UserError:
        return UserError(
            f"{cell}, where the {_MARKS[mark]} may mark decimals or thousands; "
            "save times with decimal points, and all numbers without thousands separators"
        )

    def _number(self, name: str, cell: str, line: int) -> float:
        described = f"line {line}: {name} is {quoted(cell)}"
        text = " ".join(unicodedata.normalize("NFKC", cell).lower().split())
        text = text.replace("\u2212", "-").replace("\u2019", "'")
        if text in _EMPTY:
            return math.nan
        grouped = _GROUPED.fullmatch(text)
        if grouped and name not in TIME_COLUMNS:
            if grouped[1] in _MARKS:
                self._grouped_counts.setdefault(grouped[1], described)
            return float(text.replace(grouped[1], ""))
        if not _NUMBER.fullmatch(text):
            wanted = "seconds, such as 0.25" if name in TIME_COLUMNS else "a whole number, such as 3"
            raise UserError(f"{described}, which is not a plain number; give {wanted}")
        for mark in _MARKS:
            seen = self._doubtful_times if grouped else self._decimal
            if mark in text and mark not in seen:
                seen[mark] = described
        return float(text.replace(",", "."))
