"""MINDSPEED_PERF_GC: who collects, and when."""

import gc
import json
import os
import re
import threading
import weakref
from unittest import mock

import pytest
import torch

import mindspeed_perf as perf
from mindspeed_perf.cli import main
from mindspeed_perf.runtime import session
from mindspeed_perf.runtime.features.garbage import GarbageCollection
from mindspeed_perf.runtime.features.garbage import collector as garbage
from mindspeed_perf.runtime.features.garbage import interval as schedule
from mindspeed_perf.runtime.features.garbage.collector import Collection
from mindspeed_perf.runtime.features.garbage.interval import choose_interval
from mindspeed_perf.schema.errors import SettingError
from tests.support.in_process import Trainer
from tests.support.launch import pretrain, run_python
from tests.support.simulated_device import GIB, MIB


class Cycle:
    def __init__(self, held=None):
        self.itself, self.held = self, held


@pytest.fixture
def start(megatron, patch, monkeypatch):
    """The trainer's `collected` lists the iterations at which a full collection was asked for."""

    def start(sim, interval, settings=None, **arguments):
        patch(MINDSPEED_PERF_GC=interval, **settings or {})
        trainer = Trainer(sim, megatron, monkeypatch, microbatches=1, **arguments)
        trainer.collected = []
        collect = gc.collect

        def noting():
            trainer.collected.append(trainer.args.curr_iteration + 1)
            sim.host_work(3)
            return collect()

        monkeypatch.setattr(gc, "collect", noting)
        return trainer

    # Counting the frozen heap of the whole test session would take longer than the tests.
    monkeypatch.setattr(gc, "get_freeze_count", lambda: 10**6)
    yield start
    perf.undo()
    gc.enable()


def counters():
    return perf.status()["gc"]["counters"]


@pytest.mark.parametrize("value", ["", "off", "0"])
def test_it_is_off_by_default(sim, start, value):
    trainer = start(sim, value)
    trainer.run(10)
    assert gc.isenabled() and not trainer.collected and perf.status()["gc"]["state"] == "skipped"


@pytest.mark.parametrize("value", ["-1", "2.5", "often"])
def test_a_bad_value_stops_the_job(patch, value):
    with pytest.raises(SettingError, match=f"MINDSPEED_PERF_GC='{value}'.*auto"):
        patch(MINDSPEED_PERF_GC=value)


@pytest.mark.parametrize("finished, expected", [(0, [1, 5, 10]), (502, [503, 505, 510])])
def test_it_collects_after_the_first_step_and_then_by_iteration(sim, start, capsys, finished, expected):
    trainer = start(
        sim, 5, {"MINDSPEED_PERF_RECORD": 0, "MINDSPEED_PERF_CLEAN": "off"}, curr_iteration=finished
    )
    assert gc.isenabled()
    trainer.run(12)
    assert trainer.collected == expected and not gc.isenabled()
    assert counters()["collections"] == 3 and counters()["interval"] == 5
    assert counters()["collection_ms"] == pytest.approx(9)
    assert perf.status()["gc"]["state"] == "applied" and "gc (5)" in capsys.readouterr().out


@pytest.mark.slow
def test_doctor_lists_it(monkeypatch, capsys):
    monkeypatch.setenv("MINDSPEED_PERF_GC", "auto")
    main(["doctor", "--json"])
    facts = json.loads(capsys.readouterr().out)
    assert facts["settings"]["MINDSPEED_PERF_GC"]["value"] == "auto" and "gc" in facts["patches"]


def test_a_steady_step_waits_for_nothing(sim, start):
    trainer = start(sim, 2)
    trainer.run(10)
    sim.reset_counters()
    openers, real_open = [], os.open
    with mock.patch("os.open", lambda *args: openers.append(threading.current_thread()) or real_open(*args)):
        trainer.run(10)
    assert threading.current_thread() not in openers  # The writer's thread may.
    assert not sim.calls["synchronize"] and not sim.calls["mem_get_info"]


