"""What the hooks of one detail step share: they begin and end their spans here."""

from __future__ import annotations

import time
from typing import Any, Callable

from mindspeed_perf.runtime import compiling
from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.runtime.recording.step import Detail
from mindspeed_perf.runtime.signals import Signal
from mindspeed_perf.runtime.timing.pool import POOL
from mindspeed_perf.runtime.timing.span import Span
from mindspeed_perf.runtime.timing.stopwatch import Stopwatch
from mindspeed_perf.schema.details import TOO_MANY, DetailKind

_MOST_DETAILS = 4096


class Tracker:
    def __init__(self, guard: Guard, detail_began: Signal) -> None:
        self.guard = guard
        self._detail_began = detail_began
        self._is_compiling = compiling.check()
        self._watches: dict[str, Stopwatch] = {}
        self._running: dict[Detail, Stopwatch] = {}
        # Half of the events stay free for the step's ordinary spans.
        self._room = min(_MOST_DETAILS, POOL.pair_limit // 2 or _MOST_DETAILS)
        self._closed = False
        #: The part of a layer, or the experts within it, that a collective would now lie in.
        self.parent: Detail | None = None
        self.not_measured: dict[str, str] = {}
        self.spent_s = 0.0

    def run(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Every hook does its work through this. One that outlives its step does nothing."""
        if self._is_compiling() or self._closed:
            return None
        began_s = time.perf_counter()
        result = self.guard.attempt(action, *arguments)
        self.spent_s += time.perf_counter() - began_s
        return result

    def begin(self, name: str, kind: DetailKind, within: Span | None, subject: str) -> Detail | None:
        """None if there is no room, which leaves `subject` not measured."""
        if self._room <= 0:
            self.not_measured.setdefault(subject, TOO_MANY)
            return None
        self._room -= 1
        watch = self._watches.get(name)
        if watch is None:
            watch = self._watches[name] = Stopwatch(name, essential=False)
        detail = Detail(watch.start(), kind, within, self.parent)
        self._running[detail] = watch
        self._detail_began.emit(detail)
        return detail

    def end(self, detail: Detail) -> None:
        watch = self._running.pop(detail, None)
        if watch is not None:
            watch.stop(detail.span)

    def interrupt(self, detail: Detail) -> None:
        watch = self._running.pop(detail, None)
        if watch is not None:
            watch.interrupt(detail.span)

    def close(self) -> None:
        self._closed = True
        for detail in list(self._running):
            self.interrupt(detail)
