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
from typing import Any

from mindspeed_perf.runtime import device, notices
from mindspeed_perf.runtime.device import errors as device_errors
from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.runtime.recording import endings, naming
from mindspeed_perf.runtime.recording.captures import Captures
from mindspeed_perf.runtime.recording.heartbeat import Heartbeat
from mindspeed_perf.runtime.recording.memory import StepMemory
from mindspeed_perf.runtime.recording.position import position
from mindspeed_perf.runtime.recording.reading import StepReading
from mindspeed_perf.runtime.recording.stall_probe import StallProbe
from mindspeed_perf.runtime.recording.step import Detail, Step
from mindspeed_perf.runtime.recording.writer import Writer
from mindspeed_perf.runtime.timing.span import Span
from mindspeed_perf.runtime.timing.stopwatch import MOST_SPANS_PER_STEP, TIMELINE, Stopwatch
from mindspeed_perf.schema.profiles import Answer
from mindspeed_perf.schema.spans import SpanKind, Trait

# Young collections are many and brief; keeping them would multiply the spans.
_SHORTEST_PAUSE_S = 0.5e-3
_EXIT_WAIT_S = 1.0
_OOM_WAIT_S = 3.0
_PHASE_KINDS = {kind.key: kind for kind in SpanKind.having(Trait.PHASE)}


