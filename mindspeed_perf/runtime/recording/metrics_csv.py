"""The sink for the six-column CSV."""

from __future__ import annotations

import os
from typing import Any, ClassVar, Sequence

from mindspeed_perf.runtime.recording.files import DiskTrouble, appending, write_lines
from mindspeed_perf.runtime.recording.sink import FinishedStep
from mindspeed_perf.schema.files import METRICS_COLUMNS, metrics_file_name
from mindspeed_perf.schema.spans import COMMUNICATION_KEYS
from mindspeed_perf.schema.step_figures import StepFigures

_BUSY_KINDS = ("forward", "backward", "optimizer", *COMMUNICATION_KEYS)


class CsvSink:
    name: ClassVar[str] = "CSV output"

    def __init__(self, folder: str, model_name: str, trouble: DiskTrouble) -> None:
        # In a container a restart often gets the same process id, and so adds to the same file.
        self._path = os.path.join(folder, metrics_file_name(model_name, os.getpid()))
        self._trouble = trouble

    def write(self, steps: Sequence[FinishedStep]) -> None:
        rows = b"".join([_row(_cells(step.figures)) for step in steps])
        try:
            with appending(self._path, may_create=True) as (descriptor, size):
                write_lines(descriptor, size, rows if size else _row(METRICS_COLUMNS) + rows)
        except OSError as error:
            self._trouble.report(error)

    def close(self) -> None:
        """No file stays open."""


def _row(cells: Sequence[Any]) -> bytes:
    return (",".join(["" if cell is None else str(cell) for cell in cells]) + "\r\n").encode()


def _cells(figures: StepFigures) -> list[Any]:
    read_ms, batch_ms = figures.host_ms.get("data"), figures.host_ms.get("batch")
    prep_ms = None if batch_ms is None else round(max(0.0, batch_ms - (read_ms or 0.0)), 3)
    exec_ms = figures.device_total_ms(_BUSY_KINDS)
    return [figures.step, read_ms, prep_ms, exec_ms, figures.step_ms, figures.loss]
