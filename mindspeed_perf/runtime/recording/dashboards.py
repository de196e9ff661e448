"""Sends a step's figures to Megatron's own TensorBoard and W&B writers."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.runtime import job
from mindspeed_perf.schema.spans import COMMUNICATION_KEYS

_PREFIX = "mindspeed_perf/"


class Dashboards:
    def __init__(self) -> None:
        self._for_wandb: dict[str, float] | None = None

    def log_to_wandb(self, iteration: int) -> None:
        """From the training thread and at its iteration, because W&B drops whatever arrives out of order."""
        figures, self._for_wandb = self._for_wandb, None
        wandb = job.megatron_global("_GLOBAL_WANDB_WRITER") if figures else None
        if wandb is not None:
            wandb.log(figures, iteration)

    def publish(self, line: dict[str, Any]) -> None:
        """On the writer's thread, so that a slow TensorBoard folder cannot hold up a step."""
        board = job.megatron_global("_GLOBAL_TENSORBOARD_WRITER")
        if board is None and job.megatron_global("_GLOBAL_WANDB_WRITER") is None:
            return
        if line["step"] % job.option("tensorboard_log_interval", 1):
            return
        sums = line["device_ms"]
        figures = {f"{kind}_ms": sums.get(kind) for kind in ("forward", "backward", "data", "optimizer")}
        transfers_ms = [sums[kind] for kind in COMMUNICATION_KEYS if kind in sums]
        figures["communication_ms"] = sum(transfers_ms) if transfers_ms and None not in transfers_ms else None
        figures.update(step_ms=line["step_ms"], gc_ms=line["host_ms"].get("gc"), tokens=line["tokens"])
        figures["peak_allocated_bytes"] = (line.get("memory") or {}).get("peak_allocated_bytes")
        named = {_PREFIX + name: value for name, value in figures.items() if value is not None}
        self._for_wandb = {**named, _PREFIX + "step": line["step"]}
        if board is not None:
            for name, value in named.items():
                board.add_scalar(name, value, line["step"])
            if line.get("last"):
                board.flush()
