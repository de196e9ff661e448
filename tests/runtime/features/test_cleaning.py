"""When memory is cleaned, on simulated devices."""

import gc
from unittest import mock

import pytest

import mindspeed_perf as perf
from tests.support.in_process import Trainer
from tests.support.simulated_device import GIB, MIB

BOUNDARIES_PER_STEP = 4 + 4 + 1 + 1


@pytest.fixture
def start(megatron, patch, monkeypatch):
    def start(sim, settings=None, **arguments):
        patch(**settings or {})
        return Trainer(sim, megatron, monkeypatch, **arguments)

    return start


@pytest.fixture
def collections(monkeypatch):
    """Puts full collections in a simulated device's log."""

    def watch(sim):
        collect = gc.collect
        monkeypatch.setattr(gc, "collect", lambda: (sim.note("collect"), collect()))

    return watch


def fill(sim, live_gib, cached_gib):
    live = sim.allocate(int(live_gib * GIB))
    sim.allocate(int(cached_gib * GIB)).free()
    return live


@pytest.mark.parametrize(
    "total_gib, settings",
    [(8.2, {}), (80, {"VIRTUAL_VRAM_SIZE": 6}), (80, {"MINDSPEED_PERF_CLEAN": "always"})],
)
def test_a_small_device_is_cleaned_at_every_boundary_without_collecting(
    make_sim, start, collections, total_gib, settings
):
    sim = make_sim(total_gib=total_gib)
    collections(sim)
    trainer = start(sim, settings)
    trainer.in_forward = lambda: sim.allocate(100 * MIB)
    trainer.run(10)
    before = perf.status()["memory"]["counters"]
    sim.reset_counters()
    trainer.run(5)
    after = perf.status()["memory"]["counters"]
    assert sim.calls["empty_cache"] == after["cleanings"] - before["cleanings"] == 5 * BOUNDARIES_PER_STEP
    assert after["freed_bytes"] - before["freed_bytes"] == 5 * 4 * 100 * MIB
    assert after["cleaning_ms"] > before["cleaning_ms"] and not sim.calls["collect"]


def test_off_never_cleans(make_sim, start):
    sim = make_sim(total_gib=4)
    trainer = start(sim, {"MINDSPEED_PERF_CLEAN": "off"})
    trainer.run(3)
    trainer.module.evaluate()
    assert not sim.calls["empty_cache"] and perf.status()["memory"]["state"] == "skipped"


@pytest.mark.parametrize("live_gib, cached_gib", [(10, 20), (66, 10), (79, 0.1)])
def test_ample_memory_a_job_at_95_percent_and_a_small_cache_are_left_alone(sim, start, live_gib, cached_gib):
    trainer = start(sim, microbatches=8)
    _live = fill(sim, live_gib, cached_gib)
    trainer.run(100)
    trainer.module.evaluate()
    assert not sim.calls["empty_cache"] and 0 < sim.calls["mem_get_info"] <= 10


def test_steady_steps_are_not_even_checked_under_pressure(sim, start):
    trainer = start(sim)
    _live = sim.allocate(60 * GIB)
    trainer.in_forward = lambda: sim.allocate(19 * GIB)
    trainer.run(10)
    sim.reset_counters()
    trainer.run(50)
    assert not sim.calls["empty_cache"] and not sim.calls["mem_get_info"]


@pytest.mark.parametrize("mode", ["auto", "off"])
@pytest.mark.parametrize(
    "moment", ["step 1", "first log", "first log after resume", "evaluate", "save_checkpoint"]
)
def test_memory_outside_the_allocator_is_there_at_phase_changes(sim, start, mode, moment):
    trainer = start(sim, {"MINDSPEED_PERF_CLEAN": mode}, log_interval=10)
    _live = sim.allocate(60 * GIB)
    trainer.in_forward = lambda: sim.allocate(19.5 * GIB)
    trainer.in_phase = lambda: sim.allocate_outside(GIB)
    trainer.run({"step 1": 1, "first log": 10}.get(moment, 13))
    if moment == "first log after resume":
        with trainer.timed("load-checkpoint", 0):
            trainer.args.curr_iteration = 501
        trainer.run(9)
    need_memory = getattr(trainer.module, moment, trainer.in_phase)
    if mode == "auto":
        need_memory()
        assert perf.status()["memory"]["counters"]["freed_bytes"] >= 19.5 * GIB
    else:
        with pytest.raises(RuntimeError, match="failed to allocate"):
            need_memory()


def test_cleaning_backs_off_while_it_frees_nothing(sim, start):
    trainer = start(sim)
    sim.allocate(79 * GIB).free()
    _pins_the_segment = sim.allocate(GIB)
    for _ in range(50):
        trainer.module.evaluate()
    assert 3 <= sim.calls["empty_cache"] <= 8


def test_the_thresholds_are_settings(sim, start):
    trainer = start(sim, {"MINDSPEED_PERF_CLEAN_FREE_GIB": 30, "MINDSPEED_PERF_CLEAN_CACHE_GIB": 0.1})
    _live = fill(sim, 55, 0.2)
    trainer.module.evaluate()
    assert sim.calls["empty_cache"] == 1


@pytest.mark.parametrize("manual_gc", [False, True])
def test_collection_comes_first_unless_it_is_left_to_manual_gc(make_sim, start, collections, manual_gc):
    sim = make_sim(total_gib=8)
    collections(sim)
    start(sim, manual_gc=manual_gc).module.save_checkpoint()
    order = [call for call in sim.log if call in ("collect", "empty_cache")]
    assert order == (["empty_cache"] if manual_gc else ["collect", "empty_cache"]) * 2


def test_cleaning_stands_aside_under_graph_capture(make_sim, start):
    sim = make_sim(total_gib=4)
    trainer = start(sim)
    with sim.capture():
        trainer.run(2)
    assert not sim.calls["empty_cache"] and perf.status()["memory"]["state"] == "applied"


@pytest.mark.parametrize("backend, arguments", [("pluggable", {}), ("native", {"smart_swap": True})])
def test_cleaning_stands_aside_under_a_pluggable_allocator(make_sim, start, backend, arguments):
    sim = make_sim(total_gib=4, allocator_backend=backend)
    start(sim, **arguments).run(2)
    assert not sim.calls["empty_cache"] and "pluggable" in perf.status()["memory"]["reason"]


def test_a_fault_turns_cleaning_off_once_and_the_jobs_own_errors_pass(make_sim, start, capsys):
    sim = make_sim(total_gib=4)
    trainer = start(sim)
    with mock.patch.object(sim.allocators[0], "release_free_segments", side_effect=AttributeError("ours")):
        trainer.run(3)
    assert perf.status()["memory"]["state"] == "failed"
    assert capsys.readouterr().err.count("warning") == 1
    for error in (ValueError("the job's"), KeyboardInterrupt()):
        trainer.in_forward = mock.Mock(side_effect=error)
        with pytest.raises(type(error)) as caught:
            trainer.run(1)
        assert caught.value is error