class Recorder:
    def __init__(
        self, guard: Guard, launch: naming.LaunchName, header: dict[str, Any], captures: Captures
    ) -> None:
        self._guard, self._captures = guard, captures
        self._device = device.current()
        self._heartbeat = Heartbeat()
        self.step: Step | None = None
        self._probe = StallProbe(self._heartbeat, captures, self._unread_steps)
        self.writer = Writer(guard, launch, header, self._heartbeat, self._probe)
        self.reading = StepReading(guard, self._device, self.writer.put)
        self._memory = StepMemory(self._device)
        self._step_watch = Stopwatch("step", essential=False)
        self._phase_watches = {
            name: Stopwatch(name, essential=False, kind=kind) for name, kind in _PHASE_KINDS.items()
        }
        self._phases: list[tuple[Stopwatch, Span, list[Span] | None]] = []
        gc_watch = Stopwatch("gc", on_device=False, essential=False, kind=SpanKind.GC)
        self._blank_pause = gc_watch.start()
        gc_watch.abandon()
        self._gc_began_s = 0.0
        self._span_costs_s: collections.deque[float] = collections.deque(maxlen=9)
        self._warned_of_long_step = False
        self._restarts = False
        self._pid = os.getpid()
        self._gc_callback = functools.partial(self._guard.attempt, self._on_collection)
        gc.callbacks.append(self._gc_callback)
        atexit.register(self._at_exit)
        self._heartbeat.exits.start()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=functools.partial(_stop_in_child, guard))

    def begin_step(self, number: int, chunks: int, reads_no_data: bool) -> None:
        if self.writer.error is not None:
            raise self.writer.error
        self._probe.raise_device_error()
        began_s = time.perf_counter()
        self._end_period()
        step = Step(number, chunks, reads_no_data, asynchronous=self._device.api is not None)
        TIMELINE.spans, TIMELINE.thread = step.spans, threading.get_ident()
        step.span = TIMELINE.anchor = self._step_watch.start()
        # One stop and one start, on this very device: the cost of each span, which cannot time itself.
        self._span_costs_s.append(time.perf_counter() - began_s)
        self.step = self._heartbeat.step = step
        self._heartbeat.ended, self._heartbeat.thread = None, TIMELINE.thread
        self._heartbeat.exits.forget()
        self._memory.begin_step()
        if not step.asynchronous:
            self.reading.pass_on()  # There are no events to wait for.
        step.own_cost_s = time.perf_counter() - began_s

    def end_step(self, loss: Any, batch_size: int | None) -> None:
        step = self.step
        if step is None:
            return
        self._probe.raise_device_error()
        began_s = time.perf_counter()
        if not self._device.is_capturing():
            step.loss = self.reading.start_loss(loss)
            step.figures.memory = self._memory.read()
            self.reading.read()
        step.figures.batch_size = batch_size
        step.figures.train_ms = round((began_s - step.span.host_start_s) * 1e3, 3)
        span_cost_s = sorted(self._span_costs_s)[len(self._span_costs_s) // 2]
        step.own_cost_s += self.reading.take_spent_s() + span_cost_s * len(step.spans)
        step.own_cost_s += time.perf_counter() - began_s

    def attach(self, detail: Detail) -> None:
        if self.step is not None and not self._phases:
            self.step.attach(detail)

    def begin_phase(self, name: str) -> None:
        """Only the phase itself is kept: the spans inside it are no part of the step."""
        self._probe.raise_device_error()  # Before a checkpoint of what a failed device computed.
        watch = self._phase_watches[name]
        self._memory.note_phase()
        self._phases.append((watch, watch.start(), TIMELINE.spans))
        TIMELINE.spans = None

    def end_phase(self, name: str) -> None:
        if self._phases:
            watch, span, TIMELINE.spans = self._phases.pop()
            watch.stop(span)
            if name == "checkpoint":
                # At once, since a job often ends or is killed right after one.
                elapsed_ms = round((span.host_end_s - span.host_start_s) * 1e3, 3)
                self.note("checkpoint", step=self.step.number if self.step else None, elapsed_ms=elapsed_ms)

    def note(self, kind: str, **facts: Any) -> None:
        self.writer.put({"type": kind, "time_s": round(time.time(), 3), **facts})

    def answer_profile_request(self, answer: Answer) -> None:
        self._heartbeat.profile = answer
        self.writer.beat_now()

    def has_captured_graphs(self) -> bool:
        return self._captures.has_begun_any

    def note_error(self, error: BaseException) -> None:
        """An exception has left the step or a phase. Exits and Ctrl-C do not fail the step."""
        where, ending = position(self.step), endings.describe(error, self.step)
        while self._phases:
            watch, span, TIMELINE.spans = self._phases.pop()
            watch.interrupt(span)
        failed = isinstance(error, Exception)
        if self.step is not None and self.step.figures.train_ms is None:
            self.step.figures.train_ms = round((time.perf_counter() - self.step.span.host_start_s) * 1e3, 3)
            self.step.figures.failed = failed
        # A loop may end its epoch by running out of data in a step. That step is left out, and no more.
        # Nor does another BaseException end the job: an in-process restart raises one.
        may_end_job = isinstance(error, (Exception, SystemExit, KeyboardInterrupt))
        if may_end_job and not isinstance(error, StopIteration):
            self._note_ending(error, ending, where)

    def close_for_restart(self) -> None:
        """The job has not finished, so the heartbeat just stops, as that of a process that is replaced."""
        self._restarts = True
        self.note("restart", step=self.step.number if self.step else None)
        self.close()

    def close(self, wait: bool = True) -> None:
        atexit.unregister(self._at_exit)
        if self._gc_callback in gc.callbacks:
            gc.callbacks.remove(self._gc_callback)
        if os.getpid() != self._pid:
            return
        self._heartbeat.exits.stop()
        self._probe.close()
        try:
            self._guard.attempt(self._finish)
        finally:
            self._guard.attempt(self.reading.pass_on, 0)
            if not self._restarts:
                self._heartbeat.state = "finished" if self._guard.active else "off"
            self.writer.close(wait)
            TIMELINE.spans = TIMELINE.anchor = TIMELINE.reader = None
        if self.writer.error is not None:
            self._guard.fail(self.writer.error)

    def _at_exit(self) -> None:
        self._guard.attempt(self._note_end_of_script)
        had_failed = self._heartbeat.has_failed
        try:
            self.close()
        except Exception as error:
            # There is no job left to raise it in. One that has failed has shown its own error already.
            if not had_failed:
                notices.warn(f"the device reported an error as the job ended: {error}")

    def _note_end_of_script(self) -> None:
        exits = self._heartbeat.exits
        ending = exits.ending() or endings.describe(None, self.step)
        if self._heartbeat.ended is None or endings.is_failure(ending):
            self._note_ending(exits.uncaught_error(), ending, position(self.step))

    def _note_ending(
        self, error: BaseException | None, ending: endings.Ending, where: dict[str, Any]
    ) -> None:
        """The first failure counts. What follows it is usually its consequence."""
        if self._heartbeat.has_failed:
            return
        self._heartbeat.ended = ending
        if ending["how"] == "exception":
            facts = {"error": ending["error"], "peer_lost": ending["peer_lost"], **where}
            if error is not None and device.is_out_of_memory(error):
                self.note("oom", **facts, message=str(error)[:1000], memory=self._memory_after_error())
                self.writer.flush(_OOM_WAIT_S)
            else:
                self.note("error", **facts)  # Without the message, which could hold anything.
        self.writer.beat_now()

    def _unread_steps(self) -> list[Step]:
        latest, unread = self._heartbeat.step, list(self.reading.unread)
        return unread if latest is None or latest in unread else [*unread, latest]

    def _finish(self) -> None:
        if self.step is not None:
            self.step.figures.last = True
        try:
            self._end_period()
            self._probe.raise_device_error()
            # Polled, because waiting for an event of a hung device would keep the process from ending.
            deadline_s = time.monotonic() + _EXIT_WAIT_S
            self.reading.read()
            while self.reading.unread and time.monotonic() < deadline_s:
                time.sleep(0.01)
                self.reading.read()
        except Exception as error:
            if device_errors.is_job_error(error):
                self.note_error(error)
            raise

    def _end_period(self) -> None:
        step, self.step = self.step, None
        if step is None:
            return
        TIMELINE.anchor = None  # Or another thread's span could claim a step that ends before it.
        if len(step.spans) >= MOST_SPANS_PER_STEP:
            step.figures.truncated = True
            if not self._warned_of_long_step:
                self._warned_of_long_step = True
                notices.warn(
                    f"a step has over {MOST_SPANS_PER_STEP:,} spans; the rest are not recorded, "
                    "and the step's sums are left empty"
                )
        try:
            self._step_watch.stop(step.span)
        finally:
            self.reading.add(step)

    def _memory_after_error(self) -> dict[str, Any] | None:
        try:
            stats = self._device.allocator_stats()
        except RuntimeError:
            return None  # The allocator's counters are on the host, so this is no new error of the device.
        return None if stats is None else stats._asdict()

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


def _stop_in_child(guard: Guard) -> None:
    """A forked worker must not write to its parent's files."""
    TIMELINE.forget()
    guard.active = False
