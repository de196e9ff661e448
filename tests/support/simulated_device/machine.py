"""The simulated machine: its clocks, queues and counters, and the controls that a test uses."""

from __future__ import annotations

import contextlib
from collections import Counter, deque

import torch

from .allocator import GIB, Allocator
from .install import EPOCH_SECONDS, installed
from .streams import Event, Stream

LAUNCH_QUEUE_SLOTS = 4096
_ABSENT_FROM_OLD_NPU = ("is_current_stream_capturing", "ipc_collect")
REPORTING_ERRORS = (
    *("event_record", "event_synchronize", "elapsed_time"),
    *("synchronize", "stream_synchronize", "empty_cache", "drain"),
)


class EventCapReached(BaseException):
    """The real runtime would hang here. Not an Exception, so that no error guard can hide it."""


class SimulatedDevice:
    """A host and `count` devices. No time passes unless a test spends it or the host waits.

    drift_ppm: how much faster the device's clock runs than the host's.
    launch_ms: what the NPU's launch thread spends on each task.
    old: an NPU of the 6.0 line, without the capture check and `ipc_collect`.
    without: calls that this NPU's release lacks, such as "mem_get_info" or "mstx.range_start".
    plain_oom: an NPU up to 7.3, whose out-of-memory error is a bare RuntimeError; `old` implies it.
    transfer_to_npu: the NPU also answers under `torch.cuda`, as it does with MindSpeed.
    """

    def __init__(
        self,
        kind="cuda",
        total_gib=80,
        count=1,
        event_cap=65535,
        *,
        drift_ppm=0.0,
        launch_ms=0.0,
        old=False,
        without=(),
        plain_oom=False,
        transfer_to_npu=False,
        allocator_backend="native",
    ):
        if kind not in ("cuda", "npu"):
            raise ValueError(f"kind must be 'cuda' or 'npu', not {kind!r}")
        if kind == "cuda" and (launch_ms or old or without or plain_oom or transfer_to_npu):
            raise ValueError("launch_ms, old, without, plain_oom and transfer_to_npu describe an NPU")
        self.kind = kind
        self.is_npu = kind == "npu"
        self.count = count
        self.event_cap = event_cap
        self.drift_ppm = drift_ppm
        self.launch_ms = launch_ms
        self.old = old
        self.without = {*without, *(_ABSENT_FROM_OLD_NPU if old else ())}
        self.plain_oom = plain_oom or old
        self.transfer_to_npu = transfer_to_npu
        self.allocator_backend = allocator_backend

        self.calls = Counter()
        self.log = []
        self.ranges = []  # ("start", message) and ("end", message), in order
        self.contexts = set()
        self.host_ms = 0.0
        self.host_waited_ms = 0.0

        self.capturing = False
        self._failure = None
        self.current_index = 0
        self.allocators = [Allocator(int(total_gib * GIB)) for _ in range(count)]
        self.streams = []
        self.default_streams = [self.new_stream(index) for index in range(count)]
        self.current_streams = list(self.default_streams)
        self.event_type = type("Event", (Event,), {"_sim": self})
        self.event_slots = [0] * count
        self._launch_thread_free_ms = 0.0
        self._queued_launches_ms = deque()

    # What a test does.

    def installed(self, epoch_s=EPOCH_SECONDS):
        """Context manager: answer torch's device calls, and drive `time` from the virtual host clock."""
        return installed(self, epoch_s)

    def host_work(self, ms):
        self.host_ms += ms

    def launch(self, ms, stream=None):
        """Queue a kernel that runs for `ms`, and return at once."""
        stream = self.resolve_stream(stream)
        stream.busy_until_ms = max(stream.busy_until_ms, self.enqueue()) + ms

    def launch_until(self, t_ms, stream=None):
        """Hold the stream until the host clock reads `t_ms`, as waiting for a peer's message does."""
        stream = self.resolve_stream(stream)
        stream.busy_until_ms = max(stream.busy_until_ms, self.enqueue(), t_ms)

    def stall_launch_queue(self, ms):
        """Keep the NPU's launch thread busy, so that later tasks stay queued. CUDA has no such thread."""
        if self.is_npu:
            self._launch_thread_free_ms = max(self._launch_thread_free_ms, self.host_ms) + ms

    def fail_next(self, error, call=None):
        """Raise `error` once: from the next `call`, or else from the next call that reaches the runtime."""
        self._failure = error, REPORTING_ERRORS if call is None else (call,)

    @contextlib.contextmanager
    def capture(self):
        """Capture a graph: whatever would query or wait for the device raises."""
        self.use_device()
        previous, self.capturing = self.capturing, True
        try:
            yield
        finally:
            self.capturing = previous

    def allocate(self, nbytes, device=None):
        """Allocate as a tensor does. The memory returns to the cache with the block."""
        block = self.allocators[self.use_device(device)].allocate(nbytes)
        if block is None:
            error = RuntimeError if self.plain_oom else torch.cuda.OutOfMemoryError
            raise error(f"{self.kind.upper()} out of memory. Tried to allocate {nbytes / GIB:.2f} GiB")
        return block

    def allocate_outside(self, nbytes, device=None):
        """Allocate as NCCL, HCCL or another process does, without help from the cache."""
        block = self.allocators[self.use_device(device)].allocate_outside(nbytes)
        if block is None:
            library = "HCCL" if self.is_npu else "NCCL"
            raise torch.distributed.DistBackendError(f"{library} error: failed to allocate {nbytes} bytes")
        return block

    def reset_counters(self):
        self.calls.clear()
        self.log.clear()
        self.host_waited_ms = 0.0

    @property
    def busy_until_ms(self):
        return max(stream.busy_until_ms for stream in self.streams)

    @property
    def live_events(self):
        """Events that hold a slot: recorded at least once, and not yet destroyed."""
        return sum(self.event_slots)

    # What the simulated API is built from.

    def note(self, call):
        self.calls[call] += 1
        self.log.append(call)
        if self._failure is not None and call in self._failure[1]:
            error, self._failure = self._failure[0], None
            raise error

    def refuse_in_capture(self, call):
        if self.capturing:
            raise RuntimeError(f"{call} is not permitted while a stream is capturing")

    def index_of(self, device):
        if isinstance(device, str):
            ordinal = device.partition(":")[2]
            device = int(ordinal) if ordinal else None
        elif isinstance(device, torch.device):
            device = device.index
        index = self.current_index if device is None else device
        if not 0 <= index < self.count:
            raise RuntimeError(f"invalid device ordinal {index}")
        return index

    def use_device(self, device=None):
        """Return the device's index, creating its context on first use."""
        index = self.index_of(device)
        self.contexts.add(index)
        return index

    def new_stream(self, index):
        stream_id = sum(stream.device_index == index for stream in self.streams)
        self.streams.append(Stream(self, index, stream_id))
        return self.streams[-1]

    def resolve_stream(self, stream):
        return self.current_streams[self.use_device()] if stream is None else stream

    def take_event_slot(self, index):
        if self.event_slots[index] >= self.event_cap:
            raise EventCapReached(f"device {index} already has {self.event_cap} live events")
        self.event_slots[index] += 1

    def wait_until(self, t_ms):
        if t_ms > self.host_ms:
            self.host_waited_ms += t_ms - self.host_ms
            self.host_ms = t_ms

    def wait_for_device(self, index):
        self.wait_until(max(s.busy_until_ms for s in self.streams if s.device_index == index))

    def enqueue(self):
        """Hand one task over, and return when it reaches the device."""
        if not self.is_npu:
            return self.host_ms
        queued = self._queued_launches_ms
        while queued and queued[0] <= self.host_ms:
            queued.popleft()
        if len(queued) >= LAUNCH_QUEUE_SLOTS:
            self.wait_until(queued.popleft())
        self._launch_thread_free_ms = max(self._launch_thread_free_ms, self.host_ms) + self.launch_ms
        queued.append(self._launch_thread_free_ms)
        return self._launch_thread_free_ms

    def drain(self):
        """Wait for the NPU's launch queue to empty, which is not waiting for the device."""
        if self.is_npu:
            self.note("drain")
            self.wait_until(self._launch_thread_free_ms)
