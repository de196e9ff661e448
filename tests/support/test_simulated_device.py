"""The simulated device behaves as CUDA and torch_npu do where the package depends on it."""

import gc
import sys
import time

import pytest
import torch

from tests.support.simulated_device import GIB, MIB, EventCapReached, SimulatedDevice


@pytest.fixture(params=["cuda", "npu"])
def sim(request):
    with SimulatedDevice(request.param, total_gib=8, count=2).installed() as sim:
        yield sim


@pytest.fixture
def api(sim):
    return getattr(torch, sim.kind)


def recorded(api):
    event = api.Event(enable_timing=True)
    event.record()
    return event


@pytest.mark.parametrize("options", [{"kind": "cuda"}, {"kind": "npu", "transfer_to_npu": True}])
def test_everything_is_restored_on_exit(options):
    def snapshot():
        modules = [time, torch.cuda, torch.cuda.memory, torch.cuda.nvtx]
        return [dict(vars(module)) for module in modules], hasattr(torch, "npu"), "torch_npu" in sys.modules

    before = snapshot()
    with pytest.raises(KeyError), SimulatedDevice(**options).installed():
        assert torch.cuda.get_device_name().startswith("Simulated")
        raise KeyError
    assert snapshot() == before


def test_the_host_runs_ahead_until_it_synchronises(sim, api):
    epoch = time.time()
    start = recorded(api)
    sim.launch(30)
    sim.launch_until(50)
    end = recorded(api)
    sim.host_work(10)
    assert (start.query(), end.query(), sim.host_waited_ms) == (True, False, 0)
    api.synchronize()
    assert (sim.host_ms, sim.host_waited_ms, start.elapsed_time(end)) == (50, 40, 50)
    assert (time.perf_counter(), time.perf_counter_ns()) == (0.05, 50_000_000)
    assert time.time() - epoch == pytest.approx(0.05, abs=1e-6)


def test_an_event_sees_only_its_own_stream(sim, api):
    with api.stream(api.Stream()):
        sim.launch(100)
    assert recorded(api).query()
    assert sim.busy_until_ms == 100


def test_cuda_refuses_to_time_unfinished_events():
    with SimulatedDevice("cuda").installed() as sim:
        start = recorded(torch.cuda)
        sim.launch(5)
        with pytest.raises(RuntimeError, match="completed"):
            start.elapsed_time(recorded(torch.cuda))


def test_npu_drains_for_elapsed_time_and_stream_hashes_but_not_for_queries():
    with SimulatedDevice("npu").installed() as sim:
        start = recorded(torch.npu)
        sim.launch(5)
        end = recorded(torch.npu)
        sim.stall_launch_queue(20)
        assert not recorded(torch.npu).query()
        assert sim.calls["drain"] == 0
        assert (start.elapsed_time(end), sim.host_ms) == (5, 20)
        hash(torch.npu.current_stream())
        assert sim.calls["drain"] == 2
        with pytest.raises(RuntimeError, match="107007"):
            end.elapsed_time(start)
        with pytest.raises(TypeError, match="external"):
            torch.npu.Event(external=False)


def test_a_full_launch_queue_blocks_the_host():
    sim = SimulatedDevice("npu", launch_ms=1)
    for _ in range(4096 + 3):
        sim.launch(0)
    assert sim.host_waited_ms == 3


def test_times_are_float32_on_a_drifting_clock():
    with SimulatedDevice(drift_ppm=100).installed() as sim:
        start = recorded(torch.cuda)
        sim.host_work(86_400_003)
        assert start.elapsed_time(recorded(torch.cuda)) == 86_408_640


def test_an_unrecorded_event_is_done_but_has_no_time(api):
    event = api.Event(enable_timing=True)
    assert event.query()
    with pytest.raises(RuntimeError, match="recorded"):
        event.elapsed_time(recorded(api))


def test_an_event_stays_with_its_first_device(sim, api):
    api.set_device(1)
    event = recorded(api)
    assert sim.contexts == {1}
    with api.device(0), pytest.raises(RuntimeError, match="device 1"):
        event.record()


def test_the_event_cap_counts_recorded_events():
    with SimulatedDevice("npu", event_cap=2).installed() as sim:
        events = [recorded(torch.npu), recorded(torch.npu)]
        extra = torch.npu.Event()
        with pytest.raises(EventCapReached):
            extra.record()
        events.clear()
        extra.record()
        assert sim.live_events == 1


def test_capture_refuses_events_and_waits(sim, api):
    event = recorded(api)
    with sim.capture():
        assert api.is_current_stream_capturing()
        for call in (event.record, event.query, event.synchronize, api.synchronize, api.empty_cache):
            with pytest.raises(RuntimeError, match="capturing"):
                call()


def test_statistics_are_empty_until_something_initialises_the_device(api):
    api.empty_cache()
    assert (api.memory_stats_as_nested_dict(), api.is_initialized()) == ({}, False)
    assert api.mem_get_info() == (8 * GIB, 8 * GIB)
    assert api.memory_stats_as_nested_dict()["reserved_bytes"]["all"] == {"current": 0, "peak": 0}


def test_garbage_pins_a_whole_segment_until_it_is_collected(sim, api):
    sim.allocate(GIB).free()
    cycle = [sim.allocate(2 * MIB)]
    cycle.append(cycle)
    api.empty_cache()
    assert (api.memory_allocated(), api.memory_reserved()) == (2 * MIB, GIB)
    del cycle
    gc.collect()
    api.empty_cache()
    assert api.memory_reserved() == 0


def test_tensors_flush_the_cache_but_outside_allocations_cannot(sim, api):
    sim.allocate(6 * GIB).free()
    with pytest.raises(torch.distributed.DistBackendError):
        sim.allocate_outside(3 * GIB)
    block = sim.allocate(7 * GIB)
    assert api.memory_stats_as_nested_dict()["num_alloc_retries"] == 1
    with pytest.raises(torch.cuda.OutOfMemoryError, match=f"{sim.kind.upper()} out of memory"):
        sim.allocate(block.nbytes)


def test_emptying_an_empty_cache_waits_only_on_npu(sim, api):
    sim.launch(7)
    api.empty_cache()
    assert sim.host_waited_ms == {"cuda": 0, "npu": 7}[sim.kind]


def test_an_old_npu_lacks_the_newer_calls_and_the_oom_class():
    with SimulatedDevice("npu", old=True).installed() as sim:
        assert not hasattr(torch.npu, "is_current_stream_capturing")
        assert not hasattr(torch.npu, "ipc_collect")
        with pytest.raises(RuntimeError, match="NPU out of memory") as raised:
            sim.allocate(81 * GIB)
        assert raised.type is RuntimeError


def test_profiler_ranges_are_logged(sim, api):
    ranges = api.mstx if sim.is_npu else api.nvtx
    ranges.range_end(ranges.range_start("forward"))
    assert sim.ranges == [("start", "forward"), ("end", "forward")]
