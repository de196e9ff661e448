"""Ties garbage collection to the steps of Megatron's loop, at an interval that all ranks share."""

from __future__ import annotations

import atexit
import math
import os
import sys
import threading
import time
from typing import Any, Callable

from mindspeed_perf import device, notices, settings
from mindspeed_perf.adapter import job, signals
from mindspeed_perf.features import GC, SKIPPED
from mindspeed_perf.host.garbage import SHORTEST_AUTO_INTERVAL, Collection, Collector, choose_interval
from mindspeed_perf.recording.naming import default_store

_FEWEST_MEASURED_STEPS = 4
_FIRST_POLL_S, _LONGEST_POLL_S, _MOST_POLLS = 0.02, 5.0, 200
_EXIT_WAIT_S = 1.0
# With no step for this many step times, and this many seconds, Python gets its collector back.
_MISSED_STEPS, _LEAST_PATIENCE_S = 5, 2.0


class Agreement:
    """Carries rank 0's interval to the others through the job's store, on a thread so that no step waits."""

    def __init__(self, store: Any, rank: int, step: int, proposal: int) -> None:
        self.interval: int | None = None
        self._give_up = threading.Event()
        self.thread = threading.Thread(
            target=self._exchange, args=(store, rank, step, proposal), name="mindspeed_perf-gc", daemon=True
        )
        self.thread.start()
        atexit.register(self._at_exit)

    def give_up(self) -> None:
        self._give_up.set()
        atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        # A thread that is inside the store when the interpreter ends can abort the process.
        self._give_up.set()
        self.thread.join(_EXIT_WAIT_S)

    def _exchange(self, store: Any, rank: int, step: int, proposal: int) -> None:
        try:
            # The store can outlive an elastic restart, which may pass this step again.
            key = f"mindspeed_perf/gc/{step}/{store.add(f'mindspeed_perf/gc/{step}/rank/{rank}', 1)}"
            pause_s = _FIRST_POLL_S
            # Polled, because a blocking get would lock the job's own threads out of the store.
            for _ in range(_MOST_POLLS):
                self.interval = store.add(key, proposal if rank == 0 else 0) or None
                if self.interval or self._give_up.wait(pause_s):
                    return
                pause_s = min(2 * pause_s, _LONGEST_POLL_S)
        except (RuntimeError, OSError):
            pass  # The store has gone. The first interval includes every step at which the others collect.


class AutoInterval:
    """Measures a few steps at the shortest interval, then moves to the one that rank 0 chooses."""

    def __init__(self, first_step: int) -> None:
        self._first_step = first_step
        self._began_s = time.perf_counter()
        earliest = first_step + _FEWEST_MEASURED_STEPS
        self._choosing_step = earliest + -earliest % SHORTEST_AUTO_INTERVAL
        self._measured: list[Collection] | None = []
        self._own_choice: int | None = None
        self.agreement: Agreement | None = None

    def at(self, step: int) -> int:
        # A whole interval later, so that the news has reached every rank by then.
        if step <= self._choosing_step + SHORTEST_AUTO_INTERVAL:
            return SHORTEST_AUTO_INTERVAL
        chosen = self.agreement.interval if self.agreement else self._own_choice
        return chosen or SHORTEST_AUTO_INTERVAL

    def note(self, step: int, collection: Collection) -> None:
        if self._measured is None:
            return
        self._measured.append(collection)
        if step < self._choosing_step:
            return
        measured, self._measured = self._measured, None
        steps = step - self._first_step
        proposal = choose_interval(measured, steps, (time.perf_counter() - self._began_s) * 1e3 / steps)
        store = default_store()
        if store is not None and sys.modules["torch.distributed"].get_world_size() > 1:
            self.agreement = Agreement(store, notices.rank(), self._choosing_step, proposal)
        elif store is not None or os.environ.get("WORLD_SIZE", "1") == "1":
            self._own_choice = proposal

    def close(self) -> None:
        if self.agreement is not None:
            self.agreement.give_up()


class StepWatchdog:
    """Calls `on_silence`, from a thread of its own, when the next step does not begin."""

    def __init__(self, on_silence: Callable[[], None]) -> None:
        self._on_silence = on_silence
        self._longest_patience_s = settings.STALL_S.read()
        self._began_s = time.monotonic()
        self._deadline_s = math.inf
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="mindspeed_perf-gc-watchdog", daemon=True).start()

    def busy(self) -> None:
        """A step or a phase has begun, and it may take any time."""
        self._began_s, self._deadline_s = time.monotonic(), math.inf

    def expect_step(self) -> None:
        now_s = time.monotonic()
        patience_s = max(_LEAST_PATIENCE_S, _MISSED_STEPS * (now_s - self._began_s))
        self._deadline_s = now_s + min(patience_s, self._longest_patience_s)

    @property
    def overdue(self) -> bool:
        return time.monotonic() >= self._deadline_s

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.wait(min(_LEAST_PATIENCE_S, self._longest_patience_s) / 2):
            if self.overdue:
                self._on_silence()


