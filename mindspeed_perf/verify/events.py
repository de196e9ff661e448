"""Checks event timers against synchronised wall time. As a script, it prints the result as JSON."""

from __future__ import annotations

import json
import math
import statistics
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Callable, Mapping

from mindspeed_perf.runtime import device
from mindspeed_perf.runtime.timing.pool import POOL
from mindspeed_perf.runtime.timing.stopwatch import Stopwatch
from mindspeed_perf.schema.errors import UserError
from mindspeed_perf.verify import processes

SPANS_MS = (1, 10, 100)
_REPEATS = 15
_CALIBRATION_KERNELS = 20
_MATRIX_SIZE = 2048
_TIMEOUT_S = 300
_RESULT_MARK = "event-check "


@dataclass
class SpanAccuracy:
    """Time by events over time by the wall clock, for spans of one length."""

    wall_ms: float
    ratio: float
    least_ratio: float
    most_ratio: float
    raw_ratio: float
    fixed_ms: float

    def describe(self) -> str:
        return (
            f"{self.wall_ms:.1f} ms spans: events / wall {self.ratio:.4f} "
            f"({self.least_ratio:.4f} to {self.most_ratio:.4f}); "
            f"{self.raw_ratio:.4f} with the {self.fixed_ms * 1e3:.0f} us of synchronising left in"
        )


@dataclass
class Checked:
    device: str
    spans: list[SpanAccuracy]


@dataclass
class NotChecked:
    error: str


NO_EVENTS = Checked("CPU", [])


def measure(kernel: Callable[[], object]) -> list[SpanAccuracy]:
    """A row for each span length, on the current device. `kernel` queues a little work and returns.

    The wall clock also sees the first event's launch and the return from the synchronisation. That fixed
    cost is measured on empty spans: `ratio` leaves it out, and `raw_ratio` does not.
    """
    watch = Stopwatch("event-check")
    _time(watch, kernel, _CALIBRATION_KERNELS)  # Loads the kernel, and creates the events.
    kernel_ms = min(_time(watch, kernel, _CALIBRATION_KERNELS)[1] for _ in range(3)) / _CALIBRATION_KERNELS
    counts = [0, *(math.ceil(span_ms / kernel_ms) for span_ms in SPANS_MS)]
    rounds = [[_time(watch, kernel, count) for count in counts] for _ in range(_REPEATS)]
    empty, *lengths = zip(*rounds)
    fixed_ms = statistics.median(wall_ms - event_ms for event_ms, wall_ms in empty)
    rows = []
    for samples in lengths:
        ratios = [event_ms / (wall_ms - fixed_ms) for event_ms, wall_ms in samples]
        rows.append(
            SpanAccuracy(
                wall_ms=statistics.median(wall_ms for _, wall_ms in samples),
                ratio=statistics.median(ratios),
                least_ratio=min(ratios),
                most_ratio=max(ratios),
                raw_ratio=statistics.median(event_ms / wall_ms for event_ms, wall_ms in samples),
                fixed_ms=fixed_ms,
            )
        )
    return rows


def measure_in_child(env: Mapping[str, str], log: Path) -> Checked | NotChecked:
    """In a child, so that a bad driver cannot take the caller with it."""
    lines: list[str] = []
    try:
        status = processes.run([sys.executable, "-m", __name__], env, log, lines.append, _TIMEOUT_S)
    except UserError as error:
        return NotChecked(str(error))
    for line in lines:
        if line.startswith(_RESULT_MARK):
            values = json.loads(line[len(_RESULT_MARK) :])
            return Checked(values["device"], [SpanAccuracy(**row) for row in values["spans"]])
    cause = next((line for line in reversed(lines) if "Error" in line), f"exit status {status}")
    return NotChecked(f"{cause}; its log is {log}")


def _time(watch: Stopwatch, kernel: Callable[[], object], count: int) -> tuple[float, float]:
    """One span, by its events and by the wall clock."""
    synchronize = device.current().synchronize
    synchronize()
    began_s = time.perf_counter()
    span = watch.start()
    for _ in range(count):
        kernel()
    watch.stop(span)
    synchronize()
    wall_ms = (time.perf_counter() - began_s) * 1e3
    watch.settle()
    if span.device_ms is None:
        raise RuntimeError(f"the timer fell back on the host clock ({POOL.guard.reason})")
    return span.device_ms, wall_ms


def _measure_here() -> Checked:
    import torch

    found = device.current()
    if found.kind == "cpu":
        return NO_EVENTS
    matrix = torch.ones(_MATRIX_SIZE, _MATRIX_SIZE, device=found.kind)
    product = torch.empty_like(matrix)
    return Checked(found.name(), measure(lambda: torch.mm(matrix, matrix, out=product)))


if __name__ == "__main__":
    print(f"\n{_RESULT_MARK}{json.dumps(asdict(_measure_here()))}")
