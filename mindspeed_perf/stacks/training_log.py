"""The one parser of what Megatron and MindSpeed-LLM log: losses, step times and timers."""

from __future__ import annotations

import collections
import re
from dataclasses import dataclass
from decimal import Decimal

#: Matches somewhere near the start of any log.
SIGNATURE = r"iteration +\d+/ *\d+ \||-{5,} (end of )?arguments -{5,}|using world size: \d"
#: The first step includes start-up, and newer Megatrons count it again in their second line.
WARM_UP_LINES = 2
#: How to get a line for every iteration, and the same losses in every run.
LOG_EVERY_ITERATION = "--log-interval 1"
MAKE_DETERMINISTIC = "Fix --seed, and pass --deterministic-mode or MindSpeed-LLM's --use-deter-comp."

_ITERATION = re.compile(r"iteration +(\d+)/ *(\d+) \|(.*)")
_EVALUATION = re.compile(r"validation loss at ([^|]*?) *\|(.*)")
_FIELD = re.compile(r" *([^|:]+): +([-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf)) *\|", re.IGNORECASE)
_TIMER = re.compile(r" +(\S+?) ?\.*: \(([\d.]+), ([\d.]+)\)")
_TIMER_HEADING = "time across ranks (ms)"
_STEP_TIME = "elapsed time per iteration (ms)"
_TORCHRUN_FAILURE = "failed (exitcode"


@dataclass(frozen=True)
class Iteration:
    number: int
    total: int
    step_ms: float | None
    lm_loss: float | None


class TrainingLog:
    """Give it a job's output line by line."""

    def __init__(self, tail_lines: int = 15) -> None:
        self.iterations: list[Iteration] = []
        #: Every loss as printed, by a label such as "lm loss at iteration 3".
        self.losses: dict[str, str] = {}
        self.validation_loss: float | None = None
        #: The least and the most across ranks, from the latest table of a training step.
        self.timers_ms: dict[str, tuple[float, float]] = {}
        #: The last lines, to show why a job failed.
        self.tail: collections.deque[str] = collections.deque(maxlen=tail_lines)
        self._table: dict[str, tuple[float, float]] = {}
        self._torchrun_reported = False

    def read(self, line: str) -> Iteration | None:
        """Returns the iteration that the line reports, if any."""
        # torchrun's own long account of a failure would push the cause out of the tail.
        self._torchrun_reported |= _TORCHRUN_FAILURE in line
        if line.strip() and not self._torchrun_reported:
            self.tail.append(line.rstrip())

        if found := _ITERATION.search(line):
            return self._read_iteration(int(found[1]), int(found[2]), dict(_FIELD.findall(found[3])))
        if found := _EVALUATION.search(line):
            for name, value in _FIELD.findall(found[2]):
                if name.endswith(" value"):
                    self._add_loss(f"validation {name} at {found[1]}", value)
                if name == "lm loss value":
                    self.validation_loss = float(value)
        elif _TIMER_HEADING in line:
            self._table = {}
        elif found := _TIMER.match(line):
            self._table[found[1]] = float(found[2]), float(found[3])
            if found[1] == "forward-backward":  # Start-up and evaluation print tables too.
                self.timers_ms = self._table
        return None

    @property
    def step_ms(self) -> list[float]:
        return [iteration.step_ms for iteration in self.iterations if iteration.step_ms is not None]

    @property
    def steady_step_ms(self) -> list[float]:
        return [elapsed_ms for elapsed_ms in self.step_ms[WARM_UP_LINES:] if elapsed_ms > 0]

    @property
    def digits(self) -> int:
        """The significant digits to which the losses are printed; 0 if none is a number other than zero."""
        values = [value for value in map(Decimal, self.losses.values()) if value.is_finite() and value]
        return min((len(value.as_tuple().digits) for value in values), default=0)

    def _read_iteration(self, number: int, total: int, fields: dict[str, str]) -> Iteration:
        for name, value in fields.items():
            if "loss" in name.lower() and name != "loss scale":
                self._add_loss(f"{name} at iteration {number}", value)
        numbers = {name: float(value) for name, value in fields.items()}
        self.iterations.append(Iteration(number, total, numbers.get(_STEP_TIME), numbers.get("lm loss")))
        return self.iterations[-1]

    def _add_loss(self, label: str, value: str) -> None:
        while label in self.losses:  # A script may train more than once.
            label += ", again"
        self.losses[label] = value
