"""Which hook goes where, and when.

Early hooks go in as Megatron's modules load. Late ones wait for the first timer lookup, by which
time MindSpeed has replaced what it replaces, and are checked again before every step.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from typing import Any, Callable, Iterable

from mindspeed_perf import __version__, device, features, notices, settings
from mindspeed_perf.adapter import calculator, data, job, missing_loop, releases, signals, timers, transfers
from mindspeed_perf.adapter.cleaning import Cleaner
from mindspeed_perf.adapter.garbage import GarbageSchedule
from mindspeed_perf.adapter.hooks import Hook
from mindspeed_perf.adapter.loop import Loop
from mindspeed_perf.adapter.recording import Recording, start_markers
from mindspeed_perf.features import GC, MARKERS, MEMORY, MICROBATCHES, RECORDING, TIMERS
from mindspeed_perf.timing.stopwatch import TIMELINE

# Old MindSpeed probes every module for `get_num_microbatches` while it iterates over sys.modules.
# Our package's lazy import of that name would break the loop.
importlib.import_module("mindspeed_perf.microbatches")

_TIMER_MODULES = ("megatron.core.timers", "megatron.timers")
# MindSpeed-LLM's loops hold copies of these functions, which may differ from Megatron's.
_TRAINING_MODULES = (
    "megatron.training.training",
    "megatron.training",
    "mindspeed_llm.training.training",
    "modellink.training.training",
    "modellink.training",
)
_CHECKPOINT_MODULES = ("megatron.training.checkpointing", "megatron.checkpointing", *_TRAINING_MODULES)
_LOOP_FEATURES = (MEMORY, RECORDING, MARKERS, GC)
_SCHEDULES = "megatron.core.pipeline_parallel.schedules"
_GRAPHS = "megatron.core.full_cuda_graph"
_P2P = "megatron.core.pipeline_parallel.p2p_communication"
_BUFFERS = "megatron.core.distributed.param_and_grad_buffer"
_PATCHER = ("MindSpeedPatchesManager.apply_patches", "MindSpeedPatchesManager.remove_patches")
_PARAM_WAITS = (
    (_BUFFERS, "_ParamAndGradBucketGroup.finish_param_sync"),
    (_BUFFERS, "ParamAndGradBucketGroup.finish_param_sync"),
    ("megatron.core.optimizer.distrib_optimizer", "DistributedOptimizer._finish_param_sync_helper"),
)


class _Session:
    """Lives from Megatron's import until `undo()`."""

    def __init__(self) -> None:
        self.found = releases.installed()
        releases.check_ml_version(self.found)
        self.started = False
        self.removed = False
        self._is_late = False
        self.lookup = timers.Lookup(self._at_lookup)
        self.loop = Loop(self._before_step)
        self.recording = Recording(self.found.version if self.found else None, self.loop.forward_step)
        self._in_mindspeeds_way = [*self._loop_hooks(), *self._recording_hooks()]
        self.hooks = [
            *self._calculator_hooks(),
            *self._timer_hooks(),
            *self._in_mindspeeds_way,
            *(Hook(_LOOP_FEATURES, "mindspeed.patch_utils", path, self._step_aside) for path in _PATCHER),
        ]
        if self.found is None or not self.found.has_module(self.found.layout.builder_module):
            MICROBATCHES.set(features.SKIPPED, "this Megatron has no calculator; the built-in one is used")
        signals.timer_stopped["load-checkpoint"].connect(MEMORY, lambda span: signals.job_resumed.emit())
        if GC.active:
            GarbageSchedule().connect()  # Before cleaning, which can then release what a collection frees.
        if MEMORY.active:
            Cleaner().connect()
        signals.job_started.connect(MARKERS, start_markers)
        signals.step_ended.connect(RECORDING, self.lookup.close_shadows)
        self.recording.connect()
        # After recording, which first notes the spans that were open.
        signals.raised.connect(RECORDING, self.lookup.interrupt_shadows)

    def _calculator_hooks(self) -> list[Hook]:
        if self.found is None:
            return []
        layout = self.found.layout
        hooks = [Hook((MICROBATCHES,), layout.builder_module, layout.builder, calculator.wrap_builder)]
        if layout.ignores_rampup:
            for name in ("init_num_microbatches_calculator", "reconfigure_num_microbatches_calculator"):
                hooks.append(Hook((MICROBATCHES,), layout.builder_module, name, calculator.wrap_configurer))
        return hooks

    def _timer_hooks(self) -> list[Hook]:
        hooks = []
        for module in _TIMER_MODULES:
            hooks += [
                # Someone who installs a Timer of their own wants it used, so that is only reported.
                Hook((TIMERS,), module, "Timer", timers.wrap_timer_class, put_back=False),
                Hook((TIMERS, *_LOOP_FEATURES), module, "Timers.__call__", self.lookup.wrap),
                Hook((TIMERS,), module, "Timers.write", self.lookup.wrap_write),
            ]
        wrap = self._wrap_set_timers
        return hooks + [Hook((TIMERS,), module, "_set_timers", wrap) for module in job.GLOBAL_VARS_MODULES]

    def _loop_hooks(self) -> list[Hook]:
        targets: list[tuple[str, str, Callable[..., Any]]] = [
            *((module, "train_step", self.loop.wrap_train_step) for module in _TRAINING_MODULES),
            *((module, "evaluate", self.loop.wrap_evaluate) for module in _TRAINING_MODULES),
            *((module, "save_checkpoint", self.loop.wrap_checkpoint) for module in _CHECKPOINT_MODULES),
        ]
        return [Hook(_LOOP_FEATURES, module, name, wrap, late=True) for module, name, wrap in targets]

    def _recording_hooks(self) -> list[Hook]:
        schedules = ("no_pipelining", "pipelining_without_interleaving", "pipelining_with_interleaving")
        late: list[tuple[str, str, Callable[..., Any]]] = [
            (_P2P, "_communicate", transfers.wrap_communicate),
            (_P2P, "P2PCommunicator._communicate", transfers.wrap_communicate),
            *((module, path, transfers.wrap_param_wait) for module, path in _PARAM_WAITS),
            ("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__", data.wrap_loader_next),
        ]
        return [
            # Early, since a loop on megatron.core alone may never look a timer up.
            *(
                Hook((RECORDING, GC), _SCHEDULES, f"forward_backward_{name}", self.loop.wrap_schedule)
                for name in schedules
            ),
            Hook((RECORDING, GC), _GRAPHS, "FullCudaGraphWrapper.__call__", self.loop.wrap_graph),
            *(Hook((RECORDING,), module, path, wrap, late=True) for module, path, wrap in late),
        ]

    def _wrap_set_timers(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def set_timers(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self.install(late=True)
            signals.job_resumed.emit()
            return result

        return set_timers

    def _step_aside(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """MindSpeed's `repatch` finds its functions by identity, so it must not meet our wrappers.

        It would overwrite its own step with Megatron's, and erase the hooks that put the others back.
        """

        @functools.wraps(original)
        def change_patches(*args: Any, **kwargs: Any) -> Any:
            _for_each(self._in_mindspeeds_way, Hook.remove)
            try:
                return original(*args, **kwargs)
            finally:
                self.install(late=self._is_late)

        return change_patches

    def install(self, late: bool) -> None:
        if not self.removed:
            self._is_late |= late
            due = [hook for hook in self.hooks if late or not hook.late]
            wanted = (hook for hook in due if any(feature.active for feature in hook.features))
            _for_each(wanted, Hook.install)

    def update_states(self) -> None:
        for feature in features.ALL:
            if not feature.active:
                continue
            own = [hook for hook in self.hooks if feature in hook.features]
            lost = [hook.label for hook in own if hook.displaced]
            placed = [hook.label.rpartition(".")[2] for hook in own if hook.in_place]
            if lost:
                reason = f"another library replaced {', '.join(lost)}"
                if feature.state != features.DISPLACED and self.started:
                    notices.warn(f"{feature.name} is displaced: {reason}")
                feature.set(features.DISPLACED, reason)
            elif placed or (feature in (RECORDING, GC) and self.started):
                feature.set(features.APPLIED, "hooked " + (", ".join(dict.fromkeys(placed)) or "record_step"))
            elif own:
                feature.set(features.PENDING, "the Megatron module that it hooks has not been imported yet")

    def _at_lookup(self) -> None:
        self.install(late=True)
        if not self.started and _ranks_have_met():
            self._start()

    def _before_step(self) -> None:
        missing_loop.stop_watching()
        if not self.started:
            self.install(late=True)
            self._start()
        elif any(hook.displaced for hook in self.hooks):
            self.install(late=True)
            self.update_states()
        if not RECORDING.active:
            self.recording.close()

    def _start(self) -> None:
        if self.removed:
            return
        self.started = True
        signals.job_started.emit()
        for feature in features.ALL:
            if feature.state == features.DISPLACED:
                feature.set(features.PENDING, "")  # So that it is reported now, if it still is displaced.
        self.update_states()
        features.UPKEEP.attempt(lambda: notices.announce(self._summary()))

    def _summary(self) -> str:
        chosen = device.current()
        where = f"{chosen.kind} ({chosen.name()})" if chosen.is_initialized() else chosen.kind
        details = {MEMORY: f" ({settings.CLEAN.read()})", GC: f" ({settings.GC.read()})"}
        on = [
            feature.name + details.get(feature, "")
            for feature in features.ALL
            if feature.state == features.APPLIED
        ]
        version = self.found.version if self.found else "absent"
        parts = [__version__, f"device {where}", f"Megatron {version}", f"on: {', '.join(on) or 'nothing'}"]
        if RECORDING.active and self.recording.launch is not None:
            parts.append(f"run directory {self.recording.launch.folder}")
        return " | ".join(parts)


def _for_each(hooks: Iterable[Hook], action: Callable[[Hook], object]) -> None:
    for hook in hooks:
        try:
            action(hook)
        except Exception as error:
            for feature in hook.features:
                if feature.active:
                    feature.fail(error)


def _ranks_have_met() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return True
    return "WORLD_SIZE" not in os.environ and job.arguments() is None


_session: _Session | None = None


def session() -> _Session:
    global _session
    if _session is None:
        _session = _Session()
    return _session


def update_states() -> None:
    if _session is not None:
        _session.update_states()


def remove() -> None:
    global _session
    ending, _session = _session, None
    for signal in signals.everything():
        signal.clear()
    if ending is not None:
        ending.removed = True
        ending.lookup.forget()
        for hook in reversed(ending.hooks):
            hook.remove()
        ending.recording.close()  # Last, since the job's device error may surface here.
    TIMELINE.forget()
