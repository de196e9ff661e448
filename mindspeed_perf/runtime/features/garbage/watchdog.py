"""Notices when steps stop arriving, as after training or in a long evaluation of the script's own."""

from __future__ import annotations

import math
import threading
import time
from typing import Callable

from mindspeed_perf.runtime import settings

# The next step is overdue after this many step times, and no sooner than this many seconds.
_MISSED_STEPS, _LEAST_PATIENCE_S = 5, 2.0


class StepWatchdog:
    """Calls `on_overdue` from a thread of its own."""

    def __init__(self, on_overdue: Callable[[], None]) -> None:
        self._on_overdue = on_overdue
        self._longest_patience_s = settings.STALL_S.read()
        self._deadline_s = math.inf
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="mindspeed_perf-gc-watchdog", daemon=True).start()

    def pause(self) -> None:
        """A step or a phase has begun, and it may take any time."""
        self._deadline_s = math.inf

    def expect_step(self, step_s: float) -> None:
        patience_s = min(max(_LEAST_PATIENCE_S, _MISSED_STEPS * step_s), self._longest_patience_s)
        self._deadline_s = time.monotonic() + patience_s

    @property
    def overdue(self) -> bool:
        return time.monotonic() >= self._deadline_s

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.wait(min(_LEAST_PATIENCE_S, self._longest_patience_s) / 2):
            if self.overdue:
                self._on_overdue()
