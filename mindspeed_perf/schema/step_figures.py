"""One rank's figures for one step: a `step` line of the step file. docs/run-format.md describes the keys."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Iterable, NamedTuple

_ABSENT_UNLESS_SET = (
    *("graph", "truncated", "last", "failed"),
    *("timers", "timers_left_out", "detail_step", "not_measured", "profiled"),
)


class Memory(NamedTuple):
    allocated_bytes: int
    reserved_bytes: int
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    alloc_retries: int | None = None
    step_peak_allocated_bytes: int | None = None
    step_peak_reserved_bytes: int | None = None


class TimerSum(NamedTuple):
    calls: int
    host_ms: float
    device_ms: float | None


@dataclass
class StepFigures:
    """None is a figure that was not measured."""

    step: int
    start_s: float | None = None
    step_ms: float | None = None
    pipeline_ms: float | None = None
    loss: float | None = None
    microbatches: int | None = None
    tokens: int | None = None
    batch_size: int | None = None
    memory: Memory | None = None
    host_rss_bytes: int | None = None
    train_ms: float | None = None
    #: By the key of a span kind.
    device_ms: dict[str, float | None] = field(default_factory=dict)
    host_ms: dict[str, float] = field(default_factory=dict)
    #: The user's own, by name.
    timers: dict[str, TimerSum] = field(default_factory=dict)
    timers_left_out: int = 0
    overhead_ms: float | None = None
    detail_step: bool = False
    #: What a detail step could not see, and why: see `schema/details.py`.
    not_measured: dict[str, str] = field(default_factory=dict)
    #: A profiler ran on some rank, in this step or the one before.
    profiled: bool = False
    graph: bool = False
    truncated: bool = False
    last: bool = False
    failed: bool = False

    def device_total_ms(self, kinds: Iterable[str]) -> float | None:
        """None if none of them occurred, or one could not be measured."""
        parts = [self.device_ms[kind] for kind in kinds if kind in self.device_ms]
        measured = [part for part in parts if part is not None]
        return round(sum(measured), 3) if parts and len(measured) == len(parts) else None

    def to_json(self) -> dict[str, Any]:
        line = {"type": "step", **vars(self)}
        if self.loss is not None and not math.isfinite(self.loss):
            line["loss"] = repr(self.loss)
        if self.memory is not None:
            line["memory"] = self.memory._asdict()
        line["timers"] = {
            name: {"count": timer.calls, "host_ms": timer.host_ms, "device_ms": timer.device_ms}
            for name, timer in self.timers.items()
        }
        for key in _ABSENT_UNLESS_SET:
            if not line[key]:
                del line[key]
        return line
