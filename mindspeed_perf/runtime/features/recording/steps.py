"""Connects the recorder to the loop's signals, and to the hooks inside a step."""

from __future__ import annotations

import sys
from typing import Any

from mindspeed_perf.runtime import job, notices
from mindspeed_perf.runtime.feature import Feature
from mindspeed_perf.runtime.features.recording.data import DataWait
from mindspeed_perf.runtime.features.recording.forward import ForwardStep
from mindspeed_perf.runtime.features.recording.transfers import Transfers
from mindspeed_perf.runtime.hooks import Hook, hooks_at
from mindspeed_perf.runtime.recording import header, naming
from mindspeed_perf.runtime.recording.dashboards import Dashboards
from mindspeed_perf.runtime.recording.recorder import Recorder
from mindspeed_perf.runtime.signals import Signals, StepCall
from mindspeed_perf.stacks import hook_targets, timer_names

_KNOWN_SCHEDULES = ("none", "1f1b", "interleaved")
_TORCH_LOADER = (hook_targets.Target("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__"),)


class StepRecording:
    def __init__(self, feature: Feature) -> None:
        self._feature = feature
        self._data = DataWait(feature)
        self.forward_step = ForwardStep(feature, self._data)
        self._transfers = Transfers(feature)
        self._dashboards = Dashboards()
        self._launch: naming.LaunchName | None = None
        self.recorder: Recorder | None = None
        self._described_chunks: int | None = None
        self._ordered = True
        self._has_no_loader = False
        self._quiet_timers: Any = None

    @property
    def run_folder(self) -> str | None:
        return None if self._launch is None else self._launch.folder

    def connect(self, signals: Signals) -> None:
        feature = self._feature
        signals.job_started.connect(feature, self._job_started)
        signals.step_called.connect(feature, self._step_called)
        signals.forward_only_called.connect(feature, self._data.pause)
        signals.step_began.connect(feature, self._step_began)
        signals.step_ended.connect(feature, self._step_ended)
        signals.phase_began.connect(feature, self._phase_began)
        signals.phase_ended.connect(feature, self._phase_ended)
        signals.raised.connect(feature, self._raised)
        signals.graph_replayed.connect(feature, self._graph_replayed)
        for name in timer_names.WAITING_FOR_DEVICE:
            signals.timer_started[name].connect(feature, self._host_will_wait)

    def hooks(self) -> list[Hook]:
        owners = [self._feature]
        return [
            *hooks_at(hook_targets.PIPELINE_TRANSFER, owners, self._transfers.wrap_communicate, late=True),
            *hooks_at(hook_targets.PARAM_GATHER_WAIT, owners, self._transfers.wrap_param_wait, late=True),
            *hooks_at(_TORCH_LOADER, owners, self._data.wrap_loader_next, late=True),
        ]

    def close(self) -> None:
        recorder, self.recorder = self.recorder, None
        if recorder is not None:
            recorder.close(wait=self._feature.active)

    def _job_started(self) -> None:
        self._launch = naming.propose(job.option("save"))
        if job.option("train_iters") or job.option("train_samples"):
            self._start()  # Now, so that a hang in the set-up leaves a heartbeat too.

    def _start(self) -> Recorder:
        if self.recorder is None:
            self._launch = self._launch or naming.propose(job.option("save"))
            facts = header.describe(self._feature.session.settings)
            self.recorder = Recorder(self._feature, self._launch, facts, self._dashboards.publish)
        return self.recorder

    def _step_called(self, call: StepCall) -> None:
        forward_step, loaders, model = map(call.get, ("forward_step_func", "data_iterator", "model"))
        if callable(forward_step):
            call.replace("forward_step_func", self.forward_step.around(forward_step, model))
        iterators = loaders if isinstance(loaders, list) else [loaders]
        self._has_no_loader = call.is_train_step and all(iterator is None for iterator in iterators)
        self._data.watch_step(call)
        if not call.is_train_step:
            self._lend_timers(call, model)

    def _lend_timers(self, call: StepCall, model: Any) -> None:
        """A loop on megatron.core alone often has no timers, and the schedule's spans come from them."""
        first_chunk = model[0] if isinstance(model, list) else model
        config = sys.modules["megatron.core.utils"].get_model_config(first_chunk)
        module = sys.modules.get("megatron.core.timers")
        if config.timers is None and module is not None:
            self._quiet_timers = config.timers = self._quiet_timers or module.Timers(0, "minmax")
            call.at_end.callback(setattr, config, "timers", None)

    def _step_began(self, iteration: int) -> None:
        recorder, chunks = self._start(), self.forward_step.chunks
        if chunks != self._described_chunks:
            self._described_chunks = chunks
            recorder.writer.header = header.describe(self._feature.session.settings, chunks)
            self._ordered = recorder.writer.header["schedule"] in _KNOWN_SCHEDULES
        self._transfers.posted.clear()
        # The first rank must get its data from somewhere, though `train_step` was given none.
        layout = recorder.writer.header["layout"]
        reads_no_data = self._has_no_loader and bool(layout["pp_rank"] or layout["tp_rank"])
        recorder.begin_step(iteration, chunks if self._ordered else 0, reads_no_data)

    def _host_will_wait(self, span: object) -> None:
        if self.recorder is not None:
            self.recorder.reading.before_host_waits()

    def _graph_replayed(self, microbatches: int | None) -> None:
        if self.recorder is not None and self.recorder.step is not None:
            self.recorder.step.facts.update(graph=True, microbatches=microbatches)
            notices.advise(
                "steps replay as one CUDA graph, which hides their forwards, backwards and transfers; "
                "step time, data wait, memory and what runs outside the graph are still recorded"
            )

    def _step_ended(self, iteration: int, loss: Any) -> None:
        sizes = job.calculator()
        batch_size = getattr(sizes, "current_running_global_batch_size", None)
        facts = {"batch_size": batch_size or getattr(sizes, "current_global_batch_size", None)}
        if not self._ordered:  # The recorder counts microbatches only in a schedule whose order it knows.
            facts["microbatches"] = getattr(sizes, "num_micro_batches", None)
        self._start().end_step(loss, facts)
        self._dashboards.log_to_wandb(iteration)

    def _phase_began(self, phase: str) -> None:
        if self.recorder is not None:
            self.recorder.begin_phase(phase)

    def _phase_ended(self, phase: str) -> None:
        if self.recorder is not None:
            self.recorder.end_phase(phase)

    def _raised(self, error: BaseException) -> None:
        if self.recorder is not None:
            self.recorder.note_error(error)
