"""The timer seam. Megatron's `Timer` is replaced; its `Timers` stays, with a wrapped lookup.

Other libraries patch the insides of `Timers`, and checkpoints name that class.
"""

from __future__ import annotations

import copyreg
import functools
import sys
import time
from typing import Any, Callable

from mindspeed_perf import device, notices
from mindspeed_perf import run_format as rf
from mindspeed_perf.adapter import compiling, signals
from mindspeed_perf.features import MARKERS, RECORDING, TIMERS
from mindspeed_perf.timing.registry import MEGATRON_WATCHES
from mindspeed_perf.timing.stopwatch import Stopwatch

# Events miss host work that is done while the device has a backlog.
_HOST_TIMERS = frozenset({"batch-generator"})
_LOWEST_LEVEL_ON_EVENTS, _TOP_LEVEL = 1, 2
# torch's own, once Megatron has loaded it.
_is_compiling: Callable[[], bool] = bool
_KINDS = {
    "forward-compute": rf.FORWARD,
    "backward-compute": rf.BACKWARD,
    "batch-generator": rf.BATCH,
    "all-grads-sync": rf.GRAD_SYNC,
    "params-all-gather": rf.PARAM_GATHER,
    "optimizer": rf.OPTIMIZER,
}


def kind_of(name: str) -> int:
    """The set of names is open, so families are told by their endings."""
    if name in _KINDS:
        return _KINDS[name]
    if str(name).endswith(("forward-send", "backward-send", "forward-recv", "backward-recv")):
        return rf.P2P
    return rf.SHARED_GRAD_SYNC if str(name).endswith("-grads-all-reduce") else rf.OTHER


class EventTimer(Stopwatch):
    """Mixed into each release's own `Timer`. It acts as that one does until a lookup tells its level."""

    start: Any = Stopwatch.begin
    stop: Any = Stopwatch.end
    _barrier_group: Any

    def __init__(self, name: str) -> None:
        self._prepare(name)
        super(Stopwatch, self).__init__(name)  # type: ignore[call-arg]
        MEGATRON_WATCHES[name] = self
        TIMERS.count("timers")

    def _prepare(self, name: str) -> None:
        Stopwatch.__init__(self, name, on_device=False)
        self.level: int | None = None
        self.careful = True  # Here it means that the timer synchronises.
        self.on_begin, self.on_end = signals.timer_started[name], signals.timer_stopped[name]
        self._base_s = self._base_active_s = 0.0

    def learn_level(self, level: int) -> None:
        self.level = level
        if level >= _LOWEST_LEVEL_ON_EVENTS:  # Level-0 timers are wall clocks, and run across steps.
            self.careful, self.on_device, self.kind = False, self.name not in _HOST_TIMERS, kind_of(self.name)

    def before_begin(self, barrier: bool) -> None:
        assert self.span is None, f"timer has already been started: {self.name}"
        self._wait(barrier)

    def before_end(self, barrier: bool) -> None:
        assert self.span is not None, f"timer is not started: {self.name}"
        self._wait(barrier)

    def _wait(self, barrier: bool) -> None:
        if barrier:
            sys.modules["torch"].distributed.barrier(group=self._barrier_group)
        if self.careful and not device.current().is_capturing():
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
            self.careful = False
            Stopwatch.start(self).host_start_s -= time.time() - state["_start_time"]
            self.careful = True


