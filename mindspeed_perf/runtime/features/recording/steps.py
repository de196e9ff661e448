"""Connects the recorder to the loop's signals, and to the hooks inside a step."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from mindspeed_perf.runtime import notices
from mindspeed_perf.runtime.feature import Feature
from mindspeed_perf.runtime.features.recording.data import LoaderTiming
from mindspeed_perf.runtime.features.recording.forward import ForwardStep
from mindspeed_perf.runtime.features.recording.transfers import TransferTiming
from mindspeed_perf.runtime.hooks import Hook, hooks_at
from mindspeed_perf.runtime.recording import header, naming
from mindspeed_perf.runtime.recording.captures import Captures
from mindspeed_perf.runtime.recording.recorder import Recorder
from mindspeed_perf.runtime.recording.step import Detail
from mindspeed_perf.runtime.signals import Signals, StepCall
from mindspeed_perf.runtime.store import default_store
from mindspeed_perf.stacks import arguments, hook_targets, job_state, timer_names

_TORCH_LOADER = (hook_targets.Target("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__"),)


class StepRecording:
    def __init__(self, feature: Feature) -> None:
        self._feature = feature
        self._data = LoaderTiming(feature)
        self.forward_step = ForwardStep(feature, self._data)
        self._transfers = TransferTiming(feature)
        self._captures = Captures()
        self._launch: naming.LaunchName | None = None
        self.recorder: Recorder | None = None
        #: Where the launch before an in-process restart was recorded.
        self._earlier_folder: str | None = None
        self._parser: Any = None
        #: The model's config, in a loop on megatron.core alone.
        self._config: Any = None
        #: What the header was made from: the number of chunks, and whether there was a config.
        self._described: tuple[int, bool] | None = None
        self._ordered = True
        self._has_no_loader = False
        self._quiet_timers: Any = None

    @property
    def run_folder(self) -> str | None:
        return None if self._launch is None else self._launch.folder

    def connect(self, signals: Signals) -> None:
        feature = self._feature
        signals.job_started.connect(feature, self._job_started)
        signals.set_up_began.connect(feature, self._set_up_began)
        signals.timer_found.connect(feature, self._timer_found)
        signals.detail_began.connect(feature, self._detail_began)
        signals.detail_step_ended.connect(feature, self._detail_step_ended)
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
            *hooks_at(hook_targets.ADDING_ARGUMENTS, owners, self._wrap_adding_arguments),
            *hooks_at(hook_targets.PIPELINE_TRANSFER, owners, self._transfers.wrap_communicate, late=True),
            *hooks_at(hook_targets.PARAM_GATHER_WAIT, owners, self._transfers.wrap_param_wait, late=True),
            *hooks_at(_TORCH_LOADER, owners, self._data.wrap_loader_next, late=True),
            *hooks_at(hook_targets.CAPTURE_BEGIN, owners, self._captures.wrap_begin, late=True),
            *hooks_at(hook_targets.CAPTURE_END, owners, self._captures.wrap_end, late=True),
        ]

    def close(self) -> None:
        recorder, self.recorder = self.recorder, None
        if recorder is not None:
            recorder.close(wait=self._feature.active)

    def _wrap_adding_arguments(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Only the parser knows which arguments are enumerated choices, and Megatron does not keep it."""

        @functools.wraps(original)
        def add_arguments(*args: Any, **kwargs: Any) -> Any:
            self._parser = original(*args, **kwargs)
            return self._parser

        return add_arguments

    def _job_started(self) -> None:
        self._name_launch()
        if any(map(job_state.option, arguments.TRAINING_LENGTHS)):
            self._start()  # Now, so that a hang in the set-up leaves a heartbeat too.

    def _set_up_began(self) -> None:
        """A second set-up is an in-process restart, after which this process may have another rank."""
        recorder, self.recorder = self.recorder, None
        if recorder is not None:
            self._launch = self._described = None
            try:
                recorder.close_for_restart()
            finally:
                self._earlier_folder = recorder.writer.launch.folder

    def _timer_found(self, timer: object, level: object) -> None:
        if self._launch is None and self._earlier_folder is not None and default_store() is not None:
            self._job_started()  # The ranks have met again.

    def _name_launch(self) -> naming.LaunchName:
        if self._launch is None:
            self._launch = naming.propose(job_state.option(arguments.SAVE_FOLDER), self._earlier_folder)
            if notices.rank() == 0:
                model = arguments.model_shape(self._options().values)
                self._launch = naming.apart_from_other_models(self._launch, model)
        return self._launch

    def _options(self) -> header.Options:
        return header.read_options(self._parser, self._config)

    def _start(self) -> Recorder:
        if self.recorder is None:
            described = header.describe(self._feature.session.settings, self._options())
            self.recorder = Recorder(self._feature, self._name_launch(), described, self._captures)
            self._feature.session.signals.recording_began.emit(self.recorder)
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
        if self._config is None:
            self._config = config
            if self.recorder is not None:  # The job marks its own steps, and this one has begun.
                self._describe(self.recorder)
        module = sys.modules.get("megatron.core.timers")
        if config.timers is None and module is not None:
            self._quiet_timers = config.timers = self._quiet_timers or module.Timers(0, "minmax")
            call.at_end.callback(setattr, config, "timers", None)

    def _describe(self, recorder: Recorder) -> None:
        chunks = self.forward_step.chunks
        if self._described != (chunks, self._config is not None):
            self._described = (chunks, self._config is not None)
            recorder.writer.header = header.describe(self._feature.session.settings, self._options(), chunks)
            self._ordered = recorder.writer.header["schedule"] in arguments.ORDERED_SCHEDULES

    def _step_began(self, iteration: int) -> None:
        recorder, chunks = self._start(), self.forward_step.chunks
        self._describe(recorder)
        self._transfers.posted.clear()
        # The first rank must get its data from somewhere, though `train_step` was given none.
        layout = recorder.writer.header["layout"]
        reads_no_data = self._has_no_loader and bool(layout["pp_rank"] or layout["tp_rank"])
        recorder.begin_step(iteration, chunks if self._ordered else 0, reads_no_data)

    def _detail_began(self, detail: Detail) -> None:
        if self.recorder is not None:
            self.recorder.attach(detail)

    def _detail_step_ended(self, not_measured: dict[str, str], spent_s: float) -> None:
        if self.recorder is not None and self.recorder.step is not None:
            step = self.recorder.step
            step.figures.detail_step, step.figures.not_measured = True, not_measured
            step.own_cost_s += spent_s

    def _host_will_wait(self, span: object) -> None:
        if self.recorder is not None:
            self.recorder.reading.before_host_waits()

    def _graph_replayed(self, microbatches: int | None) -> None:
        if self.recorder is not None and self.recorder.step is not None:
            figures = self.recorder.step.figures
            figures.graph, figures.microbatches = True, microbatches
            notices.advise(
                "steps replay as one CUDA graph, which hides their forwards, backwards and transfers; "
                "step time, data wait, memory and what runs outside the graph are still recorded"
            )

    def _step_ended(self, iteration: int, loss: Any) -> None:
        recorder, sizes = self._start(), job_state.calculator()
        batch_size = getattr(sizes, "current_running_global_batch_size", None)
        # The recorder counts microbatches only in a schedule whose order it knows.
        if not self._ordered and recorder.step is not None and not recorder.step.figures.graph:
            recorder.step.figures.microbatches = job_state.microbatches()
        recorder.end_step(loss, batch_size or getattr(sizes, "current_global_batch_size", None))
        recorder.writer.send_to_wandb(iteration)

    def _phase_began(self, phase: str) -> None:
        if self.recorder is not None:
            self.recorder.begin_phase(phase)

    def _phase_ended(self, phase: str) -> None:
        if self.recorder is not None:
            self.recorder.end_phase(phase)

    def _raised(self, error: BaseException) -> None:
        if self.recorder is not None:
            self.recorder.note_error(error)
