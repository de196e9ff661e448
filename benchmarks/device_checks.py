"""What the package assumes of a device. The tests run these on the simulated ones, gpu_checks.sh on a GPU.

They are plain functions, so that the machine with the GPU needs no test framework.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, Iterator
from unittest import mock

import torch

from mindspeed_perf import Timer, get_timers, record_step
from mindspeed_perf.runtime import device, session
from mindspeed_perf.runtime.features.cleaning.cache import release_cache
from mindspeed_perf.runtime.timing.pool import POOL
from mindspeed_perf.schema.files import HEARTBEAT_SUFFIX

MIB = 2**20
_MATRIX_SIZE, _PRODUCTS = 4096, 40
_SIMULATED_WORK_MS = 100
# About four seconds on a GPU.
_HUNG_CYCLES = 8 * 10**9
_HEARTBEAT_WAIT_S = 30


class RealRig:
    def __init__(self) -> None:
        self._kind, self._api = device.current().kind, device.current().api
        self._matrix = torch.zeros(_MATRIX_SIZE, _MATRIX_SIZE, device=self._kind)
        self._side_stream = self._api.Stream()
        # The first product on a stream loads kernels and allocates, which holds up the host.
        self.work()
        with self.on_side_stream():
            self.work()
        self._api.synchronize()

    def work(self) -> None:
        """Queues tens of milliseconds of work on the current stream, and returns at once."""
        for _ in range(_PRODUCTS):
            torch.mm(self._matrix, self._matrix)

    def hang(self) -> None:
        """Queues seconds of work. A thread waits for it inside the driver, as a hung job's host does."""
        if self._kind == "cuda":
            self._api._sleep(_HUNG_CYCLES)
        else:
            for _ in range(20):
                self.work()
        threading.Thread(target=self._api.current_stream().synchronize).start()

    def allocate(self, nbytes: int) -> object:
        return torch.empty(nbytes, dtype=torch.uint8, device=self._kind)

    def on_side_stream(self) -> Any:
        return self._api.stream(self._side_stream)

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        """A query or a wait inside spoils the capture, and its end then raises."""
        graph = self._api.NPUGraph() if self._kind == "npu" else self._api.CUDAGraph()
        with self._api.graph(graph, stream=self._side_stream):
            yield
        graph.replay()
        self._api.synchronize()


class SimulatedRig:
    def __init__(self, sim: Any) -> None:
        sim.use_device()
        self._sim, self._api = sim, device.current().api
        self._side_stream = self._api.Stream()
        self.allocate, self.capture = sim.allocate, sim.capture

    def work(self) -> None:
        self._sim.launch(_SIMULATED_WORK_MS)

    def hang(self) -> None:
        self._sim.launch(1000 * _SIMULATED_WORK_MS)

    def on_side_stream(self) -> Any:
        return self._api.stream(self._side_stream)


def _work_ms(rig: Any) -> float:
    """One piece of work on the current stream, by torch's own events."""
    api = device.current().api
    start, end = api.Event(enable_timing=True), api.Event(enable_timing=True)
    start.record()
    rig.work()
    end.record()
    api.synchronize()
    return float(start.elapsed_time(end))


def _assert_holds(timer: Timer, pieces: int, work_ms: float) -> None:
    """Loosely, since a device's speed varies. A span on the host clock or the wrong stream reads about 0."""
    assert timer.count == pieces, f"{timer.name}: {timer.count} intervals, not {pieces}"
    total_ms, expected_ms = timer.total_time_ms, pieces * work_ms
    assert 0.6 < total_ms / expected_ms < 1.5, f"{timer.name}: {total_ms:.2f} ms, not {expected_ms:.2f}"


def spans_are_timed_by_events_and_the_host_runs_on(rig: Any) -> None:
    work_ms, timer = _work_ms(rig), Timer("work")
    for _ in range(3):
        with timer:
            rig.work()
            work_done = device.current().api.Event()
            work_done.record()
    assert not work_done.query(), "the host waited for the device"
    _assert_holds(timer, 3, work_ms)


