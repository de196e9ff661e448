"""Our timers against a real wheel's, on simulated devices. test_releases.py runs the other wheels."""

import copy
import gc
import logging
import pickle
import random
from unittest import mock

import pytest
import torch

import mindspeed_perf as perf
from tests.support.in_process import Trainer, one_rank

LEVELS = {"interval-time": 0, "optimizer": 1, "forward-compute": 2}
WAITS = ("synchronize", "event_synchronize", "elapsed_time", "drain")


def waits(sim):
    return {call: sim.calls[call] for call in WAITS if sim.calls[call]}


def timed_kernel(sim, timer, ms):
    timer.start()
    sim.launch(ms)
    timer.stop()


def play(megatron, sim, seed):
    """Random use and misuse of the timers; returns each call's outcome."""
    rng = random.Random(seed)
    timers = megatron.timers.Timers(rng.randint(0, 2), "minmax")
    outcomes = []
    for _ in range(150):
        name = rng.choice(list(LEVELS))
        level = rng.choice([LEVELS[name]] * 8 + [None, 3])
        method, arguments = rng.choice(
            [("start", ())] * 4
            + [("stop", ())] * 4
            + [
                ("reset", ()),
                ("elapsed", ()),
                ("elapsed", (False,)),
                ("active_time", ()),
                ("set_elapsed", (2.5,)),
            ]
        )
        try:
            result = getattr(timers(name, log_level=level), method)(*arguments)
            outcomes.append(None if result is None else round(result, 4))
        except Exception as error:
            outcomes.append((type(error), str(error).replace(f": {name}", "")))
        sim.launch(rng.randint(0, 9))
    return outcomes


def test_random_calls_have_the_stock_outcomes(megatron, patch, sim):
    expected = [play(megatron, sim, seed) for seed in range(25)]
    patch()
    assert [play(megatron, sim, seed) for seed in range(25)] == expected
    assert sim.calls["event_record"] > 0


@pytest.mark.parametrize("option", ["max", "minmax", "all"])
def test_log_and_write_say_what_the_stock_timers_say(megatron, patch, sim, option, capsys, caplog):
    caplog.set_level(logging.INFO)

    def output():
        from torch.utils.tensorboard import SummaryWriter

        timers, writer = megatron.timers.Timers(1, option), mock.Mock(spec=SummaryWriter)
        for name, level in LEVELS.items():
            timed_kernel(sim, timers(name, log_level=level), 12 + level)
        capsys.readouterr(), caplog.clear()
        timers.write(list(LEVELS), writer, 7, reset=False)
        timers.log(list(LEVELS), normalizer=2.0)
        scalars = [(call.args[0], round(call.args[1], 5)) for call in writer.add_scalar.call_args_list]
        return capsys.readouterr().out + "".join(caplog.messages), scalars

    with one_rank():
        stock = output()
        patch()
        assert output() == stock
    assert "6.50" in stock[0] and ("optimizer-time", 0.013) in stock[1]


def test_start_and_stop_never_wait_and_a_read_waits_for_its_own_events(megatron, patch, sim):
    patch()
    timers = megatron.timers.Timers(2, "max")
    for _ in range(100):
        timed_kernel(sim, timers("forward-compute", log_level=2), 3)
    timed_kernel(sim, timers("optimizer", log_level=1), 5000)
    assert waits(sim) == {}
    assert timers("forward-compute").elapsed() == pytest.approx(0.3)
    assert sim.host_ms == 300 and not sim.calls["synchronize"]


def test_a_steady_step_at_level_2_makes_no_synchronisation(megatron, patch, sim, monkeypatch):
    patch()
    trainer = Trainer(sim, megatron, monkeypatch, level=2)
    trainer.run(12)
    sim.reset_counters()
    trainer.run(20)
    assert sim.calls["event_record"] >= 20 * 2 * 10
    assert not any(
        sim.calls[call] for call in ("synchronize", "event_synchronize", "empty_cache", "mem_get_info")
    )
    assert trainer.timers("backward-compute").elapsed() == pytest.approx(32 * 4 * 0.020)


def test_requested_barriers_are_kept_and_disabled_timers_make_none(megatron, patch, sim):
    patch()
    timers = megatron.timers.Timers(1, "max")
    timer = timers("optimizer", log_level=1)
    timer.set_barrier_group("group")
    with mock.patch.object(torch.distributed, "barrier") as barrier:
        timer.start(barrier=True)
        timer.stop(barrier=True)
        timers("forward-compute", log_level=2).start(barrier=True)
    assert barrier.call_args_list == [mock.call(group="group")] * 2


def test_level_0_is_wall_clock_and_batch_generator_is_host_time(megatron, patch, sim):
    patch()
    timers = megatron.timers.Timers(2, "max")
    sim.launch(500)
    timers("batch-generator", log_level=2).start()
    sim.host_work(7)
    timers("batch-generator").stop()
    assert timers("batch-generator").elapsed() == pytest.approx(0.007) and waits(sim) == {}
    timers("evaluate", log_level=0).start()
    sim.host_work(30)
    sim.launch(10)
    timers("evaluate").stop()
    assert timers("evaluate").elapsed() == pytest.approx(0.040) and sim.calls["synchronize"] == 2


