"""Chooses when to read the events of finished steps, and hands those steps to the writer.

At a step's end the device is idle, so host time spent there lengthens the step one for one. On CUDA a step
is therefore read while the next one keeps the device busy. On NPU a read first drains the launch queue,
which costs nothing just before the host waits for the device anyway. A step that gets no such moment is
read at the end of the next.
"""

from __future__ import annotations

import collections
import threading
import time
from typing import Any, Callable

from mindspeed_perf import run_format as rf
from mindspeed_perf.device import Device
from mindspeed_perf.device_errors import device_call
from mindspeed_perf.features import RECORDING
from mindspeed_perf.recording.figures import Step
from mindspeed_perf.timing.pool import POOL
from mindspeed_perf.timing.span import Span
from mindspeed_perf.timing.stopwatch import TIMELINE

_MOST_UNREAD_STEPS = 64
# After this many tries that read nothing, as when the device waits for the host throughout, we stop asking.
_TRIES_PER_STEP = 8
_KINDS_THAT_QUEUE_WORK = frozenset((rf.FORWARD, rf.BACKWARD, rf.USER, rf.OTHER))


class StepReading:
    def __init__(self, device: Device, hand_over: Callable[[Step], None]) -> None:
        self._device = device
        self._hand_over = hand_over
        self.unread: collections.deque[Step] = collections.deque()
        self._spare_buffers: dict[Any, list[Any]] = {}
        self._spent_s = 0.0
        self._tries_left = 0

    def add(self, step: Step) -> None:
        self.unread.append(step)
        if not self._device.reading_drains:
            TIMELINE.reader, self._tries_left = self._after_span, _TRIES_PER_STEP

    def take_spent_s(self) -> float:
        """The time spent reading in the middle of steps, since the last call."""
        spent_s, self._spent_s = self._spent_s, 0.0
        return spent_s

    def before_host_waits(self) -> None:
        if self.unread and self._device.reading_drains:
            began_s = time.perf_counter()
            self.read()
            self._spent_s += time.perf_counter() - began_s

    def read(self) -> None:
        if self.unread:
            POOL.read_finished(through=self.unread[-1].span)
            self.pass_on()

    def pass_on(self, keep: int = _MOST_UNREAD_STEPS) -> None:
        """Hand over the steps that are read, and as many others as leaves `keep`. No device call."""
        while self.unread and (self.unread[0].span.pair is None or len(self.unread) > keep):
            step = self.unread.popleft()
            if step.loss is not None and not isinstance(step.loss, float):
                buffer, step.loss = step.loss, None
                if step.span.device_ms is not None:  # The copy was queued before the step's last event.
                    step.loss = buffer.tolist()
                    self._spare_buffers[buffer.dtype].append(buffer)
            self._hand_over(step)
        if not self.unread:
            TIMELINE.reader = None

    def start_loss(self, loss: Any) -> Any:
        """A number, or a pinned buffer into which the device will copy one."""
        if not hasattr(loss, "numel"):
            return float(loss) if isinstance(loss, (int, float)) else None
        if loss.numel() != 1:
            return None
        loss = loss.detach().reshape(())
        return float(loss.tolist()) if getattr(loss, "is_cpu", False) else self._start_copy(loss)

    @device_call
    def _start_copy(self, loss: Any) -> Any:
        spare = self._spare_buffers.setdefault(loss.dtype, [])
        buffer = spare.pop() if spare else self._device.pinned_scalar(loss.dtype)
        return buffer.copy_(loss, non_blocking=True)

    def _after_span(self, span: Span) -> None:
        if span.watch.kind in _KINDS_THAT_QUEUE_WORK and threading.get_ident() == TIMELINE.thread:
            RECORDING.attempt(self._read_while_busy, span)

    def _read_while_busy(self, span: Span) -> None:
        began_s = time.perf_counter()
        if not POOL.read_finished(through=self.unread[-1].span, while_busy_with=span):
            self._tries_left -= 1
            if self._tries_left <= 0:
                TIMELINE.reader = None
        self.pass_on()
        self._spent_s += time.perf_counter() - began_s