def events_are_used_again(rig: Any) -> None:
    work_ms, timer = _work_ms(rig), Timer("work")
    with mock.patch.dict(os.environ, MINDSPEED_PERF_EVENTS="4"):
        POOL.forget()
        for _ in range(10):  # Without reuse, eight of them would fall back on the host clock.
            with timer:
                rig.work()
        _assert_holds(timer, 10, work_ms)
    POOL.forget()


def spans_follow_stream_changes(rig: Any) -> None:
    work_ms = _work_ms(rig)
    for name, on_stream in (
        ("default stream", contextlib.nullcontext),
        ("side stream", rig.on_side_stream),
        ("default stream again", contextlib.nullcontext),
    ):
        with on_stream(), Timer(name) as timer:
            rig.work()
        device.current().synchronize()
        _assert_holds(timer, 1, work_ms)


def spans_skip_graph_capture(rig: Any) -> None:
    work_ms, timer = _work_ms(rig), Timer("work")
    with timer:  # Still unread as the capture begins.
        rig.work()
    with rig.capture():
        timer.start()
        rig.work()
        captured_ms = timer.stop()
    assert captured_ms is not None and math.isnan(captured_ms), f"a captured span read {captured_ms} ms"
    with timer:
        rig.work()
    _assert_holds(timer, 2, work_ms)


def the_cache_is_seen_and_released(rig: Any) -> None:
    found = device.current()
    found.empty_cache()  # So that the block shares its segment with nothing.
    block = rig.allocate(256 * MIB)
    assert found.allocator_stats().allocated_bytes >= 256 * MIB
    del block
    assert release_cache(found, collect=False) >= 256 * MIB
    assert 0 < found.driver_free_bytes() <= found.total_bytes()


def running_out_of_memory_is_recognised(rig: Any) -> None:
    try:
        rig.allocate(2 * device.current().total_bytes())
    except RuntimeError as error:
        assert device.is_out_of_memory(error), error
    else:
        raise AssertionError("twice the device's memory was allocated")
    assert not device.is_out_of_memory(RuntimeError("other"))


def the_position_of_a_hung_kernel_is_recorded(rig: Any) -> None:
    with _recording() as folder, record_step():
        timers = get_timers()
        with timers.before:
            rig.work()
        device.current().synchronize()
        with timers.hung:
            rig.hang()
        with timers.after:
            beat = _beat_with_device_position(folder)
        device.current().synchronize()
    on_host, on_device = ([span["name"] for span in one["open_spans"]] for one in (beat, beat["device"]))
    assert (on_host, beat["device"]["state"], on_device) == (["after"], "behind", ["hung"]), beat


@contextlib.contextmanager
def _recording() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, MINDSPEED_PERF_DIR=folder):
        os.environ["MINDSPEED_PERF_STALL_S"] = "0.4"
        session.renew()
        session.apply()
        try:
            yield Path(folder)
        finally:
            session.renew()


def _beat_with_device_position(folder: Path) -> dict[str, Any]:
    deadline_s = time.monotonic() + _HEARTBEAT_WAIT_S
    while time.monotonic() < deadline_s:
        time.sleep(0.05)
        for path in folder.rglob("*" + HEARTBEAT_SUFFIX):
            with contextlib.suppress(ValueError):  # It is being overwritten.
                beat: dict[str, Any] = json.loads(path.read_text())
                if beat.get("device") and [span["name"] for span in beat["open_spans"]] == ["after"]:
                    return beat
    raise AssertionError("no heartbeat said where the device is")


#: Capture comes last, since one that fails can leave the process unable to use the device.
CHECKS = (
    spans_are_timed_by_events_and_the_host_runs_on,
    events_are_used_again,
    spans_follow_stream_changes,
    the_cache_is_seen_and_released,
    running_out_of_memory_is_recognised,
    the_position_of_a_hung_kernel_is_recorded,
    spans_skip_graph_capture,
)
