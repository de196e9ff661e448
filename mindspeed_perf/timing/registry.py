"""The one registry of timers."""

from __future__ import annotations

import weakref
from types import MappingProxyType
from typing import Mapping

from mindspeed_perf.timing.stopwatch import Stopwatch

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
    @property
    def megatron(self) -> Mapping[str, TimerView]:
        return MappingProxyType({name: TimerView(watch) for name, watch in list(MEGATRON_WATCHES.items())})


_REGISTRY = TimerRegistry()


def get_timers() -> TimerRegistry:
    return _REGISTRY
