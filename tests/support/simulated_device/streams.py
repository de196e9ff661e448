"""Streams and events."""

from __future__ import annotations

import struct


def _float32(value):
    return struct.unpack("f", struct.pack("f", value))[0]


class Stream:
    def __init__(self, sim, device_index, stream_id):
        self._sim = sim
        self.device_index = device_index
        self.stream_id = stream_id
        self.busy_until_ms = 0.0

    def synchronize(self):
        self._sim.note("stream_synchronize")
        self._sim.refuse_in_capture("Stream.synchronize")
        self._sim.drain()
        self._sim.wait_until(self.busy_until_ms)

    def wait_stream(self, other, /):
        self._sim.launch_until(other.busy_until_ms, self)

    def wait_event(self, event):
        event.wait(self)

    def record_event(self, event=None):
        event = event or self._sim.event_type()
        event.record(self)
        return event

    # torch_npu reads the native handle to hash or print a stream, and that drains.
    def __hash__(self):
        self._sim.drain()
        return hash((self.device_index, self.stream_id))

    def __repr__(self):
        self._sim.drain()
        return f"<simulated {self._sim.kind} stream {self.stream_id} on device {self.device_index}>"


class Event:
    """Each machine makes a subclass that sets `_sim`."""

    _sim = None
    _device_index = None  # Set by the first record, which creates the native event.
    _reached_ms = None

    def __init__(self, enable_timing=False, blocking=False, interprocess=False, **options):
        unknown = set(options) - (set() if self._sim.is_npu else {"external"})
        if unknown:
            raise TypeError(f"Event() got an unexpected keyword argument {min(unknown)!r}")
        self._sim.note("event_create")
        self._enable_timing = enable_timing

    def __del__(self):
        if self._device_index is not None:
            self._sim.event_slots[self._device_index] -= 1

    def record(self, stream=None):
        sim = self._begin("event_record")
        stream = sim.resolve_stream(stream)
        if self._device_index is None:
            sim.take_event_slot(stream.device_index)
            self._device_index = stream.device_index
        elif self._device_index != stream.device_index:
            raise RuntimeError(
                f"an event of device {self._device_index} cannot be recorded on device {stream.device_index}"
            )
        sim.launch(0, stream)
        self._reached_ms = stream.busy_until_ms

    def wait(self, stream=None):
        self._begin("event_wait").launch_until(self._reached_ms or 0.0, stream)

    def query(self):
        sim = self._begin("event_query")
        return self._reached_ms is None or self._reached_ms <= sim.host_ms

    def synchronize(self):
        sim = self._begin("event_synchronize")
        if self._reached_ms is not None:
            if sim.old:
                sim.drain()
            sim.wait_until(self._reached_ms)

    def elapsed_time(self, end, /):
        sim = self._begin("elapsed_time")
        if not (self._enable_timing and end._enable_timing):
            raise RuntimeError("both events need enable_timing=True")
        if self._reached_ms is None or end._reached_ms is None:
            raise RuntimeError("both events must be recorded first")
        if self._device_index != end._device_index:
            raise RuntimeError("the events belong to different devices")
        both_reached_ms = max(self._reached_ms, end._reached_ms)
        if sim.is_npu:
            sim.drain()
            sim.wait_until(both_reached_ms)
            if end._reached_ms < self._reached_ms:
                raise RuntimeError("NPU error 107007: the timestamps are reversed")
        elif both_reached_ms > sim.host_ms:
            raise RuntimeError("both events must be completed first")
        return _float32((end._reached_ms - self._reached_ms) * (1 + sim.drift_ppm / 1e6))

    def _begin(self, call):
        self._sim.note(call)
        self._sim.refuse_in_capture(call)
        return self._sim
