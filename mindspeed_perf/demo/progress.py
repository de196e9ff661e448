"""Shows Megatron's log as progress, losses and timers."""

from __future__ import annotations

from mindspeed_perf.stacks.training_log import TrainingLog

_BAR_WIDTH = 20
_TAIL_LINES = 40
_OUR_PREFIX = "[mindspeed_perf]"


class Progress:
    def __init__(self, shows_steps: bool = True) -> None:
        self._shows_steps = shows_steps
        self.log = TrainingLog(_TAIL_LINES)
        self.run_directory: str | None = None

    def show(self, line: str) -> None:
        """Takes one line of the log, and prints what matters in it."""
        step = self.log.read(line)
        if _OUR_PREFIX in line:
            self.run_directory = line.partition("| run directory ")[2] or self.run_directory
            print(line[line.index(_OUR_PREFIX) :].rstrip(), flush=True)
        elif self._shows_steps and step and step.lm_loss is not None:
            count = f"{step.number:>{len(str(step.total))}}/{step.total}"
            bar = ("#" * (_BAR_WIDTH * step.number // step.total)).ljust(_BAR_WIDTH, ".")
            print(f"step {count} [{bar}] loss {step.lm_loss:.3f} {step.step_ms:7.1f} ms/step", flush=True)

    def summary(self) -> list[str]:
        lines = []
        if self.log.timers_ms:
            width = max(map(len, self.log.timers_ms))
            lines += ["", "Megatron's timers at the last report, in ms per step across ranks:"]
            lines.append(f"  {'':<{width}} {'min':>9} {'max':>9}")
            for name, (least_ms, most_ms) in self.log.timers_ms.items():
                lines.append(f"  {name:<{width}} {least_ms:9.2f} {most_ms:9.2f}")
        steps = [step for step in self.log.iterations if step.lm_loss is not None]
        ends = [steps[0], steps[-1]] if len(steps) > 1 else steps
        losses = [f"{step.lm_loss:.3f} at step {step.number}" for step in ends]
        if self.log.validation_loss is not None:
            losses.append(f"{self.log.validation_loss:.3f} on held-out text")
        if losses:
            lines += ["", f"Loss: {', '.join(losses)}"]
        return lines
