"""The training thread's part of recording: it gathers a step's spans and hands them to the writer."""

from __future__ import annotations

import atexit
import collections
import copy
import functools
import gc
import os
import threading
import time
from typing import Any, Callable

from mindspeed_perf import device
from mindspeed_perf import run_format as rf
from mindspeed_perf.features import RECORDING
from mindspeed_perf.recording import naming
from mindspeed_perf.recording.figures import Step
from mindspeed_perf.recording.heartbeat import Heartbeat, position
from mindspeed_perf.recording.writer import Writer
from mindspeed_perf.timing.pool import POOL
from mindspeed_perf.timing.stopwatch import MOST_SPANS_PER_STEP, TIMELINE, Span, Stopwatch

# Young collections are many and brief; keeping them would multiply the spans.
_SHORTEST_PAUSE_S = 0.5e-3
_MOST_UNREAD_STEPS = 64
_EXIT_WAIT_S = 1.0
_OOM_WAIT_S = 3.0
_PHASE_KINDS = {"evaluate": rf.EVALUATE, "checkpoint": rf.CHECKPOINT}


class Recorder:
    def __init__(
        self, launch: naming.Launch, header: dict[str, Any], on_figures: Callable[[dict[str, Any]], None]
    ) -> None:
        self._device = device.current()
        self._heartbeat = Heartbeat()
        self.writer = Writer(launch, header, self._heartbeat, on_figures)
        self.step: Step | None = None
        self._unread: collections.deque[Step] = collections.deque()
        self._step_watch = Stopwatch("step", essential=False)
        self._phase_watches = {
            name: Stopwatch(name, essential=False, kind=kind) for name, kind in _PHASE_KINDS.items()
        }
        self._phases: list[tuple[Span, list[Span] | None]] = []
        gc_watch = Stopwatch("gc", on_device=False, essential=False, kind=rf.GC)
        self._blank_pause = gc_watch.start()
        gc_watch.abandon()
        self._gc_began_s = 0.0
        self._span_costs_s: collections.deque[float] = collections.deque(maxlen=9)
        self._spare_buffers: dict[Any, list[Any]] = {}
        self._pid = os.getpid()
        self._gc_callback = functools.partial(RECORDING.attempt, self._on_collection)
        gc.callbacks.append(self._gc_callback)
        atexit.register(self.close)

    def begin_step(self, number: int, chunks: int) -> None:
        began_s = time.perf_counter()
        spans: list[Span] = []
        self._end_period()
        TIMELINE.spans = spans
        TIMELINE.anchor = self._step_watch.start()
        # One stop and one start, on this very device: the price of each span, which cannot time itself.
        self._span_costs_s.append(time.perf_counter() - began_s)
        self.step = self._heartbeat.step = step = Step(number, TIMELINE.anchor)
        step.spans, step.chunks, step.asynchronous = spans, chunks, self._device.api is not None
        self._heartbeat.state, self._heartbeat.thread = "running", threading.get_ident()
        step.own_cost_s = time.perf_counter() - began_s

    def end_step(self, loss: Any, facts: dict[str, Any]) -> None:
        """The host has just waited for the gradient norm, so this is the cheap place to read events."""
        step = self.step
        if step is None:
            return
        began_s = time.perf_counter()
        step.facts.update(facts, train_ms=round((began_s - step.span.host_start_s) * 1e3, 3))
        if not self._device.is_capturing():
            step.loss = self._start_reading(loss)
            step.facts["memory"] = self._memory()
            self._hand_over()
        span_cost_s = sorted(self._span_costs_s)[len(self._span_costs_s) // 2]
        step.own_cost_s += time.perf_counter() - began_s + span_cost_s * len(step.spans)

    def begin_phase(self, name: str) -> None:
        """Only the phase itself is kept: the spans inside it are no part of the step."""
        self._phases.append((self._phase_watches[name].start(), TIMELINE.spans))
        TIMELINE.spans = None

    def end_phase(self, name: str) -> None:
        if self._phases:
            span, TIMELINE.spans = self._phases.pop()
            span.watch.stop(span)
            if name == "checkpoint":
                # At once, since a job often ends or is killed right after one.
                elapsed_ms = round((span.host_end_s - span.host_start_s) * 1e3, 3)
                self._note("checkpoint", step=self.step.number if self.step else None, elapsed_ms=elapsed_ms)

    def note_error(self, error: BaseException) -> None:
        if self._heartbeat.state == "failed":
            return
        self._heartbeat.state = "failed"
        if self.step is not None and "train_ms" not in self.step.facts:
            self.step.facts["failed"] = True
        where = {"error": type(error).__name__, **position(self.step)}
        if device.is_out_of_memory(error):
            self._note("oom", **where, message=str(error)[:1000], memory=self._memory())
            self.writer.flush(_OOM_WAIT_S)
        else:
            self._note("error", **where)  # Without the message, which could hold anything.

    def close(self, wait: bool = True) -> None:
        atexit.unregister(self.close)
        if self._gc_callback in gc.callbacks:
            gc.callbacks.remove(self._gc_callback)
        if os.getpid() == self._pid:
            RECORDING.attempt(self._finish)
            if self._heartbeat.state == "running":
                self._heartbeat.state = "finished" if RECORDING.active else "off"
            self.writer.close(wait)
        TIMELINE.spans = TIMELINE.anchor = None

    def _finish(self) -> None:
        if self.step is not None:
            self.step.facts["last"] = True
        self._end_period()
        # Polled, because waiting for an event of a hung device would keep the process from ending.
        deadline_s = time.monotonic() + _EXIT_WAIT_S
        self._hand_over()
        while self._unread and time.monotonic() < deadline_s:
            time.sleep(0.01)
            self._hand_over()
        self._hand_over(keep=0)

    def _end_period(self) -> None:
        step, self.step = self.step, None
        if step is not None:
            self._step_watch.stop(step.span)
            self._unread.append(step)

    def _hand_over(self, keep: int = _MOST_UNREAD_STEPS) -> None:
        POOL.read_finished()
        while self._unread and (self._unread[0].span.pair is None or len(self._unread) > keep):
            step = self._unread.popleft()
            if step.loss is not None and not isinstance(step.loss, float):
                buffer, step.loss = step.loss, None
                if step.span.device_ms is not None:  # The copy was queued before the step's last event.
                    step.loss = buffer.tolist()
                    self._spare_buffers[buffer.dtype].append(buffer)
            self.writer.put(step)

    def _start_reading(self, loss: Any) -> Any:
        """A number, or a pinned buffer into which the device will copy one."""
        if not hasattr(loss, "numel"):
            return float(loss) if isinstance(loss, (int, float)) else None
        if loss.numel() != 1:
            return None
        loss = loss.detach().reshape(())
        if loss.device.type == "cpu":
            return float(loss.tolist())
        spare = self._spare_buffers.setdefault(loss.dtype, [])
        buffer = spare.pop() if spare else self._device.pinned_scalar(loss.dtype)
        return buffer.copy_(loss, non_blocking=True)

    def _memory(self) -> dict[str, Any] | None:
        try:
            stats = self._device.allocator_stats()
        except RuntimeError:
            return None  # A pluggable allocator may keep no figures.
        return None if stats is None else stats._asdict()

    def _note(self, kind: str, **facts: Any) -> None:
        self.writer.put({"type": kind, "time_s": round(time.time(), 3), **facts})

    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        """On the host clock alone: a collection can interrupt anything, the event pool included."""
        now_s = time.perf_counter()
        if phase == "start":
            self._gc_began_s = now_s
            return
        spans = TIMELINE.spans
        if (
            now_s - self._gc_began_s >= _SHORTEST_PAUSE_S
            and spans is not None
            and len(spans) < MOST_SPANS_PER_STEP
        ):
            span = copy.copy(self._blank_pause)
            span.detail = info["generation"]
            span.host_start_s, span.host_end_s = self._gc_began_s, now_s
            spans.append(span)


def _after_fork() -> None:
    TIMELINE.forget()
    RECORDING.active = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
