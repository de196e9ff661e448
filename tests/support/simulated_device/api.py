"""The functions of `torch.cuda` and `torch.npu`, answered by the simulated machine."""

from __future__ import annotations

import contextlib
import itertools
from types import SimpleNamespace

_DEVICE_TYPES = {"cuda": 1, "npu": 20}


class RuntimeApi:
    def __init__(self, sim):
        self._sim = sim
        self.Event = sim.event_type

    def is_available(self):
        return self._sim.count > 0

    def is_initialized(self):
        return bool(self._sim.contexts)

    def device_count(self):
        return self._sim.count

    def current_device(self):
        self._sim.note("current_device")
        return self._sim.use_device()

    def set_device(self, device):
        self._sim.note("set_device")
        self._sim.current_index = self._sim.use_device(device)

    @contextlib.contextmanager
    def device(self, device):
        sim = self._sim
        previous, sim.current_index = sim.current_index, sim.use_device(device)
        try:
            yield
        finally:
            sim.current_index = previous

    def current_stream(self, device=None):
        self._sim.note("current_stream")
        return self._sim.current_streams[self._sim.use_device(device)]

    def default_stream(self, device=None):
        return self._sim.default_streams[self._sim.use_device(device)]

    def Stream(self, device=None, priority=0):
        return self._sim.new_stream(self._sim.use_device(device))

    @contextlib.contextmanager
    def stream(self, stream):
        stream = self._sim.resolve_stream(stream)
        current, index = self._sim.current_streams, stream.device_index
        previous, current[index] = current[index], stream
        try:
            with self.device(index):
                yield
        finally:
            current[index] = previous

    def synchronize(self, device=None):
        sim = self._sim
        sim.note("synchronize")
        sim.refuse_in_capture("synchronize")
        sim.drain()
        sim.wait_for_device(sim.use_device(device))

    def is_current_stream_capturing(self):
        self._sim.note("is_capturing")
        return self._sim.capturing

    def get_device_properties(self, device=None, /):  # torch_npu calls it device_name.
        sim = self._sim
        sim.note("get_device_properties")
        sim.use_device()  # The runtime starts, but properties need no context on the device asked about.
        index = sim.index_of(device)
        gpu = {"major": 8, "minor": 0, "pci_domain_id": 0, "pci_bus_id": 0x10 + index, "pci_device_id": 0}
        extras = {} if sim.is_npu else gpu
        name = "Simulated NPU" if sim.is_npu else "Simulated GPU"
        return SimpleNamespace(name=name, total_memory=sim.allocators[index].total_bytes, **extras)

    def get_device_name(self, device=None, /):
        return self.get_device_properties(device).name


def native_calls(sim):
    """The functions of the C extension under `current_stream`, by their names."""

    def current_stream(index):
        sim.note("native_current_stream")
        stream = sim.current_streams[sim.use_device(index)]
        return stream.stream_id, stream.device_index, _DEVICE_TYPES[sim.kind]

    return {f"_{sim.kind}_getDevice": sim.use_device, f"_{sim.kind}_getCurrentStream": current_stream}


class MemoryApi:
    def __init__(self, sim):
        self._sim = sim

    def mem_get_info(self, device=None):
        self._sim.note("mem_get_info")
        allocator = self._sim.allocators[self._sim.use_device(device)]
        return allocator.driver_free_bytes, allocator.total_bytes

    def memory_stats_as_nested_dict(self, device=None):
        sim = self._sim
        sim.note("memory_stats")
        return sim.allocators[sim.index_of(device)].stats() if sim.contexts else {}

    def memory_allocated(self, device=None):
        return self._statistic(device, "allocated_bytes", "current")

    def memory_reserved(self, device=None):
        return self._statistic(device, "reserved_bytes", "current")

    def max_memory_allocated(self, device=None):
        return self._statistic(device, "allocated_bytes", "peak")

    def max_memory_reserved(self, device=None):
        return self._statistic(device, "reserved_bytes", "peak")

    def reset_peak_memory_stats(self, device=None):
        self._sim.note("reset_peak_memory_stats")
        self._sim.allocators[self._sim.index_of(device)].reset_peaks()

    def empty_cache(self):
        sim = self._sim
        sim.note("empty_cache")
        sim.refuse_in_capture("empty_cache")
        if sim.contexts:
            sim.drain()
        for index in sim.contexts:
            freed_bytes = sim.allocators[index].release_free_segments()
            # CUDA waits inside the driver's free; torch_npu waits whether or not it frees anything.
            if freed_bytes or sim.is_npu:
                sim.wait_for_device(index)

    def ipc_collect(self):
        self._sim.note("ipc_collect")
        self._sim.use_device()

    def get_allocator_backend(self):
        return self._sim.allocator_backend

    def _statistic(self, device, name, level):
        stats = self.memory_stats_as_nested_dict(device)
        return stats[name]["all"][level] if stats else 0


class RangeApi:
    """NVTX or MSTX."""

    def __init__(self, sim):
        self._sim = sim
        self._ids = itertools.count(1)
        self._open_messages = {}

    def range_start(self, message, stream=None):
        sim = self._sim
        if stream is not None and not sim.is_npu:
            raise TypeError("nvtx.range_start takes no stream")
        sim.note("range_start")
        if stream is not None and sim.old:
            sim.drain()
        range_id = next(self._ids)
        self._open_messages[range_id] = message
        sim.ranges.append(("start", message))
        return range_id

    def range_end(self, range_id):
        self._sim.note("range_end")
        self._sim.ranges.append(("end", self._open_messages.pop(range_id)))
