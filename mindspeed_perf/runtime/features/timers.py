"""Replaces Megatron's `Timer` with one that measures levels 1 and 2 by device events."""

from __future__ import annotations

import copyreg
import functools
import sys
import time
from typing import Any, Callable, ClassVar

from mindspeed_perf.runtime import device, notices
from mindspeed_perf.runtime.feature import Feature, FeatureHost
from mindspeed_perf.runtime.hooks import Hook, hooks_at
from mindspeed_perf.runtime.signals import Signals
from mindspeed_perf.runtime.timing.pool import EVENTS, POOL
from mindspeed_perf.runtime.timing.registry import MEGATRON_WATCHES
from mindspeed_perf.runtime.timing.stopwatch import Stopwatch
from mindspeed_perf.schema.spans import Trait
from mindspeed_perf.stacks import hook_targets, timer_names
from mindspeed_perf.stacks.timer_names import kind_of


class EventTimers(Feature):
    key = "timers"
    settings = (EVENTS,)

    def __init__(self, session: FeatureHost) -> None:
        super().__init__(session)
        self._hidden_levels: dict[str, int] = {}
        self._told_level = False

    def start(self) -> None:
        POOL.guard = self

    def connect(self, signals: Signals) -> None:
        signals.timer_found.connect(self, self._timer_found)
        signals.timer_hidden.connect(self, self._timer_hidden)

    def hooks(self) -> list[Hook]:
        return [
            # Someone who installs a Timer of their own wants it used, so that is only reported.
            *hooks_at(hook_targets.TIMER_CLASS, [self], self._wrap_timer_class, put_back=False),
            *hooks_at(hook_targets.TIMERS_WRITE, [self], self._wrap_write),
        ]

    def _wrap_timer_class(self, original: type) -> type:
        attributes = {"__module__": original.__module__, "feature": self}
        return type(original.__name__, (EventTimer, original), attributes)

    def _timer_found(self, timer: Any, level: int) -> None:
        if isinstance(timer, EventTimer) and timer.level is None and not timer._started:
            timer.learn_level(level)

    def _timer_hidden(self, name: str, level: int) -> None:
        self._hidden_levels[name] = level

    def _wrap_write(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def write(timers: Any, names: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._told_level:
                self.attempt(self._tell_level, timers, names, args[0] if args else kwargs.get("writer"))
            return original(timers, names, *args, **kwargs)

        return write

    def _tell_level(self, timers: Any, names: Any, writer: Any) -> None:
        """People who see no timers in TensorBoard have usually left the log level at 0."""
        hidden = [self._hidden_levels[name] for name in names if name in self._hidden_levels]
        if writer is not None and hidden and not any(name in timers._timers for name in names):
            self._told_level = True
            notices.warn(
                f"no timers are written at {timer_names.LOG_LEVEL_FLAG} {timers._log_level}; "
                f"they need {timer_names.LOG_LEVEL_FLAG} {min(hidden)} or higher"
            )


class EventTimer(Stopwatch):
    """Mixed into each release's own `Timer`. It acts as that one does until a lookup tells its level."""

    start: Any = Stopwatch.begin
    stop: Any = Stopwatch.end
    feature: ClassVar[Feature]
    _barrier_group: Any

    def __init__(self, name: str) -> None:
        self._prepare(name)
        super(Stopwatch, self).__init__(name)  # type: ignore[call-arg]
        MEGATRON_WATCHES[name] = self
        self.feature.count("timers")

    def _prepare(self, name: str) -> None:
        Stopwatch.__init__(self, name, on_device=False)
        self.level: int | None = None
        self.always_checks = True  # Here it means that the timer synchronises.
        signals = self.feature.session.signals
        self.on_begin, self.on_end = signals.timer_started[name], signals.timer_stopped[name]
        self._base_s = self._base_active_s = 0.0

    def learn_level(self, level: int) -> None:
        self.level = level
        if level > 0:  # Level-0 timers are wall clocks, and run across steps.
            self.kind, self.always_checks = kind_of(self.name), False
            # Events would miss host work that is done while the device has a backlog.
            self.on_device = Trait.HOST_ONLY not in self.kind.traits

    def before_begin(self, barrier: bool) -> None:
        assert self.span is None, f"timer has already been started: {self.name}"
        self._wait(barrier)

    def before_end(self, barrier: bool) -> None:
        assert self.span is not None, f"timer is not started: {self.name}"
        self._wait(barrier)

    def _wait(self, barrier: bool) -> None:
        if barrier:
            sys.modules["torch"].distributed.barrier(group=self._barrier_group)
        if self.always_checks and not device.current().is_capturing():
            device.current().synchronize()

    # Megatron's own reset, elapsed, set_elapsed and active_time work through these three.

    @property
    def _elapsed(self) -> float:
        self.settle()
        return self._base_s + self.total_ms / 1e3

    @_elapsed.setter
    def _elapsed(self, seconds: float) -> None:
        self.clear()
        self._base_s = seconds

    @property
    def _active_time(self) -> float:
        self.settle()
        return self._base_active_s + self.lifetime_ms / 1e3

    @_active_time.setter
    def _active_time(self, seconds: float) -> None:
        self._base_active_s = seconds - self.lifetime_ms / 1e3

    @property
    def _started(self) -> bool:
        return self.span is not None

    @_started.setter
    def _started(self, started: bool) -> None:
        if not started:
            self.abandon()

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles hold no events, and load where this package is absent."""
        span = self.span
        # The totals as last read: copying a config must not wait for the device.
        state = {
            "name": self.name,
            "_elapsed": self._base_s + self.total_ms / 1e3,
            "_active_time": self._base_active_s + self.lifetime_ms / 1e3,
            "_started": span is not None,
            "_barrier_group": self._barrier_group,
            "_start_time": time.time() - (0.0 if span is None else time.perf_counter() - span.host_start_s),
        }
        current_class = sys.modules[type(self).__module__].Timer
        return copyreg._reconstructor, (current_class, object, None), state  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._prepare(state["name"])
        for name, value in state.items():
            setattr(self, name, value)
        if state["_started"]:
            self.always_checks = False
            Stopwatch.start(self).host_start_s -= time.time() - state["_start_time"]
            self.always_checks = True
