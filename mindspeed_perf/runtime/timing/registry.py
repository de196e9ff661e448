"""The one registry of timers."""

from __future__ import annotations

import weakref
from types import MappingProxyType
from typing import Any, Iterator, Mapping

from mindspeed_perf.runtime.timing.stopwatch import Stopwatch
from mindspeed_perf.runtime.timing.timer import Timer
from mindspeed_perf.schema.spans import SpanKind

# Weak, because each Megatron `Timers` object owns its timers. The newest of a name is shown.
MEGATRON_WATCHES: weakref.WeakValueDictionary[str, Stopwatch] = weakref.WeakValueDictionary()


class TimerView:
    """A Megatron timer, read-only. It covers the timer's whole life, whatever Megatron's log resets."""

    __slots__ = ("_watch",)

    def __init__(self, watch: Stopwatch) -> None:
        self._watch = watch

    @property
    def name(self) -> str:
        return self._watch.name

    @property
    def count(self) -> int:
        return self._watch.lifetime_count

    @property
    def total_time_ms(self) -> float:
        self._watch.settle()
        return self._watch.lifetime_ms

    def average_ms(self) -> float:
        return self.total_time_ms / self.count if self.count else 0.0


class TimerRegistry:
    """`timers.name` and `timers("name")` are the same timer, made on first use."""

    # What IPython looks for on any object, beside names that start with an underscore.
    _PROBES = ("getdoc", "trait_names")

    def __init__(self) -> None:
        self._timers: dict[str, Timer] = {}

    def __call__(self, name: str) -> Timer:
        timer = self._timers.get(name)
        if timer is None:
            if not isinstance(name, str):
                raise TypeError(f"a timer's name is a string, not {name!r}")
            timer = self._timers.setdefault(name, Timer(name))
            timer._watch.kind = SpanKind.USER  # The registry's timers are the ones that a run records.
        return timer

    def __getattr__(self, name: str) -> Timer:
        if name.startswith("_") or name in self._PROBES:
            raise AttributeError(f"{name!r} makes no timer as an attribute; use timers({name!r})")
        return self(name)

    def __iter__(self) -> Iterator[str]:
        """The names of the user's timers."""
        return iter(list(self._timers))

    def __reduce__(self) -> tuple[Any, ...]:
        return get_timers, ()

    def reset(self) -> None:
        """Reset the user's timers. Megatron's are its own."""
        for timer in list(self._timers.values()):
            timer.reset()

    def summary(self) -> str:
        """A table of every timer, the user's and Megatron's."""
        timers: list[tuple[str, Timer | TimerView]] = list(self._timers.items())
        timers += [(f"megatron: {name}", view) for name, view in self.megatron.items()]
        width = max([len("timer"), *(len(name) for name, _ in timers)])
        lines = [f"{'timer':{width}} {'count':>8} {'total ms':>14} {'average ms':>12}"]
        lines += [
            f"{name:{width}} {timer.count:8d} {timer.total_time_ms:14.3f} {timer.average_ms():12.3f}"
            for name, timer in timers
        ]
        return "\n".join(lines)

    @property
    def megatron(self) -> Mapping[str, TimerView]:
        return MappingProxyType({name: TimerView(watch) for name, watch in list(MEGATRON_WATCHES.items())})


_REGISTRY = TimerRegistry()


def get_timers() -> TimerRegistry:
    return _REGISTRY


def forget() -> None:
    _REGISTRY._timers.clear()
    MEGATRON_WATCHES.clear()
