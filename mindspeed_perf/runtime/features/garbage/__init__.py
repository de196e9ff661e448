"""MINDSPEED_PERF_GC: all ranks collect garbage at the same steps, instead of when each sees fit."""

from __future__ import annotations

import math
import os
import threading
import time
from typing import Any

from mindspeed_perf.runtime import device
from mindspeed_perf.runtime.feature import Feature, FeatureHost
from mindspeed_perf.runtime.features.garbage.collector import Collector
from mindspeed_perf.runtime.features.garbage.interval import AutoInterval
from mindspeed_perf.runtime.features.garbage.watchdog import StepWatchdog
from mindspeed_perf.runtime.guard import SKIPPED
from mindspeed_perf.runtime.settings import Setting
from mindspeed_perf.runtime.signals import Signals
from mindspeed_perf.stacks import job_state, memory_options
from mindspeed_perf.stacks.launch_options import MANUAL_GC_FLAG

_LONGEST_INTERVAL = 10**9


def _parse_interval(text: str) -> str | int | None:
    if text.lower() in ("auto", "off"):
        return "auto" if text.lower() == "auto" else None
    if not 0 <= int(text) <= _LONGEST_INTERVAL:
        raise ValueError(text)
    return int(text) or None


INTERVAL = Setting(
    "MINDSPEED_PERF_GC",
    None,
    f"auto, off, or a whole number of steps up to {_LONGEST_INTERVAL:g}",
    _parse_interval,
)


class GarbageCollection(Feature):
    key = "gc"
    settings = (INTERVAL,)
    follows_steps = True

    def __init__(self, session: FeatureHost) -> None:
        super().__init__(session)
        self._collector: Collector | None = None
        self.auto: AutoInterval | None = None
        self._watchdog: StepWatchdog | None = None
        self._open_phases = 0
        self._step_began_s = math.inf
        self._step_s = 0.0
        # Keeps the watchdog's thread out while the training thread is here.
        self._lock = threading.RLock()

    @classmethod
    def why_off(cls) -> str | None:
        return "MINDSPEED_PERF_GC names no interval" if INTERVAL.read() is None else None

    def describe(self) -> str:
        return f"{self.name} ({self._interval})"

    def start(self) -> None:
        self._interval = INTERVAL.read()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._leave_to_child)

    def connect(self, signals: Signals) -> None:
        signals.job_started.connect(self, self._stand_aside)
        # A new start may drop the old model, which could never be collected while it is frozen.
        signals.job_resumed.connect(self, self.release)
        signals.step_began.connect(self, self._step_began)
        signals.step_ended.connect(self, self._step_ended)
        signals.raised.connect(self, lambda error: self._count_phases(-self._open_phases))
        signals.phase_began.connect(self, lambda phase: self._count_phases(+1))
        signals.phase_ended.connect(self, lambda phase: self._count_phases(-1))

    def release(self) -> None:
        with self._lock:
            if self._collector is not None:
                self._collector.give_back()
            if self.auto is not None:
                self.auto.close()
            if self._watchdog is not None:
                self._watchdog.stop()
            self._collector = self.auto = self._watchdog = None

    def _stand_aside(self) -> bool:
        if job_state.option(memory_options.MANUAL_GC):
            self.set(SKIPPED, f"{MANUAL_GC_FLAG} already schedules collection")
        return not self.active

    def _step_began(self, iteration: int) -> None:
        with self._lock:
            # From beginning to beginning, since a graph's replay returns long before the step is over.
            now_s = time.monotonic()
            self._step_s, self._step_began_s = now_s - self._step_began_s, now_s
            if self._watchdog is not None:
                self._watchdog.pause()

    def _step_ended(self, iteration: int, loss: Any) -> None:
        with self._lock:
            self._step_s = max(self._step_s, time.monotonic() - self._step_began_s)
            if device.current().is_capturing():
                pass  # Freeing a graph or an event in the middle of a capture would spoil it.
            elif self._collector is None:
                self._take_over(iteration)
            else:
                self._collect_if_due(self._collector, iteration)
            if self._watchdog is not None:
                self._watchdog.expect_step(self._step_s)

    def _take_over(self, iteration: int) -> None:
        """After the first step, which makes the optimizer's state and finishes the lazy imports."""
        if self._stand_aside():
            return
        self._collector = Collector(device.current(), self)
        self._collector.take_over()
        self._watchdog = self._watchdog or StepWatchdog(lambda: self.attempt(self._steps_stopped))
        if self._interval == "auto" and self.auto is None:
            self.auto = AutoInterval(iteration)

    def _collect_if_due(self, collector: Collector, iteration: int) -> None:
        interval = self.counters["interval"] = self.auto.at(iteration) if self.auto else self._interval
        grown, due = collector.memory_has_grown(), iteration % interval == 0
        if grown or due:
            collection = collector.collect()
            if not due:
                self.count("early_collections")
            if self.auto is not None:
                self.auto.note(iteration, collection)

    def _steps_stopped(self) -> None:
        """The next step takes over again."""
        with self._lock:
            if self._collector is not None and self._watchdog is not None and self._watchdog.overdue:
                self._collector.give_back()
                self._collector = None
                self.count("given_back")

    def _count_phases(self, change: int) -> None:
        """An evaluation or a checkpoint has no steps to collect at, and can last any time."""
        with self._lock:
            self._open_phases = max(0, self._open_phases + change)
            if self._collector is None or self._watchdog is None:
                return
            self._collector.let_python_collect(self._open_phases > 0)
            if self._open_phases:
                self._watchdog.pause()
            else:
                self._watchdog.expect_step(self._step_s)

    def _leave_to_child(self) -> None:
        """A data worker sees no steps. The heap stays frozen, which keeps its pages shared."""
        collector, self._collector, self.auto, self._watchdog = self._collector, None, None, None
        self._lock = threading.RLock()  # The parent's watchdog may have held it.
        if collector is not None:
            collector.let_python_collect(True)
            self.set(SKIPPED, "this is a forked process")
