"""The session holds the features: it starts them, keeps their hooks in place, and undoes them."""

from __future__ import annotations

import importlib
import os
from types import ModuleType
from typing import TYPE_CHECKING, Any, Callable, TypeVar

import wrapt

from mindspeed_perf import __version__
from mindspeed_perf.runtime import device, notices, settings
from mindspeed_perf.runtime.feature import Feature
from mindspeed_perf.runtime.features import FEATURES
from mindspeed_perf.runtime.guard import APPLIED, DISPLACED, PENDING, SKIPPED, Guard
from mindspeed_perf.runtime.hooks import HookSet
from mindspeed_perf.runtime.signals import Signals
from mindspeed_perf.runtime.timing import pool, registry, stopwatch
from mindspeed_perf.schema.errors import SettingError
from mindspeed_perf.stacks import hook_targets, job_state, releases

if TYPE_CHECKING:
    from mindspeed_perf.runtime.loop.steps import Steps

FeatureT = TypeVar("FeatureT", bound=Feature)
#: Every variable that a user can set.
SETTINGS = (settings.ENABLED, settings.STALL_S, *(one for feature in FEATURES for one in feature.settings))


def reasons_to_stay_off() -> dict[str, str]:
    """By feature, for those that the settings turn off. Raises on a bad setting."""
    if not settings.ENABLED.read():
        return {feature.key: "MINDSPEED_PERF=0" for feature in FEATURES}
    for setting in SETTINGS:
        setting.read()
    reasons = {feature.key: feature.why_off() for feature in FEATURES}
    return {key: reason for key, reason in reasons.items() if reason}


class Session:
    """It is applied at most once. Until then, and after `undo()`, every feature is skipped."""

    def __init__(self) -> None:
        self.signals = Signals()
        self.settings = SETTINGS
        self.features = [feature(self) for feature in FEATURES]
        self.applied = self.undone = False
        #: Guards the session's own work in the loop. It is no feature, so `status()` leaves it out.
        self._upkeep = Guard("hook upkeep")
        self._hooks = HookSet()
        self._steps: Steps | None = None
        self._started = False

    def feature(self, kind: type[FeatureT]) -> FeatureT:
        return next(feature for feature in self.features if isinstance(feature, kind))

    def is_on(self, name: str) -> bool:
        return any(feature.active for feature in self.features if feature.name == name)

    def apply(self) -> None:
        reasons = reasons_to_stay_off()
        for feature in self.features:
            if feature.name in reasons:
                feature.set(SKIPPED, reasons[feature.name])
            else:
                feature.set(PENDING, "Megatron has not been imported yet")
                _start_up(feature, feature.start)
        self.applied = settings.ENABLED.read()
        for name in hook_targets.EARLY_MODULES if self.applied else ():
            wrapt.register_post_import_hook(self._megatron_loaded, name)

    def undo(self) -> None:
        if not self.applied:
            return
        self.applied, self.undone = False, True
        self._upkeep.set(SKIPPED, "undone")
        self._hooks.close()
        try:
            for feature in self.features:
                feature.attempt(feature.release)  # While it is still on, so that it can finish its work.
        finally:
            for feature in self.features:
                feature.set(SKIPPED, "undone")

    def status(self) -> dict[str, dict[str, Any]]:
        if self._steps is not None:
            self._update_states()
        return {
            feature.name: {
                "state": feature.state,
                "reason": feature.reason,
                "counters": dict(feature.counters),
            }
            for feature in self.features
        }

    def steps(self) -> Steps:
        """Connects the features to the loop, the first time that Megatron or `record_step` needs them."""
        if self._steps is None:
            from mindspeed_perf.runtime.loop.hooks import hook_loop

            # Old MindSpeed probes every module for `get_num_microbatches` while it iterates over sys.modules.
            # Our package's lazy import of that name would break the loop.
            importlib.import_module("mindspeed_perf.microbatches")
            for feature in self.features:
                _start_up(feature, feature.connect, self.signals)
                self._hooks.add(feature.attempt(feature.hooks) or ())
            self._steps = hook_loop(
                self.signals,
                self.features,
                self._hooks,
                self._upkeep,
                self._at_rare_lookup,
                self._before_step,
            )
        return self._steps

    def _megatron_loaded(self, module: ModuleType) -> None:
        if not self.applied:
            return
        try:
            self.steps()
            self._hooks.install(late=False)
        except SettingError:
            raise
        except Exception as error:  # An exception in an import hook would fail the user's import.
            for feature in self.features:
                if feature.active and feature.needs_megatron:
                    feature.fail(error)

    def _at_rare_lookup(self) -> None:
        self._hooks.install(late=True)
        if not self._started and _ranks_have_met():
            self._start()

    def _before_step(self) -> None:
        if not self._started:
            self._hooks.install(late=True)
            self._start()
        elif self._hooks.any_displaced():
            self._hooks.install(late=True)
            self._update_states()

    def _start(self) -> None:
        self._started = True
        self.signals.job_started.emit()
        for feature in self.features:
            if feature.state == DISPLACED:
                feature.set(PENDING, "")  # So that it is reported now, if it still is displaced.
        self._update_states()
        notices.announce(self._start_up_line())

    def _update_states(self) -> None:
        for feature in self.features:
            hooks = self._hooks.of(feature) if feature.active else []
            lost = [hook.label for hook in hooks if hook.displaced]
            placed = dict.fromkeys(hook.label.rpartition(".")[2] for hook in hooks if hook.in_place)
            if lost:
                reason = f"another library replaced {', '.join(lost)}"
                if feature.state != DISPLACED and self._started:
                    notices.warn(f"{feature.name} is displaced: {reason}")
                feature.set(DISPLACED, reason)
            elif placed or (hooks and feature.follows_steps and self._started):
                feature.set(APPLIED, "hooked " + (", ".join(placed) or "record_step"))
            elif hooks:
                feature.set(PENDING, "the Megatron module that it hooks has not been imported yet")

    def _start_up_line(self) -> str:
        chosen, megatron = device.current(), releases.installed()
        applied = [feature for feature in self.features if feature.state == APPLIED]
        parts = [
            __version__,
            f"device {chosen.kind}" + (f" ({chosen.name()})" if chosen.is_initialized() else ""),
            f"Megatron {megatron.version if megatron else 'absent'}",
            "on: " + (", ".join(feature.describe() for feature in applied) or "nothing"),
            *(feature.announcement() for feature in self.features if feature.active),
        ]
        return " | ".join(filter(None, parts))


def _start_up(feature: Feature, action: Callable[..., None], *arguments: Any) -> None:
    """As `attempt`, but a bad setting stops the job."""
    try:
        if feature.active:
            action(*arguments)
    except SettingError:
        raise
    except Exception as error:
        feature.fail(error)


def _ranks_have_met() -> bool:
    if notices.initialized_distributed():
        return True
    return "WORLD_SIZE" not in os.environ and job_state.arguments() is None


_current = Session()


def current() -> Session:
    return _current


def apply() -> None:
    global _current
    if _current.undone:
        _current = Session()
    if not _current.applied:
        _current.apply()


def undo() -> None:
    """Put back everything that the patch replaced."""
    _current.undo()


def status() -> dict[str, dict[str, Any]]:
    """Each patch's `state`, the `reason` for it, and its `counters`."""
    return _current.status()


def renew() -> None:
    """A fresh session, and fresh globals for the hot path, as in a new process."""
    global _current
    try:
        _current.undo()
    finally:
        _current = Session()
        for owner in (device, notices, pool.POOL, stopwatch.TIMELINE, registry):
            owner.forget()
