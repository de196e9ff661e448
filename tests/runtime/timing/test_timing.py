"""The user's timers, on simulated devices and on the host clock."""

import asyncio
import copy
import inspect
import math
import os
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mindspeed_perf import Timer, TimerContext, TimerDecorator, get_timers
from tests.support.simulated_device import SimulatedDevice


def test_an_attribute_and_a_call_give_the_same_timer_and_reset_clears_them_all(sim):
    timers = get_timers()
    assert timers is get_timers() and timers.step_time is timers("step_time")
    for timer in (timers.step_time, timers("with-dash")):
        with timer:
            sim.launch(4)
    assert re.search(r"with-dash +1 +4\.000 +4\.000", timers.summary())
    timers.reset()
    assert [(timers(name).count, timers(name).total_time_ms) for name in timers] == [(0, 0)] * 2


def test_probing_makes_no_timers():
    timers = get_timers()
    assert copy.copy(timers) is copy.deepcopy(timers) is pickle.loads(pickle.dumps(timers)) is timers
    (
        inspect.getmembers(timers),
        inspect.signature(timers),
        inspect.unwrap(timers),
        inspect.iscoroutinefunction(timers),
    )
    for probe in ("_ipython_canary_method_should_not_exist_", "_repr_html_", "getdoc", "__array__"):
        assert not hasattr(timers, probe)
    assert list(timers) == []


def test_megatrons_timers_are_shown_read_only_and_out_of_the_users_reach(megatron, patch, sim):
    patch()
    theirs = megatron.timers.Timers(2, "max")
    theirs("x").start(), sim.launch(3), theirs("x").stop()
    timers = get_timers()
    with timers.x:
        sim.launch(50)
    timers.reset()
    view = timers.megatron["x"]
    assert (view.total_time_ms, view.average_ms()) == (3, 3) and "megatron: x" in timers.summary()
    assert theirs("x").elapsed() == pytest.approx(0.003)
    with pytest.raises(AttributeError):
        view.reset()
    with pytest.raises(TypeError):
        timers.megatron["x"] = None


def test_stop_waits_for_its_own_event_and_not_for_the_device(sim):
    timer = Timer("t")
    assert timer.average_ms() == 0.0
    sim.launch(9000, stream=sim.new_stream(0))
    for ms in (2, 4):
        timer.start()
        sim.launch(ms)
        assert timer.stop() == ms
    assert (timer.count, timer.total_time_ms, timer.average_ms(), sim.host_ms) == (2, 6, 3, 6)
    assert not sim.calls["synchronize"]


def test_with_and_wait_false_do_not_wait(sim):
    timer = Timer("t")
    with timer:
        sim.launch(5)
    timer.start()
    sim.launch(7)
    assert timer.stop(wait=False) is None
    assert not {"synchronize", "event_synchronize", "elapsed_time", "drain"} & set(sim.calls)
    assert timer.count == 2
    assert pickle.loads(pickle.dumps(timer)).total_time_ms == timer.total_time_ms == 12


def test_a_reset_forgets_intervals_that_are_unread_or_running(sim):
    timer = Timer("t")
    with timer:
        sim.launch(5)
    with timer:
        timer.reset()
    with timer:
        sim.launch(1)
    assert (timer.count, timer.total_time_ms) == (1, 1)


def test_misuse_is_a_clear_error_and_a_raising_block_still_stops():
    timer = Timer("load", use_gpu=False)
    with pytest.raises(RuntimeError, match="'load' is not started"):
        timer.stop()
    with pytest.raises(KeyError), timer:
        raise KeyError
    timer.start()
    with pytest.raises(RuntimeError, match="'load' is already running"):
        timer.start()
    assert isinstance(timer.stop(), float) and timer.count == 2


def test_use_gpu_false_keeps_to_the_host(sim):
    timer = Timer("t", use_gpu=False)
    timer.start(), sim.launch(50), sim.host_work(2)
    assert timer.stop() == pytest.approx(2) and not sim.calls


def test_an_interval_under_capture_is_not_a_number(sim):
    timer = Timer("t")
    with sim.capture():
        timer.start()
        assert math.isnan(timer.stop()) and timer.count == 0


def test_each_device_has_its_own_events(make_sim):
    sim = make_sim(count=2)
    timer = Timer("t")
    for index in (0, 1, 0, 1):
        sim.current_index = index
        timer.start(), sim.launch(index + 1)
        assert timer.stop() == index + 1