class ShadowTimer(Stopwatch):
    """Mixed into Megatron's dummy, for a timer above the log level that one of our features watches.

    Upstream code misuses disabled timers freely, so this ignores barriers and tolerates any order of calls.
    To `torch.compile`, and in a pickle, it is the dummy.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name, name not in _HOST_TIMERS, essential=False, kind=kind_of(name))
        self.on_begin, self.on_end = signals.timer_started[name], signals.timer_stopped[name]

    def start(self, barrier: bool = False) -> None:  # type: ignore[override]
        if not _is_compiling():
            self.begin()

    def stop(self, barrier: bool = False) -> None:  # type: ignore[override]
        if not _is_compiling():
            self.end()

    @property
    def watched(self) -> bool:
        return bool(self.on_begin or self.on_end) or RECORDING.active or MARKERS.active

    def before_begin(self, barrier: bool) -> None:
        self.abandon()

    def reset(self) -> None:
        if not _is_compiling():
            self.abandon()

    def close(self) -> None:
        """DualPipeV starts `forward-backward` and never stops it."""
        if self.span is not None:
            self.span.flags |= rf.UNFINISHED
            self.end()

    def __copy__(self) -> ShadowTimer:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> ShadowTimer:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).__bases__[-1], ()


def wrap_timer_class(original: type) -> type:
    return type(original.__name__, (EventTimer, original), {"__module__": original.__module__})


class Lookup:
    """Wraps `Timers.__call__`, the one place that sees every timer at every log level."""

    # Timer names are few; a script that invents one per step must not grow the table for ever.
    _MOST_NAMES = 512

    def __init__(self, at_rare_lookup: Callable[[], None]) -> None:
        #: Called for each new timer and each level-0 lookup: often enough to keep the hooks in place.
        self._at_rare_lookup = at_rare_lookup
        #: What to hand out for a name above the log level: a shadow, or None for Megatron's dummy.
        self._shadows: dict[str, ShadowTimer | None] = {}
        #: One for all names, since Python speeds up attribute access only while the class stays the same.
        self._shadow_class: Any = None
        self._hidden_levels: dict[str, int] = {}
        self._told_level = False
        self.wrap = self._wrap
        self.wrap_write = self._wrap_write

    def forget(self) -> None:
        self._shadows.clear()
        self._hidden_levels.clear()
        self._told_level = False

    def close_shadows(self, iteration: int, loss: Any) -> None:
        for shadow in self._shadows.values():
            if shadow is not None:
                shadow.close()

    def interrupt_shadows(self, error: BaseException) -> None:
        running = [shadow for shadow in self._shadows.values() if shadow and shadow.span]
        # From the inside out, as they would have ended.
        for shadow in sorted(running, key=lambda shadow: -shadow.span.order):  # type: ignore[union-attr]
            shadow.interrupt(shadow.span)  # type: ignore[arg-type]

    def _wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        global _is_compiling
        _is_compiling = compiling.check()
        shadows = self._shadows
        # Megatron's own lookup has no side effect for a name that it has seen, so it can be skipped.
        skippable = original.__module__.startswith("megatron.") and not hasattr(original, "__wrapped__")

        @functools.wraps(original)
        def lookup(timers: Any, name: str, log_level: int | None = None) -> Any:
            if _is_compiling():
                return original(timers, name, log_level)
            try:
                if not skippable:
                    pass
                elif name in timers._timers:
                    timer = timers._timers[name]
                    if timer.level and (log_level is None or log_level == timer.level):
                        return timer
                elif timers._log_level < (_TOP_LEVEL if log_level is None else log_level) <= _TOP_LEVEL:
                    return shadows[name] or timers._dummy_timer
            except (AttributeError, KeyError):
                pass
            timer = original(timers, name, log_level)
            try:
                if timer is timers._dummy_timer:
                    return shadows[name] or timer
                if timer.level:
                    return timer
            except (AttributeError, KeyError):
                pass
            return self._meet(timers, timer, name, log_level)

        return lookup

    def _meet(self, timers: Any, timer: Any, name: str, log_level: int | None) -> Any:
        try:
            if isinstance(timer, ShadowTimer):
                return timer
            self._at_rare_lookup()
            if isinstance(timer, EventTimer):
                if timer.level is None and not timer._started:
                    timer.learn_level(timers._log_levels[name])
            elif timer is timers._dummy_timer and len(self._shadows) < self._MOST_NAMES:
                self._hidden_levels[name] = _TOP_LEVEL if log_level is None else log_level
                if self._shadow_class is None:
                    self._shadow_class = type(type(timer).__name__, (ShadowTimer, type(timer)), {})
                shadow = self._shadow_class(name)
                self._shadows[name] = shadow if shadow.watched else None
                return self._shadows[name] or timer
        except Exception as error:
            TIMERS.fail(error)
        return timer

    def _wrap_write(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def write(timers: Any, names: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._told_level:
                TIMERS.attempt(self._tell_level, timers, names, args[0] if args else kwargs.get("writer"))
            return original(timers, names, *args, **kwargs)

        return write

    def _tell_level(self, timers: Any, names: Any, writer: Any) -> None:
        """People who see no timers in TensorBoard have usually left the log level at 0."""
        hidden = [self._hidden_levels[name] for name in names if name in self._hidden_levels]
        if writer is not None and hidden and not any(name in timers._timers for name in names):
            self._told_level = True
            notices.warn(
                f"no timers are written at --timing-log-level {timers._log_level}; "
                f"they need --timing-log-level {min(hidden)} or higher"
            )
