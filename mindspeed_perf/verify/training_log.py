"""Losses and step times from the lines that Megatron and MindSpeed-LLM log, with or without us."""

from __future__ import annotations

import re
from decimal import Decimal

_STEP = re.compile(r"iteration +(\d+)/ *(\d+) \|(.*)")
_EVALUATION = re.compile(r"validation loss at ([^|]*?) *\|(.*)")
_FIELD = re.compile(r" *([^|:]+): +([-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf)) *\|", re.IGNORECASE)
_STEP_TIME = "elapsed time per iteration (ms)"
# The first step pays for start-up, and newer Megatrons count it again in their second line.
WARM_UP_LINES = 2


class TrainingLog:
    def __init__(self) -> None:
        #: As printed, by a label such as "lm loss at iteration 3".
        self.losses: dict[str, str] = {}
        self.step_ms: list[float] = []
        self.progress = ""

    def read(self, line: str) -> None:
        if step := _STEP.search(line):
            fields = dict(_FIELD.findall(step[3]))
            self.progress = f"iteration {step[1]}/{step[2]}"
            if _STEP_TIME in fields:
                self.step_ms.append(float(fields[_STEP_TIME]))
            for name, value in fields.items():
                if "loss" in name.lower() and name != "loss scale":
                    self._add(f"{name} at iteration {step[1]}", value)
        elif evaluation := _EVALUATION.search(line):
            for name, value in _FIELD.findall(evaluation[2]):
                if name.endswith(" value"):
                    self._add(f"validation {name} at {evaluation[1]}", value)

    @property
    def steady_step_ms(self) -> list[float]:
        return [elapsed_ms for elapsed_ms in self.step_ms[WARM_UP_LINES:] if elapsed_ms > 0]

    @property
    def digits(self) -> int:
        """The significant digits to which the losses are printed; 0 if none is a number other than zero."""
        values = map(Decimal, self.losses.values())
        return min(
            (len(value.as_tuple().digits) for value in values if value.is_finite() and value), default=0
        )

    def _add(self, label: str, value: str) -> None:
        while label in self.losses:  # A script may train more than once.
            label += ", again"
        self.losses[label] = value
