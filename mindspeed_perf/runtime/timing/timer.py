"""The user's timer."""

from __future__ import annotations

import math
import threading
from typing import Any

from mindspeed_perf.runtime.device import errors as device_errors
from mindspeed_perf.runtime.timing.pool import POOL
from mindspeed_perf.runtime.timing.span import Span
from mindspeed_perf.runtime.timing.stopwatch import Stopwatch


class Timer:
    """Sums intervals, on the accelerator in use or on the host clock. Threads may share one."""

    def __init__(self, name: str, use_gpu: bool = True) -> None:
        self.name = name
        self.use_gpu = use_gpu
        self._watch = Stopwatch(name, on_device=use_gpu)
        self._running: dict[int, Span] = {}
        self._lock = threading.Lock()

    def start(self) -> None:
        thread = threading.get_ident()
        if thread in self._running:
            raise RuntimeError(f"timer {self.name!r} is already running; stop() or reset() it first")
        with self._lock:
            self._running[thread] = self._watch.start()

    def stop(self, wait: bool = True) -> float | None:
        """Return this interval in milliseconds, having waited for its end event.

        With `wait=False`, return None at once. An interval under graph capture is NaN, and is not counted.
        """
        span = self._running.pop(threading.get_ident(), None)
        if span is None:
            raise RuntimeError(f"timer {self.name!r} is not started; call start() first, in the same thread")
        with self._lock:
            self._watch.stop(span)
        if not wait:
            return None
        POOL.wait_for_span(span)
        return math.nan if span.captured else span.elapsed_ms

    def reset(self) -> None:
        while self._running:
            self._watch.abandon(self._running.popitem()[1])
        self._watch.clear()

    @property
    def count(self) -> int:
        return self._watch.count

    @property
    def total_time_ms(self) -> float:
        self._watch.settle()
        return self._watch.total_ms

    def average_ms(self) -> float:
        return self.total_time_ms / self.count if self.count else 0.0

    def __enter__(self) -> Timer:
        self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        thread = threading.get_ident()
        if thread not in self._running:  # A reset inside the block has ended it.
            return
        if device_errors.is_job_error(error):  # The device would only raise again, from our call.
            self._watch.interrupt(self._running.pop(thread))
        else:
            self.stop(wait=False)

    def __repr__(self) -> str:
        return f"Timer({self.name!r}, use_gpu={self.use_gpu})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the totals, and no events."""
        return Timer, (self.name, self.use_gpu), (self.total_time_ms, self.count)

    def __setstate__(self, totals: tuple[float, int]) -> None:
        self._watch.total_ms, self._watch.lifetime_count = totals