def test_loading_a_checkpoint_starts_afresh(sim, start):
    trainer = start(sim, 10)
    trainer.run(2)
    with trainer.timed("load-checkpoint", 0):
        trainer.args.curr_iteration = 47
    assert gc.isenabled()
    trainer.run(4)
    assert trainer.collected == [1, 48, 50] and not gc.isenabled()


def test_it_defers_to_manual_gc(sim, start):
    trainer = start(sim, 2, manual_gc=True)
    trainer.run(4)
    status = perf.status()["gc"]
    assert status["state"] == "skipped" and "--manual-gc" in status["reason"]
    assert gc.isenabled() and not trainer.collected


def test_cycles_that_hold_device_memory_are_collected_early(sim, start):
    trainer = start(sim, 1000)
    trainer.in_forward = lambda: Cycle(sim.allocate(300 * MIB))
    trainer.run(13)
    assert trainer.collected == [1, 4, 7, 10, 13] and counters()["early_collections"] == 4


def test_cycles_that_hold_host_memory_are_collected_early(sim, start, monkeypatch):
    monkeypatch.setattr(garbage, "_HOST_ALLOWANCE_BYTES", 100 * MIB)
    trainer = start(sim, 1000)
    trainer.in_forward = lambda: Cycle(b"x" * (40 * MIB))
    trainer.run(5)
    assert trainer.collected == [1, 4]


def test_growth_that_is_no_garbage_is_checked_less_and_less(sim, start):
    trainer, kept = start(sim, 1000), []
    trainer.in_forward = lambda: kept.append(sim.allocate(GIB))
    trainer.run(16)
    assert trainer.collected == [1, 2, 4, 8, 12, 16]


def test_nothing_is_collected_under_graph_capture(sim, start):
    trainer = start(sim, 1)
    trainer.run(1)
    with sim.capture():
        trainer.run(2)
    assert trainer.collected == [1]


@pytest.mark.parametrize("phase", ["evaluate", "save_checkpoint"])
def test_a_long_phase_does_not_pile_up_garbage(sim, start, phase):
    trainer, alive = start(sim, 1000), weakref.WeakSet()
    trainer.run(2)
    trainer.in_phase = lambda: [alive.add(Cycle()) for _ in range(50_000)]
    getattr(trainer.module, phase)()
    assert len(alive) < 10_000 and not gc.isenabled()


def test_a_forked_worker_collects_as_usual(sim, start):
    start(sim, 1000).run(2)
    child = os.fork()
    if child == 0:
        os._exit(0 if gc.isenabled() else 1)
    assert os.waitpid(child, 0)[1] == 0 and not gc.isenabled()


def test_cleaning_leaves_collection_to_it(make_sim, start):
    sim = make_sim(total_gib=4)
    trainer = start(sim, 1000)
    trainer.run(2)
    trainer.module.evaluate()
    assert sim.calls["empty_cache"] and trainer.collected == [1]


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("ending", ["undo", "fault"])
def test_the_collector_is_given_back_as_it_was(sim, start, capsys, ending, enabled):
    trainer = start(sim, 2)
    (gc.enable if enabled else gc.disable)()
    trainer.run(3)
    with mock.patch.object(gc, "unfreeze") as unfreeze:
        if ending == "undo":
            perf.undo()
        else:
            with mock.patch.object(gc, "collect", side_effect=OSError("ours")):
                trainer.run(4)
            assert perf.status()["gc"]["state"] == "failed"
            assert capsys.readouterr().err.count("warning") == 1
    assert gc.isenabled() == enabled
    assert not unfreeze.called  # This process had frozen its heap before.


@pytest.mark.slow
def test_a_loop_without_megatron_is_frozen_and_thawed():
    code = """
        import gc, mindspeed_perf.patch, mindspeed_perf as perf
        before = gc.get_freeze_count()
        for _ in range(4):
            with perf.record_step():
                pass
        assert gc.get_freeze_count() > before + 1000 and not gc.isenabled()
        assert perf.status()["gc"]["counters"]["collections"] == 3
        perf.undo()
        print(gc.get_freeze_count(), gc.isenabled())
    """
    assert run_python(code, env={"MINDSPEED_PERF_GC": "2"}).check().output.endswith("0 True\n")