def test_a_timer_that_is_never_read_stays_bounded_and_keeps_its_total(megatron, patch, make_sim):
    sim = make_sim(event_cap=16)
    patch(MINDSPEED_PERF_EVENTS=16)
    timer = megatron.timers.Timers(2, "max")("forward-compute", log_level=2)
    for _ in range(1000):
        timed_kernel(sim, timer, 2)
    assert sim.calls["event_create"] == 16 and not sim.calls["synchronize"]
    assert perf.status()["timers"]["counters"]["pool_waits"] == sim.calls["event_synchronize"] == 992
    assert sim.host_ms == 992 * 2  # Each wait was for the oldest event only.
    assert timer.elapsed() == pytest.approx(2.0)


def test_timers_dropped_while_running_give_their_events_back(megatron, patch, make_sim):
    sim = make_sim(event_cap=8)
    patch(MINDSPEED_PERF_EVENTS=8)
    for _ in range(4):
        megatron.timers.Timers(2, "max")("x").start()
    gc.collect()
    timer = megatron.timers.Timers(2, "max")("x")
    timed_kernel(sim, timer, 4)
    assert timer.elapsed() == pytest.approx(0.004)


def test_nothing_is_recorded_during_graph_capture(megatron, patch, sim):
    patch()
    timers = megatron.timers.Timers(2, "max")
    timer = timers("forward-compute", log_level=2)
    timed_kernel(sim, timer, 4)
    timers("optimizer", log_level=1).start()
    sim.reset_counters()
    with sim.capture():
        timer.start()
        sim.host_work(900)
        timer.stop()
        timers("optimizer").stop()
        timed_kernel(sim, timers("evaluate", log_level=0), 0)
    assert not sim.calls["event_record"] and perf.status()["timers"]["state"] == "applied"
    assert timer.elapsed() == pytest.approx(0.004)


def test_a_rebuilt_timers_object_starts_clean_and_the_registry_shows_it(megatron, patch, sim):
    patch()
    old, new = megatron.timers.Timers(2, "max"), megatron.timers.Timers(2, "max")
    timed_kernel(sim, old("x"), 9)
    old("x").start()
    timed_kernel(sim, new("x"), 2)
    view = perf.get_timers().megatron["x"]
    assert (view.count, view.total_time_ms) == (1, 2)
    assert new("x").elapsed() == pytest.approx(0.002)


def test_copies_and_pickles_hold_no_events_and_load_without_us(megatron, patch, sim):
    patch()
    timers = megatron.timers.Timers(2, "max")
    timed_kernel(sim, timers("x"), 5)
    timers("x").elapsed(reset=False)
    timers("x").start()
    twin, saved = copy.deepcopy(timers), pickle.dumps(timers)
    twin("x").stop()
    assert twin("x").elapsed() == pytest.approx(0.005) and b"mindspeed_perf" not in saved
    timers("x").stop()
    perf.undo()
    loaded = pickle.loads(saved)("x")
    assert type(loaded).__mro__[1].__name__ == "TimerBase" and loaded.elapsed() == pytest.approx(0.005)


def test_a_failing_event_falls_back_on_synchronised_timing_with_one_warning(megatron, patch, sim, capsys):
    patch()
    timer = megatron.timers.Timers(2, "max")("x")
    with mock.patch.object(torch.cuda.Event, "record", side_effect=RuntimeError("207007")):
        for _ in range(3):
            timed_kernel(sim, timer, 4)
    assert timer.elapsed() == pytest.approx(0.012)
    assert perf.status()["timers"]["state"] == "failed"
    assert capsys.readouterr().err.count("207007") == 1


def test_writing_only_disabled_timers_says_once_which_level_is_needed(megatron, patch, sim, capsys):
    patch()
    timers, writer = megatron.timers.Timers(0, "max"), mock.Mock()
    timed_kernel(sim, timers("all-grads-sync", log_level=1), 4)
    with one_rank():
        for step in range(3):
            timers.write(["all-grads-sync"], writer, step)
    assert not writer.mock_calls
    assert capsys.readouterr().err.count("--timing-log-level 1") == 1


def test_a_disabled_timer_pickles_as_megatrons_dummy(megatron, patch):
    patch()
    timer = megatron.timers.Timers(0, "max")("x", log_level=2)
    timer.start()
    saved = pickle.dumps(timer)
    assert type(pickle.loads(saved)) is megatron.timers.DummyTimer and b"mindspeed_perf" not in saved
    assert copy.copy(timer) is copy.deepcopy(timer) is timer


@pytest.mark.slow
@pytest.mark.parametrize("seen_before", [False, True])
def test_a_disabled_timer_is_invisible_to_the_compiler(megatron, patch, seen_before):
    patch()
    timers, graphs = megatron.timers.Timers(0, "max"), []
    held = timers("held", log_level=1)
    if seen_before:
        timers("x", log_level=2).start()

    def work(x):
        timers("x", log_level=2).start(), held.start(barrier=True)
        y = x.sin()
        timers("x").stop(), held.stop(), held.reset()
        return y.cos()

    torch._dynamo.reset()
    compiled = torch.compile(
        work, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph
    )
    for _ in range(3):
        with perf.record_step():
            assert torch.equal(compiled(torch.ones(2)), work(torch.ones(2)))
    assert len(graphs) == 1
