"""What the training thread does about a request: it marks the steps and, on a named rank, traces them."""

from __future__ import annotations

import os
import shutil
import time

from mindspeed_perf.runtime import device
from mindspeed_perf.runtime.features.profile.inbox import MOST_TRACE_BYTES, Inbox
from mindspeed_perf.runtime.features.profile.profilers import Profiler, profiler_for
from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.runtime.recording.naming import rank_folder
from mindspeed_perf.runtime.recording.recorder import Recorder
from mindspeed_perf.schema import profiles
from mindspeed_perf.schema.profiles import Answer, Request

# A profiler keeps its events in memory, and the pause grows with them.
_LONGEST_TRACE_S = 60.0


class Requests:
    """Handles the requests of one launch."""

    def __init__(self, guard: Guard, recorder: Recorder) -> None:
        self._guard, self._recorder = guard, recorder
        self._rank: int = recorder.writer.header["rank"]
        self._inbox = Inbox(self._rank)
        self._handled: Request | None = None
        self._profiler: Profiler | None = None
        self._iteration = 0
        #: Profiled steps that have yet to begin. The last of them is the one after the trace.
        self._steps_left = 0
        self._began_s = self._pause_s = 0.0
        self._answer = Answer(profiles.READY)
        recorder.answer_profile_request(self._answer)
        recorder.writer.on_wake = self._inbox.look

    def step_began(self, iteration: int) -> None:
        if self._inbox.error is not None:
            raise self._inbox.error
        if self._steps_left <= 1:
            self.finish_trace()  # If the last traced step could not: it raised, or was being captured.
        self._iteration = iteration
        request = self._inbox.request
        if request is not None and request is not self._handled and not self._steps_left:
            self._consider(request)
        elif request is None and self._answer.state == profiles.WAITING:
            self._publish(Answer(profiles.READY))
        if self._steps_left:
            self._steps_left -= 1
            self._mark_step()

    def step_ended(self) -> None:
        if self._profiler is None:
            return
        if self._steps_left == 1 or time.monotonic() - self._began_s >= _LONGEST_TRACE_S:
            self.finish_trace()

    def finish_trace(self) -> None:
        # Waiting for the device would break the capture of a graph.
        if self._profiler is None or device.current().is_capturing():
            return
        device.current().synchronize()  # torch_npu's profiler would swallow an error of the device.
        began_s = time.monotonic()
        self._profiler.stop_and_write()
        self._profiler = None
        self._inbox.has_new_trace = True
        self._guard.count("traces")
        pause_s = round(self._pause_s + time.monotonic() - began_s, 3)
        self._publish(self._answer._replace(state=profiles.DONE, last_step=self._iteration, pause_s=pause_s))

    def close(self, reason: str, at_exit: bool) -> None:
        self._recorder.writer.on_wake = None
        if self._answer.state != profiles.DONE or not self._guard.active:
            self._publish(Answer(profiles.OFF, reason=reason))
        profiler, self._profiler = self._profiler, None
        if profiler is not None:
            profiler.discard(at_exit)

    def _consider(self, request: Request) -> None:
        is_named = self._rank in request.ranks
        if self._iteration < request.first_step:
            if is_named and self._answer.request != request.id:
                self._publish(Answer(profiles.WAITING, request.id))
            return
        if is_named and device.current().is_capturing():
            return  # Starting waits for the device too.
        self._handled = request
        if is_named:
            self._start_trace(request)  # Also if it is late: a trace of later steps is better than none.
        else:
            # It waits for the ranks that trace, so its steps are as disturbed as theirs.
            self._steps_left = max(0, request.first_step + request.num_steps + 1 - self._iteration)

    def _start_trace(self, request: Request) -> None:
        began_s, launch = time.monotonic(), self._recorder.writer.launch
        name = profiles.trace_folder_name(launch.name, self._iteration)
        folder = os.path.join(rank_folder(launch.folder, self._rank), name)
        profiler = profiler_for(device.current(), folder, self._rank, self._recorder.has_captured_graphs)
        if refusal := profiler.refusal() or _make_folder(folder):
            self._publish(Answer(profiles.REFUSED, request.id, refusal))
            return
        self._steps_left = request.num_steps + 1
        self._recorder.note("profile", step=self._iteration, steps=self._steps_left)
        self._mark_step()  # Before the heartbeat, since a profiler can hold the GIL.
        self._publish(Answer(profiles.TRACING, request.id, folder=name, first_step=self._iteration))
        device.current().synchronize()
        self._profiler = profiler
        profiler.start(end_trace=lambda: self._guard.attempt(self.finish_trace))
        self._began_s = time.monotonic()
        self._pause_s = self._began_s - began_s

    def _mark_step(self) -> None:
        if self._recorder.step is not None:
            self._recorder.step.figures.profiled = True

    def _publish(self, answer: Answer) -> None:
        self._answer = answer
        self._recorder.answer_profile_request(answer)


def _make_folder(folder: str) -> str | None:
    """What is wrong, if anything. The job's checkpoints may need the same disk."""
    try:
        if shutil.disk_usage(os.path.dirname(folder)).free < MOST_TRACE_BYTES:
            return f"its disk has less than {MOST_TRACE_BYTES // 2**30} GiB free"
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        return f"it cannot make a folder for the trace ({error})"
    return None
