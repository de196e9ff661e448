"""Chooses when to read the events of finished steps, and hands those steps to the writer.

At a step's end the device is idle, so host time spent there lengthens the step one for one. On CUDA a step
is therefore read while the next one keeps the device busy. On NPU a read first drains the launch queue,
which costs least just before Megatron waits for the device. A step that gets no such moment is
read at the end of the next.
"""

from __future__ import annotations

import collections
import threading
import time
from typing import Any, Callable

from mindspeed_perf.runtime.device import Device
from mindspeed_perf.runtime.device.errors import device_call
from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.runtime.recording.step import Step
from mindspeed_perf.runtime.timing.pool import POOL
from mindspeed_perf.runtime.timing.span import Span
from mindspeed_perf.runtime.timing.stopwatch import TIMELINE
from mindspeed_perf.schema.spans import SpanKind

_MOST_UNREAD_STEPS = 64
# After this many tries that read nothing, as when the device waits for the host throughout, we stop asking.
_TRIES_PER_STEP = 8
_KINDS_THAT_QUEUE_WORK = frozenset((SpanKind.FORWARD, SpanKind.BACKWARD, SpanKind.USER, SpanKind.OTHER))


class StepReading:
    def __init__(self, guard: Guard, device: Device, hand_over: Callable[[Step], None]) -> None:
        self._guard = guard
        self._device = device
        self._hand_over = hand_over
        self.unread: collections.deque[Step] = collections.deque()
        self._spare_buffers: dict[Any, list[Any]] = {}
        self._spent_s = 0.0
        self._tries_left = 0

    def add(self, step: Step) -> None:
        step.last_span = step.span
        if step.span.pair is None:  # The pool was full when the step began, or there is no device.
            step.last_span = next((span for span in reversed(step.spans) if span.pair is not None), step.span)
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
            POOL.read_finished(through=self.unread[-1].last_span)
            self.pass_on()

    def pass_on(self, keep: int = _MOST_UNREAD_STEPS) -> None:
        """Send the steps that were read to the writer, and the oldest others if over `keep` remain."""
        while self.unread and (self.unread[0].last_span.pair is None or len(self.unread) > keep):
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
        if loss.numel() != 1 or hasattr(loss, "placements"):  # Reading a DTensor may take a collective.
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
            self._guard.attempt(self._read_while_busy, span)

    def _read_while_busy(self, span: Span) -> None:
        began_s = time.perf_counter()
        if not POOL.read_finished(through=self.unread[-1].last_span, while_busy_with=span):
            self._tries_left -= 1
            if self._tries_left <= 0:
                TIMELINE.reader = None
        self.pass_on()
        self._spent_s += time.perf_counter() - began_s
