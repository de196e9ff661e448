import gc

import pytest
import torch

import mindspeed_perf as perf
from tests.support.simulated_device import GIB


def test_monitoring_reads_every_device_and_touches_no_other(make_sim, capsys):
    sim = make_sim(count=3, total_gib=32)
    _live = sim.allocate(2 * GIB)
    sim.allocate(GIB).free()
    assert perf.detect_available_gpus() == [0, 1, 2]
    readings = perf.monitor_gpu_memory()
    assert readings[0] == {"total_gib": 32, "allocated_gib": 2, "reserved_gib": 3}
    assert readings[2] == {"total_gib": 32, "allocated_gib": 0, "reserved_gib": 0}
    assert "total 32.00 GiB, allocated 2.00 GiB, reserved 3.00 GiB" in capsys.readouterr().out
    assert list(perf.monitor_gpu_memory([1, 7])) == list(perf.monitor_gpu_memory(1)) == [1]
    assert "7: not available" in capsys.readouterr().out
    assert sim.contexts == {0} and not sim.calls["set_device"]


def test_every_spelling_of_a_device(make_sim):
    sim = make_sim(count=2, total_gib=16)
    for name in ("cuda", "cuda:1", 1, torch.device("cuda", 1), f"{sim.kind}:0"):
        assert perf.get_vram(name) == 16
    for name in ("cpu", "mps", "cuda:2", 9, torch.device("cpu"), "xpu"):
        assert perf.get_vram(name) is None
    assert (perf.get_vram("npu") is None) == (sim.kind == "cuda")
    for junk in ("gpu0", "cuda:x", -1, None, 1.5):
        with pytest.raises(ValueError, match="names no device"):
            perf.get_vram(junk)


def test_without_an_accelerator_everything_is_harmless():
    assert perf.detect_available_gpus() == [] and perf.monitor_gpu_memory() == {}
    for name in ("cuda", "npu:0", "mps", "cpu", 0):
        assert (perf.get_vram(name), perf.clean_memory(name), perf.clean_vram(name)) == (None, 0, 0)


def test_cleaning_collects_cycles_first_and_returns_the_bytes(make_sim):
    sim = make_sim(count=2)
    gc.collect()
    cycle = [sim.allocate(GIB, device=1)]
    cycle.append(cycle)
    del cycle
    assert perf.clean_memory("cuda:1") == GIB
    assert sim.calls["ipc_collect"] == (sim.kind == "cuda") and sim.current_index == 0
    with sim.capture():
        assert perf.clean_memory() == 0


@pytest.mark.parametrize(
    "total_gib, virtual, threshold, cleans",
    [(8.3, "", 8, True), (8.6, "", 8, False), (80, "8", 8, True), (4, "24", 8, False), (16, "", 16, True)],
)
def test_clean_vram_only_on_a_small_device(make_sim, monkeypatch, total_gib, virtual, threshold, cleans):
    monkeypatch.setenv("VIRTUAL_VRAM_SIZE", virtual)
    make_sim(total_gib=total_gib).allocate(GIB).free()
    assert perf.clean_vram("cuda", vram_threshold=threshold) == (GIB if cleans else 0)


def test_apples_gpu(monkeypatch):
    held = [3 * GIB]
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 6 * GIB)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: GIB)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: held[-1])
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: held.append(GIB))
    assert (perf.get_vram("mps"), perf.clean_vram("mps")) == (6, 2 * GIB)
