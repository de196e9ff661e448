"""Boils Megatron's log down to progress, losses and timers."""

from __future__ import annotations

import re

_BAR_WIDTH = 20
_OUR_PREFIX = "[mindspeed_perf]"
_STEP = re.compile(r"iteration +(\d+)/ *(\d+) \|.*?per iteration \(ms\): ([\d.]+).*?lm loss: (\S+)")
_VALIDATION = re.compile(r"validation loss at .*?lm loss value: (\S+)")
_TIMER_HEADING = "time across ranks (ms)"
_TIMER = re.compile(r"^ +(\S+?) ?\.*: \(([\d.]+), ([\d.]+)\)")


class Progress:
    def __init__(self) -> None:
        self.losses: dict[int, float] = {}
        self.run_directory: str | None = None
        self._validation_loss: float | None = None
        self._step_timers: dict[str, tuple[float, float]] = {}
        self._table: dict[str, tuple[float, float]] = {}

    def read(self, line: str) -> str | None:
        """Take one line of the log, and return what to show for it."""
        if _OUR_PREFIX in line:
            self.run_directory = line.partition("| run directory ")[2].rstrip("\n") or self.run_directory
            return line[line.index(_OUR_PREFIX) :].rstrip()
        if step := _STEP.search(line):
            done, total, loss = int(step[1]), int(step[2]), float(step[4])
            self.losses[done] = loss
            bar = ("#" * (_BAR_WIDTH * done // total)).ljust(_BAR_WIDTH, ".")
            return f"step {done:>{len(step[2])}}/{total} [{bar}] loss {loss:.3f} {step[3]:>7} ms/step"
        if validation := _VALIDATION.search(line):
            self._validation_loss = float(validation[1])
        elif _TIMER_HEADING in line:
            self._table = {}
        elif timer := _TIMER.match(line):
            self._table[timer[1]] = float(timer[2]), float(timer[3])
            # Start-up and evaluation print tables too.
            if timer[1] == "forward-backward":
                self._step_timers = self._table
        return None

    def summary(self) -> list[str]:
        lines = []
        if self._step_timers:
            width = max(map(len, self._step_timers))
            lines += ["", "Megatron's timers at the last report, in ms per step across ranks:"]
            lines.append(f"  {'':<{width}} {'min':>9} {'max':>9}")
            for name, (least_ms, most_ms) in self._step_timers.items():
                lines.append(f"  {name:<{width}} {least_ms:9.2f} {most_ms:9.2f}")
        if self.losses:
            first, last = min(self.losses), max(self.losses)
            lines += ["", f"Loss: {self.losses[first]:.3f} at step {first}"]
            if last != first:
                lines[-1] += f", {self.losses[last]:.3f} at step {last}"
            if self._validation_loss is not None:
                lines[-1] += f", {self._validation_loss:.3f} on held-out text"
        return lines
