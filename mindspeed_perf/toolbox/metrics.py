"""Step metrics as CSV."""

from __future__ import annotations

import csv
import io
import logging
import numbers
import os
import re
from pathlib import Path
from typing import Any, Mapping

from mindspeed_perf.schema import atomic_file
from mindspeed_perf.schema.files import METRICS_COLUMNS, metrics_file_name

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


class MetricsCollector:
    """Keeps a record for each step, and writes them all as one CSV file."""

    def __init__(self, model_name: str, pid: int | str, output_dir: str | os.PathLike[str] = ".") -> None:
        self.model_name = model_name
        self.pid = pid
        self.records: list[dict[str, Any]] = []
        self.fieldnames = list(METRICS_COLUMNS)
        self.output_filename = str(Path(output_dir, metrics_file_name(model_name, pid)))

    def add_step_record(self, record: Mapping[str, Any]) -> None:
        """Keep a copy. Reading a tensor that lies on the device waits for it."""
        if not isinstance(record, Mapping):
            raise TypeError(f"a step record maps column names to values; got {type(record).__name__}")
        self.records.append({str(key): _plain(value) for key, value in record.items()})
        self.fieldnames += [key for key in self.records[-1] if key not in self.fieldnames]

    def export_to_csv(self) -> None:
        if not self.records:
            logging.getLogger("mindspeed_perf").warning(
                "no records, so %s is not written", self.output_filename
            )
            return
        # `records` is public, so it may hold keys that add_step_record never saw.
        columns = list(dict.fromkeys([*self.fieldnames, *(key for record in self.records for key in record)]))
        target = Path(self.output_filename)
        target.parent.mkdir(parents=True, exist_ok=True)
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(map(as_cell, columns))
        writer.writerows([as_cell(record.get(column)) for column in columns] for record in self.records)
        with atomic_file.replacing(target) as file:
            file.write(text.getvalue().encode(errors="backslashreplace"))
            file.flush()
            os.fsync(file.fileno())


def as_cell(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if value is None or isinstance(value, numbers.Number):
        return value
    text = str(value)
    return "'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _plain(value: Any) -> Any:
    """Python values, so that no tensor, and no graph behind one, is kept alive."""
    if hasattr(value, "shape") and hasattr(value, "tolist"):
        return value.item() if all(size == 1 for size in value.shape) else value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, (list, tuple)) else value
