"""The sinks for Megatron's own TensorBoard and W&B writers."""

from __future__ import annotations

from typing import ClassVar, Sequence

from mindspeed_perf.runtime.recording.sink import FinishedStep
from mindspeed_perf.schema.spans import COMMUNICATION_KEYS
from mindspeed_perf.schema.step_figures import StepFigures
from mindspeed_perf.stacks import arguments, job_state

_PREFIX = "mindspeed_perf/"


class TensorBoardSink:
    name: ClassVar[str] = "TensorBoard output"

    def write(self, steps: Sequence[FinishedStep]) -> None:
        board = job_state.megatron_global("_GLOBAL_TENSORBOARD_WRITER")
        if board is None:
            return
        for figures in _due(steps):
            for name, value in _scalars(figures).items():
                board.add_scalar(name, value, figures.step)

    def close(self) -> None:
        board = job_state.megatron_global("_GLOBAL_TENSORBOARD_WRITER")
        if board is not None:
            board.flush()


class WandbSink:
    name: ClassVar[str] = "W&B output"

    def __init__(self) -> None:
        self._unsent: dict[str, float] | None = None

    def write(self, steps: Sequence[FinishedStep]) -> None:
        if job_state.megatron_global("_GLOBAL_WANDB_WRITER") is not None:
            for figures in _due(steps)[-1:]:
                self._unsent = {**_scalars(figures), _PREFIX + "step": figures.step}

    def send(self, iteration: int) -> None:
        """From the training thread and at its iteration, because W&B drops whatever arrives out of order."""
        scalars, self._unsent = self._unsent, None
        wandb = job_state.megatron_global("_GLOBAL_WANDB_WRITER") if scalars else None
        if wandb is not None:
            wandb.log(scalars, iteration)

    def close(self) -> None:
        self._unsent = None


def _due(steps: Sequence[FinishedStep]) -> list[StepFigures]:
    interval = job_state.option(arguments.DASHBOARD_INTERVAL) or 1
    return [step.figures for step in steps if step.figures.step % interval == 0]


def _scalars(figures: StepFigures) -> dict[str, float]:
    sums = figures.device_ms
    scalars = {f"{kind}_ms": sums.get(kind) for kind in ("forward", "backward", "data", "optimizer")}
    scalars["communication_ms"] = figures.device_total_ms(COMMUNICATION_KEYS)
    scalars.update(step_ms=figures.step_ms, gc_ms=figures.host_ms.get("gc"), tokens=figures.tokens)
    scalars["peak_allocated_bytes"] = figures.memory.peak_allocated_bytes if figures.memory else None
    for name, timer in figures.timers.items():
        scalars[f"timers/{name}/host_ms"] = timer.host_ms
        scalars[f"timers/{name}/device_ms"] = timer.device_ms
    return {_PREFIX + name: value for name, value in scalars.items() if value is not None}