def test_a_rank_that_has_not_chosen_its_device_gets_no_context(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    with SimulatedDevice("cuda", count=2).installed() as sim:
        with Timer("early"):
            assert not sim.contexts
        sim.current_index = sim.use_device(1)
        with Timer("later"):
            assert sim.calls["event_record"] == 1


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_worker_keeps_to_the_host_clock(sim):
    with get_timers().x:
        sim.launch(1)
    child = os.fork()
    if child == 0:
        sim.reset_counters()
        try:
            with get_timers().x:
                sim.host_work(3)
        finally:
            os._exit(len(sim.calls) + (get_timers().x.count != 2))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    "make, expected, syncs",
    [
        (lambda: TimerContext.cuda_timer(), 0.020, 0),
        (lambda: TimerContext.cuda_timer("ms"), 20, 0),
        (lambda: TimerContext.timer("ms"), 3, 0),
        (lambda: TimerContext.timer("ms", use_cuda_sync=True), 20, 2),
    ],
)
def test_contexts_measure_also_a_block_that_raises(sim, make, expected, syncs):
    sim.launch(100)
    with pytest.raises(KeyError), make() as block:
        sim.launch(20), sim.host_work(3)
        assert block.elapsed_time is None
        raise KeyError
    assert block.elapsed_time == pytest.approx(expected) and sim.calls["synchronize"] == syncs


def test_without_an_accelerator_the_host_clock_stands_in(monkeypatch):
    ticks = iter([1.0, 3.5])
    with monkeypatch.context() as clock:
        block = TimerContext.cuda_timer()
        Timer("loads torch").start()
        clock.setattr("time.perf_counter", lambda: next(ticks))
        with block:
            pass
    assert block.elapsed_time == 2.5


@pytest.mark.parametrize("owner", [TimerContext, TimerDecorator])
@pytest.mark.parametrize("unit", ["us", "S", None, ["s"]])
def test_other_units_raise(owner, unit):
    for make in (owner.cuda_timer, owner.timer):
        with pytest.raises(ValueError, match="'s' or 'ms'"):
            make(unit=unit)


@pytest.mark.parametrize(
    "decorator, line",
    [
        (TimerDecorator.cuda_timer("ms", store_attr="last"), "[CUDA Timer] work: 1.250000 ms\n"),
        (TimerDecorator.timer(store_attr="last"), "[Perf Timer] work: 0.000000 s\n"),
        (TimerDecorator.timer("ms", True, True, "last"), "[Perf Timer] work: 1.250000 ms (with CUDA sync)\n"),
        (TimerDecorator.cuda_timer(print_result=False, store_attr="last"), ""),
    ],
)
def test_decorators_print_and_store(sim, capsys, decorator, line):
    class Model:
        @decorator
        def work(self, ms):
            sim.launch(ms)
            return "done"

    assert Model.work.last is None and Model().work(1.25) == "done"
    assert capsys.readouterr().out == line and isinstance(Model().work.last, float)


def test_recursion_coroutines_generators_and_class_methods_are_timed_whole(sim, capsys):
    timed = TimerDecorator.cuda_timer("ms", store_attr="last")

    @timed
    def descend(depth):
        sim.launch(1)
        return depth and descend(depth - 1)

    @timed
    async def fetch():
        await asyncio.sleep(0)
        sim.launch(5)
        return 7

    @timed
    def batches():
        yield sim.launch(2)
        yield sim.launch(2)

    class Model:
        @timed
        @classmethod
        def build(cls):
            return cls

    descend(2)
    assert re.findall(r"(\d)\.0+ ms", capsys.readouterr().out) == ["1", "2", "3"]
    assert inspect.iscoroutinefunction(fetch) and asyncio.run(fetch()) == 7 and fetch.last == 5
    assert len(list(batches())) == 2 and batches.last == 4
    assert Model.build() is Model


def test_threads_share_a_decorator_and_a_timer(sim, capsys):
    together = threading.Barrier(4, timeout=60)

    @TimerDecorator.cuda_timer()
    def work(_):
        with get_timers().shared:
            together.wait()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(200)))
    assert get_timers().shared.count == len(capsys.readouterr().out.splitlines()) == 200
