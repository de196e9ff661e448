"""Connects the recorder to the loop's signals, and its figures to Megatron's dashboards."""

from __future__ import annotations

from typing import Any

from mindspeed_perf import device, notices
from mindspeed_perf import run_format as rf
from mindspeed_perf.adapter import calculator, job, run_facts, signals, transfers
from mindspeed_perf.adapter.forward import ForwardStep
from mindspeed_perf.features import MARKERS, RECORDING, SKIPPED
from mindspeed_perf.recording import naming
from mindspeed_perf.recording.recorder import Recorder
from mindspeed_perf.timing.stopwatch import TIMELINE

_KNOWN_SCHEDULES = ("none", "1f1b", "interleaved")
# Megatron's NaN check and its gradient norm wait for the device inside these.
_BEFORE_THE_HOST_WAITS = ("all-grads-sync", "optimizer")
_PREFIX = "mindspeed_perf/"


class Recording:
    def __init__(self, megatron_version: str | None, forward_step: ForwardStep) -> None:
        self._megatron_version = megatron_version
        self._forward_step = forward_step
        self.launch: naming.Launch | None = None
        self._recorder: Recorder | None = None
        self._described_chunks: int | None = None
        self._ordered = True
        self._for_wandb: dict[str, float] | None = None

    def connect(self) -> None:
        signals.job_started.connect(RECORDING, self._job_started)
        signals.step_began.connect(RECORDING, self._step_began)
        signals.step_ended.connect(RECORDING, self._step_ended)
        signals.phase_began.connect(RECORDING, self._phase_began)
        signals.phase_ended.connect(RECORDING, self._phase_ended)
        signals.raised.connect(RECORDING, self._raised)
        signals.graph_replayed.connect(RECORDING, self._graph_replayed)
        for name in _BEFORE_THE_HOST_WAITS:
            signals.timer_started[name].connect(RECORDING, self._host_will_wait)

    def close(self) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            recorder.close(wait=RECORDING.active)

    def _job_started(self) -> None:
        self.launch = naming.propose(job.option("save"))
        if job.option("train_iters") or job.option("train_samples"):
            self._start()  # Now, so that a hang in the set-up leaves a heartbeat too.

    def _start(self) -> Recorder:
        if self._recorder is None:
            self.launch = self.launch or naming.propose(job.option("save"))
            self._recorder = Recorder(self.launch, run_facts.header(self._megatron_version), self._publish)
        return self._recorder

    def _step_began(self, iteration: int, sees_loader: bool) -> None:
        recorder, chunks = self._start(), self._forward_step.chunks
        if chunks != self._described_chunks:
            self._described_chunks = chunks
            recorder.writer.header = run_facts.header(self._megatron_version, chunks)
            self._ordered = recorder.writer.header["schedule"] in _KNOWN_SCHEDULES
        transfers.posted.clear()
        recorder.begin_step(iteration, chunks if self._ordered else 0, sees_loader)

    def _host_will_wait(self, span: object) -> None:
        if self._recorder is not None:
            self._recorder.reading.before_host_waits()

    def _graph_replayed(self, microbatches: int | None) -> None:
        if self._recorder is not None and self._recorder.step is not None:
            self._recorder.step.facts.update(graph=True, microbatches=microbatches)
            notices.advise(
                "steps replay as one CUDA graph, which hides their forwards, backwards and transfers; "
                "step time, data wait, memory and what runs outside the graph are still recorded"
            )

    def _step_ended(self, iteration: int, loss: Any) -> None:
        sizes = calculator.installed_calculator()
        batch_size = getattr(sizes, "current_running_global_batch_size", None)
        batch_size = batch_size or getattr(sizes, "current_global_batch_size", None)
        facts = {"batch_size": batch_size}
        if not self._ordered:  # The recorder counts microbatches only in a schedule whose order it knows.
            facts["microbatches"] = getattr(sizes, "num_micro_batches", None)
        self._start().end_step(loss, facts)
        figures, self._for_wandb = self._for_wandb, None
        wandb = job.megatron_global("_GLOBAL_WANDB_WRITER") if figures else None
        if wandb is not None:
            # From this thread and at this iteration, because W&B drops whatever arrives out of order.
            wandb.log(figures, iteration)

    def _phase_began(self, phase: str) -> None:
        if self._recorder is not None:
            self._recorder.begin_phase(phase)

    def _phase_ended(self, phase: str) -> None:
        if self._recorder is not None:
            self._recorder.end_phase(phase)

    def _raised(self, error: BaseException) -> None:
        if self._recorder is not None:
            self._recorder.note_error(error)

    def _publish(self, line: dict[str, Any]) -> None:
        """On the writer's thread, so that a slow TensorBoard folder cannot hold up a step."""
        board = job.megatron_global("_GLOBAL_TENSORBOARD_WRITER")
        if board is None and job.megatron_global("_GLOBAL_WANDB_WRITER") is None:
            return
        if line["step"] % job.option("tensorboard_log_interval", 1):
            return
        sums = line["device_ms"]
        figures = {f"{kind}_ms": sums.get(kind) for kind in ("forward", "backward", "data", "optimizer")}
        transfers_ms = [sums[kind] for kind in rf.COMMUNICATION_KINDS if kind in sums]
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


def start_markers() -> None:
    TIMELINE.ranges = device.current().ranges()
    if TIMELINE.ranges is None:
        MARKERS.set(SKIPPED, "this device has no profiler ranges")
