"""Wraps `Timers.__call__`, the one place that sees every timer at every log level.

`Timers` itself stays: other libraries patch its insides, and checkpoints name that class.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

from mindspeed_perf.runtime import compiling
from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.runtime.signals import Signals
from mindspeed_perf.runtime.timing.stopwatch import Stopwatch
from mindspeed_perf.schema.spans import UNFINISHED, Trait
from mindspeed_perf.stacks.timer_names import TOP_LOG_LEVEL, kind_of

# Timer names are few; a script that invents one per step must not grow the table for ever.
_MOST_NAMES = 512
# torch's own, once Megatron has loaded it.
_is_compiling: Callable[[], bool] = bool


class ShadowTimer(Stopwatch):
    """Mixed into Megatron's dummy, for a timer above the log level that one of our features watches.

    Upstream code misuses disabled timers freely, so this ignores barriers and tolerates any order of calls.
    To `torch.compile`, and in a pickle, it is the dummy.
    """

    def __init__(self, name: str, signals: Signals) -> None:
        kind = kind_of(name)
        super().__init__(name, Trait.HOST_ONLY not in kind.traits, essential=False, kind=kind)
        self.on_begin, self.on_end = signals.timer_started[name], signals.timer_stopped[name]

    def start(self, barrier: bool = False) -> None:  # type: ignore[override]
        if not _is_compiling():
            self.begin()

    def stop(self, barrier: bool = False) -> None:  # type: ignore[override]
        if not _is_compiling():
            self.end()

    def reset(self) -> None:
        if not _is_compiling():
            self.abandon()

    def before_begin(self, barrier: bool) -> None:
        self.abandon()

    def __copy__(self) -> ShadowTimer:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> ShadowTimer:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        dummy_class = type(self).__bases__[-1]
        return dummy_class, ()


class TimerLookup:
    def __init__(
        self, signals: Signals, upkeep: Guard, span_users: Sequence[Guard], at_rare_lookup: Callable[[], None]
    ) -> None:
        self._signals = signals
        self._upkeep = upkeep
        self._span_users = span_users
        #: Called for each new timer and each level-0 lookup: often enough to keep the hooks in place.
        self._at_rare_lookup = at_rare_lookup
        #: What to hand out for a name above the log level: a shadow, or None for Megatron's dummy.
        self._shadows: dict[str, ShadowTimer | None] = {}
        #: One for all names, since Python speeds up attribute access only while the class stays the same.
        self._shadow_class: Any = None

    def close_shadows(self) -> None:
        """At a step's end. DualPipeV starts `forward-backward` and never stops it."""
        for shadow in self._shadows.values():
            if shadow is not None and shadow.span is not None:
                shadow.span.flags |= UNFINISHED
                shadow.end()

    def interrupt_shadows(self) -> None:
        running = {shadow.span: shadow for shadow in self._shadows.values() if shadow and shadow.span}
        # From the inside out, as they would have ended.
        for span in sorted(running, key=lambda span: span.order, reverse=True):
            running[span].interrupt(span)

    def wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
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
                elif timers._log_level < (TOP_LOG_LEVEL if log_level is None else log_level) <= TOP_LOG_LEVEL:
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
            return self._upkeep.attempt(self._at_first_lookup, timers, timer, name, log_level) or timer

        return lookup

    def _at_first_lookup(
        self, timers: Any, timer: Any, name: str, log_level: int | None
    ) -> ShadowTimer | None:
        if isinstance(timer, ShadowTimer):
            return None
        self._at_rare_lookup()
        if timer is not timers._dummy_timer:
            self._signals.timer_found.emit(timer, timers._log_levels.get(name))
            return None
        if len(self._shadows) >= _MOST_NAMES:
            return None
        self._signals.timer_hidden.emit(name, TOP_LOG_LEVEL if log_level is None else log_level)
        if self._shadow_class is None:
            self._shadow_class = type(type(timer).__name__, (ShadowTimer, type(timer)), {})
        shadow = self._shadow_class(name, self._signals)
        watched = shadow.on_begin or shadow.on_end or any(user.active for user in self._span_users)
        self._shadows[name] = shadow if watched else None
        return self._shadows[name]