@pytest.mark.parametrize(
    "collection, expected",
    [
        (Collection(1, 0, 0), 8),
        (Collection(100, 0, 0), 64),
        (Collection(1e6, 0, 0), 1024),
        (Collection(1e6, 800_000, 0), 16),
        (Collection(1e6, 0, 0.1), 32),
        (Collection(1e6, 0, 5), 8),
    ],
)
def test_auto_weighs_time_against_garbage(collection, expected):
    assert choose_interval([collection], steps=8, step_ms=1000) == expected


@pytest.mark.parametrize("world_size, expected", [("1", [1, 8, 16, 32]), ("2", [1, 8, 16, 24, 32, 40])])
def test_auto_keeps_the_first_interval_where_ranks_cannot_agree(
    sim, start, monkeypatch, world_size, expected
):
    monkeypatch.setattr(schedule, "choose_interval", lambda *measured: 32)
    monkeypatch.setenv("WORLD_SIZE", world_size)
    trainer = start(sim, "auto", {"MINDSPEED_PERF_RECORD": 0})
    trainer.run(40)
    assert trainer.collected == expected


def test_every_rank_takes_rank_0s_choice_in_each_launch():
    store = torch.distributed.HashStore()
    for choice in (64, 16):
        agreements = [schedule.Agreement(store, rank, 8, choice << rank) for rank in (2, 1, 0)]
        for agreement in agreements:
            agreement.thread.join(30)
            agreement.give_up()
        assert [agreement.interval for agreement in agreements] == [choice] * 3


def test_a_store_that_hangs_and_then_fails_holds_up_no_step(sim, start, monkeypatch):
    steps_done = threading.Event()

    def add(key, amount):
        assert threading.current_thread() is not threading.main_thread()
        steps_done.wait(30)
        raise RuntimeError("connection reset")

    store = mock.Mock(**{"add.side_effect": add})
    monkeypatch.setattr(schedule, "default_store", lambda: store)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    trainer = start(sim, "auto", {"MINDSPEED_PERF_RECORD": 0})
    trainer.run(24)
    steps_done.set()
    session.current().feature(GarbageCollection).auto.agreement.thread.join(30)
    trainer.run(8)
    assert store.add.called and trainer.collected == [1, 8, 16, 24, 32]


REPORTING_JOB = """
import gc, os, sys, time
import mindspeed_perf
from tests.jobs import pretrain_job

collect, steps = gc.collect, []

def noting():
    steps.append(pretrain_job.finished_iterations() + 1)
    if os.environ["RANK"] == "0":
        time.sleep(1)  # Left to itself, this rank would choose a longer interval than the other.
    return collect()

def forward_step(*arguments):
    gc.collect = noting
    return pretrain_job.train.forward_step(*arguments)

pretrain_job.main(forward_step)
sys.stdout.write(f"\\ncollected {steps} {mindspeed_perf.status()['gc']['counters'].get('interval')}\\n")
"""


@pytest.mark.slow
def test_two_ranks_agree_on_auto_and_the_losses_stay_the_same(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(REPORTING_JOB)
    flags = "--train-iters 34 --global-batch-size 4"
    scheduled = pretrain(tmp_path / "auto", flags, script=script, env={"MINDSPEED_PERF_GC": "auto"}).check()
    first, second = re.findall(r"^collected (.*) (\d+)$", scheduled.output, re.MULTILINE)
    interval = int(first[1])
    assert first == second and interval > 8
    assert json.loads(first[0]) == [1, 8, 16, *(step for step in range(17, 35) if step % interval == 0)]
    assert len(scheduled.losses) == 34
    assert scheduled.losses == pretrain(tmp_path / "plain", flags, patched=False).check().losses
