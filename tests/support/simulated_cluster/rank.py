"""One rank's process: its device, where it is in the job, and its ground truth."""

from __future__ import annotations

import contextlib
import math
import pickle
import time
import traceback

from .device import RankDevice
from .faults import Place
from .truth import Pass, Step, Truth

_TICK_S = 0.05


def truth_path(folder, rank):
    return folder / f"truth-{rank}.pickle"


class Rank:
    def __init__(self, job, number, folder, arrivals):
        self.job, self.number = job, number
        self.device = RankDevice(job, job.ranks_per_host or job.ranks, self._block_for_ever)
        self.place = Place(number)
        self.truth = Truth()
        self.open_pass = None
        #: For hooks: each is called with every model chunk as it is built, or with each `Place` entered.
        self.on_model, self.on_entering = [], []
        self._folder, self._arrivals = folder, arrivals
        self._started_s = time.monotonic()
        self._at_step_start = None

    def compute(self, part, ms):
        """Launch a kernel that takes `ms` on a healthy device, and return what it takes on this one."""
        ms *= math.prod(fault.compute_factor(self.place) for fault in self.job.faults)
        ms = self.device.run_kernel(ms)
        if self.open_pass is not None:
            self.open_pass.work_ms[part] += ms
        return ms

    def enter(self, phase, microbatch=0, chunk=0):
        self.place = self.place._replace(phase=phase, microbatch=microbatch, chunk=chunk)
        for fault in self.job.faults:
            fault.on_entering(self.place, self.device)
        for callback in self.on_entering:
            callback(self.place)

    @contextlib.contextmanager
    def timing_pass(self, phase, microbatch, chunk):
        outside = self.place
        self.place = outside._replace(phase=phase, microbatch=microbatch, chunk=chunk)
        self.open_pass = Pass(self.place, self.device.stream_position_ms())
        self.truth.passes.append(self.open_pass)
        yield
        self.open_pass.end_ms = self.device.stream_position_ms()
        self.place, self.open_pass = outside, None

    def begin_step(self, number, replica):
        device = self.device
        if self.truth.steps:
            self._total_step()
        self.truth.steps.append(Step(number, device.host_ms))
        self._at_step_start = device.host_waited_ms, device.drained_ms, device.calls.copy()
        self.place = Place(self.number, replica, number)
        self.enter("step")
        return self.truth.steps[-1]

    def end_step(self):
        self._total_step()
        self.truth.steps[-1].allocated_bytes = self._allocator.allocated_bytes
        self.enter("after_step")

    def write_truth(self):
        self.truth.calls = self.device.calls
        self.truth.peak_allocated_bytes = self._allocator.highest["allocated_bytes"]
        self.truth.peak_reserved_bytes = self._allocator.highest["reserved_bytes"]
        unfinished = self._folder / f"unfinished-{self.number}"
        unfinished.write_bytes(pickle.dumps(self.truth))
        unfinished.rename(truth_path(self._folder, self.number))

    @property
    def _allocator(self):
        return self.device.allocators[self.device.current_index]

    def _total_step(self):
        step, device = self.truth.steps[-1], self.device
        waited_ms, drained_ms, calls = self._at_step_start
        step.step_ms = device.host_ms - step.start_ms
        step.drain_ms = device.drained_ms - drained_ms
        step.host_wait_ms = device.host_waited_ms - waited_ms - step.drain_ms
        step.calls = device.calls - calls

    def _block_for_ever(self):
        self.truth.blocked_at = self.place
        self.truth.blocked_in = [frame.name for frame in traceback.extract_stack()]
        self.write_truth()
        self._arrivals.stop(self.number)
        # From here on the host's clock follows the real one, so that a reader sees a live job.
        self.device.host_ms = max(self.device.host_ms, (time.monotonic() - self._started_s) * 1e3)
        offset_ms = self.device.host_ms - time.monotonic() * 1e3
        while True:
            time.sleep(_TICK_S)
            self.device.host_ms = offset_ms + time.monotonic() * 1e3