class GarbageSchedule:
    def __init__(self) -> None:
        self._setting = settings.GC.read()
        self._collector: Collector | None = None
        self._auto: AutoInterval | None = None
        self._open_phases = 0
        self._watchdog: StepWatchdog | None = None
        # Keeps the watchdog's thread out while the training thread is here.
        self._lock = threading.RLock()

    def connect(self) -> None:
        global _connected
        _connected = self
        GC.when_turned_off = self._give_back
        signals.job_started.connect(GC, self._stand_aside)
        # A new start may drop the old model, which could never be collected while it is frozen.
        signals.job_resumed.connect(GC, self._give_back)
        signals.timer_stopped["load-checkpoint"].connect(GC, lambda span: self._give_back())
        signals.step_began.connect(GC, self._step_began)
        signals.step_ended.connect(GC, self._step_ended)
        signals.raised.connect(GC, self._interrupted)
        signals.phase_began.connect(GC, lambda phase: self._count_phases(+1))
        signals.phase_ended.connect(GC, lambda phase: self._count_phases(-1))

    def _stand_aside(self) -> bool:
        if job.option("manual_gc"):
            GC.set(SKIPPED, "--manual-gc already schedules collection")
        return not GC.active

    def _step_began(self, iteration: int, sees_loader: bool) -> None:
        with self._lock:
            if self._watchdog is not None:
                self._watchdog.busy()

    def _step_ended(self, iteration: int, loss: Any) -> None:
        with self._lock:
            self._collect_if_due(iteration)
            if self._watchdog is not None:
                self._watchdog.expect_step()

    def _interrupted(self, error: BaseException) -> None:
        self._count_phases(-self._open_phases)

    def _steps_stopped(self) -> None:
        """As after training, or in a long evaluation of the script's own. The next step takes over again."""
        with self._lock:
            if self._collector is not None and self._watchdog is not None and self._watchdog.overdue:
                collector, self._collector = self._collector, None
                collector.give_back()
                GC.count("given_back")

    def _collect_if_due(self, iteration: int) -> None:
        # Freeing a graph or an event in the middle of a capture would spoil it.
        if device.current().is_capturing():
            return
        if self._collector is None:
            self._take_over(iteration)
            return
        interval = GC.counters["interval"] = self._auto.at(iteration) if self._auto else self._setting
        grown, due = self._collector.memory_has_grown(), iteration % interval == 0
        if grown or due:
            collection = self._collector.collect()
            if not due:
                GC.count("early_collections")
            if self._auto is not None:
                self._auto.note(iteration, collection)

    def _take_over(self, iteration: int) -> None:
        """After the first step, which makes the optimizer's state and finishes the lazy imports."""
        if not self._stand_aside():
            self._collector = Collector(device.current())
            self._collector.take_over()
            self._watchdog = self._watchdog or StepWatchdog(lambda: GC.attempt(self._steps_stopped))
            if self._setting == "auto" and self._auto is None:
                self._auto = AutoInterval(iteration)

    def _count_phases(self, change: int) -> None:
        """An evaluation or a checkpoint has no steps to collect at, and can last any time."""
        with self._lock:
            self._open_phases = max(0, self._open_phases + change)
            if self._collector is not None and self._watchdog is not None:
                self._collector.let_python_collect(self._open_phases > 0)
                (self._watchdog.busy if self._open_phases else self._watchdog.expect_step)()

    def _give_back(self) -> None:
        with self._lock:
            if self._collector is not None:
                self._collector.give_back()
            if self._auto is not None:
                self._auto.close()
            if self._watchdog is not None:
                self._watchdog.stop()
            self._collector = self._auto = self._watchdog = None

    def leave_to_child(self) -> None:
        """A data worker sees no steps. The heap stays frozen, which keeps its pages shared."""
        collector, self._collector, self._auto, self._watchdog = self._collector, None, None, None
        self._lock = threading.RLock()  # The parent's watchdog may have held it.
        if collector is not None:
            collector.let_python_collect(True)
            GC.set(SKIPPED, "this is a forked process")


_connected: GarbageSchedule | None = None


def _after_fork() -> None:
    if _connected is not None:
        _connected.leave_to_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
