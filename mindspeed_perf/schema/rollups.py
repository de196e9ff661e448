"""What a block of steps adds up to, and which of its steps stand out. docs/long-runs.md describes it."""

from __future__ import annotations

import math
from typing import Any

#: For each of these figures a roll-up keeps the highest value and the first step that had it.
EXTREMES = ("step_ms", "loss", "peak_allocated_bytes", "peak_reserved_bytes")
#: Names and `struct` codes, in the order of `Rollup.values`.
ROLLUP_FIELDS = (
    ("timed_steps", "I"),
    ("steps_with_tokens", "I"),
    ("step_ms", "d"),
    ("samples", "d"),
    ("tokens", "d"),
    ("evaluate_ms", "d"),
    *((f"highest_{name}", "d") for name in EXTREMES),
    *((f"step_of_{name}", "q") for name in EXTREMES),
)
LARGEST_FIGURE = 1e18


def figure(source: Any, key: str) -> float:
    """NaN unless `source` is an object that holds a number of a sane size under that key."""
    value = source.get(key) if isinstance(source, dict) else None
    return float(value) if isinstance(value, (int, float)) and abs(value) < LARGEST_FIGURE else math.nan


class Rollup:
    def __init__(self) -> None:
        self._timed_steps = self._steps_with_tokens = 0
        self._step_ms = self._samples = self._tokens = self._evaluate_ms = 0.0
        self._highest = [-math.inf] * len(EXTREMES)
        self._step_of = [0] * len(EXTREMES)

    def add(self, line: dict[str, Any]) -> None:
        """Takes a `step` line. A failed step counts only towards memory and evaluation."""
        step_ms = math.nan if line.get("failed") else figure(line, "step_ms")
        tokens, evaluate_ms = figure(line, "tokens"), figure(line.get("device_ms"), "evaluate")
        if not math.isnan(step_ms):
            self._timed_steps += 1
            self._step_ms += step_ms
            self._samples += figure(line, "batch_size")
            if not math.isnan(tokens):
                self._steps_with_tokens += 1
                self._tokens += tokens
        if not math.isnan(evaluate_ms):
            self._evaluate_ms += evaluate_ms
        memory = line.get("memory")
        candidates = (
            step_ms,
            math.inf if line.get("loss") in ("nan", "inf") else figure(line, "loss"),
            figure(memory, "peak_allocated_bytes"),
            figure(memory, "peak_reserved_bytes"),
        )
        for place, value in enumerate(candidates):
            if value > self._highest[place]:
                self._highest[place], self._step_of[place] = value, line["step"]

    def values(self) -> tuple[float, ...]:
        sums = (self._step_ms, self._samples, self._tokens, self._evaluate_ms)
        return (self._timed_steps, self._steps_with_tokens, *sums, *self._highest, *self._step_of)
