"""What the package assumes of a device. Runs on both simulated ones, and on a real one where present."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from mindspeed_perf import device
from mindspeed_perf.memory.cleaning import release_cache
from mindspeed_perf.timing.pool import POOL
from mindspeed_perf.timing.stopwatch import Stopwatch
from tests.support.simulated_device import MIB, SimulatedDevice


@contextlib.contextmanager
def real_rig():
    found = device.current()
    if found.kind == "cpu":
        pytest.skip("this machine has no GPU or NPU")
    matrix = torch.zeros(4096, 4096, device=found.kind)
    yield SimpleNamespace(
        work=lambda: [(matrix @ matrix).shape for _ in range(20)],
        allocate=lambda nbytes: torch.empty(nbytes, dtype=torch.uint8, device=found.kind),
    )


@contextlib.contextmanager
def simulated_rig(kind, **options):
    with SimulatedDevice(kind, **options).installed() as sim:
        sim.use_device()
        yield SimpleNamespace(work=lambda: sim.launch(50), allocate=sim.allocate)


RIGS = {
    "simulated cuda": lambda: simulated_rig("cuda"),
    "simulated npu": lambda: simulated_rig("npu"),
    "simulated old npu": lambda: simulated_rig("npu", old=True),
    "real": real_rig,
}


@pytest.fixture(params=RIGS)
def rig(request):
    with RIGS[request.param]() as rig:
        yield rig


def run_spans(rig, watch, count):
    spans = []
    for _ in range(count):
        spans.append(watch.start())
        rig.work()
        watch.stop(spans[-1])
    return spans


def test_spans_are_timed_by_events_without_synchronising(rig):
    watch = Stopwatch("x")
    with mock.patch.object(device.current().api, "synchronize") as synchronize:
        spans = run_spans(rig, watch, 3)
        assert [span.device_ms for span in spans] == [None] * 3
        watch.settle()
    assert not synchronize.called and all(span.device_ms > 0 for span in spans)
    assert watch.total_ms == pytest.approx(sum(span.device_ms for span in spans))


def test_events_are_used_again(rig, monkeypatch):
    monkeypatch.setenv("MINDSPEED_PERF_EVENTS", "4")
    watch = Stopwatch("x")
    spans = run_spans(rig, watch, 10)
    watch.settle()
    assert len(POOL._pairs) <= 2 and all(span.device_ms > 0 for span in spans)


def test_the_cache_is_seen_and_released(rig):
    found = device.current()
    block = rig.allocate(256 * MIB)
    assert found.allocator_stats().allocated_bytes >= 256 * MIB
    del block
    assert release_cache(found, collect=False) >= 256 * MIB
    assert 0 < found.driver_free_bytes() <= found.total_bytes()


def test_running_out_of_memory_is_recognised(rig):
    with pytest.raises(RuntimeError) as caught:
        rig.allocate(2 * device.current().total_bytes())
    assert device.is_out_of_memory(caught.value) and not device.is_out_of_memory(RuntimeError("other"))
