"""A rank's simulated device: one that has peers, can hang, and can fail."""

from __future__ import annotations

import math
from collections import deque

import torch

from tests.support.simulated_device import SimulatedDevice
from tests.support.simulated_device.machine import REPORTING_ERRORS

ERROR_TEXTS = {
    "cuda": "CUDA error: an illegal memory access was encountered",
    "npu": "The Inner error is reported as above. The process exits for this inner error",
}
_REPORTING_ERRORS = (*REPORTING_ERRORS, "operator", "kernel", "collective", "copy", "blocking_read")


class RankDevice(SimulatedDevice):
    def __init__(self, job, devices, block_for_ever):
        npu = {"launch_ms": job.costs.npu_launch_ms, "transfer_to_npu": True} if job.device == "npu" else {}
        super().__init__(job.device, job.memory_gib, devices, **npu)
        self.log = deque(maxlen=1000)
        self.drained_ms = 0.0
        #: Replaces the length of the next kernel.
        self.next_kernel_ms = None
        #: Gives the time at which all queued communication ends.
        self.finish_communication = lambda: 0.0
        self._costs = job.costs
        self._block_for_ever = block_for_ever
        self._kernel_ends_ms = deque()
        self._failing_calls = ()
        self._dropping = False

    def run_kernel(self, ms):
        """Queue a kernel at the host's expense, and return its length."""
        self.note("kernel")
        if self._dropping:
            self.calls["dropped_kernel"] += 1
            return 0.0
        if self.next_kernel_ms is not None:
            ms, self.next_kernel_ms = self.next_kernel_ms, None
        if len(self._kernel_ends_ms) >= self._costs.queued_kernels:
            self.wait_until(self._kernel_ends_ms.popleft())
        self.host_work(self._costs.host_launch_ms)
        self.launch(ms)
        self._kernel_ends_ms.append(self.resolve_stream(None).busy_until_ms)
        return ms

    def stream_position_ms(self):
        """When the current stream will be done with what it has, found without queuing anything."""
        stream = self.current_streams[self.current_index]
        return max(stream.busy_until_ms, self._launch_thread_free_ms, self.host_ms)

    def block_on_stream(self):
        """What reading a value or a blocking copy does."""
        self.note("blocking_read")
        self.drain()
        self.wait_until(self.resolve_stream(None).busy_until_ms)

    def fail_operator(self, call):
        self._failing_calls = _REPORTING_ERRORS if call is None else (call,)

    def note(self, call):
        super().note(call)
        if call in self._failing_calls:
            # torch_npu raises once and then drops every operator. CUDA's error is sticky.
            self._failing_calls = () if self.is_npu else (*_REPORTING_ERRORS, "event_query")
            self._dropping = self.is_npu
            raise RuntimeError(ERROR_TEXTS[self.kind])

    def host_work(self, ms):
        if ms == math.inf:
            self._block_for_ever()
        super().host_work(ms)

    def wait_until(self, t_ms):
        if t_ms == math.inf:
            self._block_for_ever()
        super().wait_until(t_ms)

    def wait_for_device(self, index):
        self.wait_until(self.finish_communication())
        super().wait_for_device(index)

    def drain(self):
        before_ms = self.host_ms
        super().drain()
        self.drained_ms += self.host_ms - before_ms

    def index_of(self, device):
        is_a_tensors = isinstance(device, torch.device) and device.type == "cpu"
        return super().index_of(None if is_a_tensors else device)
