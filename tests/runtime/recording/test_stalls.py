"""What a rank records while it makes no progress, on the simulated device."""

import contextlib
import json
import sys
import threading
import time
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch

import mindspeed_perf as perf
from mindspeed_perf.runtime.recording import device_position, endings, process_groups, stall_probe
from tests.support import internals
from tests.support.in_process import one_rank
from tests.support.runs import lines

FORWARD = {"name": "forward-compute", "kind": "forward", "chunk": 0}
LOST_DEVICE = "The Inner error is reported as above"


@pytest.fixture
def stall(folder):
    """Blocks the training thread until a beat of this very stall meets the condition, and returns that."""

    def stall(condition=lambda beat: "device" in beat, goes_on=False):
        heartbeat, deadline_s = internals.recorder()._heartbeat, time.monotonic() + 60
        heartbeat.interval_s = 0.02
        internals.recorder().writer.beat_now()
        time.sleep(0.05)
        heartbeat.stall_s = 0.05
        while time.monotonic() < deadline_s:
            with contextlib.suppress(ValueError, StopIteration):
                beat = json.loads(next(folder.rglob("*.heartbeat.json")).read_text())
                if beat["beat"] == beat["beat_end"] and beat["stack"] and condition(beat):
                    heartbeat.stall_s = 0.05 if goes_on else 120
                    return beat
            time.sleep(0.01)
        pytest.fail("no such beat")

    return stall


def in_forwards(trainer, actions):
    """Runs a step with an action in some microbatches, and returns what the last action gave."""
    results, microbatches = [], iter(range(trainer.microbatches))

    def act():
        action = actions.get(next(microbatches))
        results.extend([action()] if action else [])

    trainer.in_forward = act
    trainer.run(1)
    trainer.in_forward = lambda: None
    return results[-1]


def test_a_hung_kernel_is_found_behind_the_host_by_queries_alone(make_sim, start, stall):
    sim = make_sim(count=2)
    sim.contexts.clear()
    sim.current_index = sim.use_device(1)
    trainer = start(sim)
    trainer.run(2)
    calls, note = [], sim.note
    sim.note = lambda call: (calls.append((threading.current_thread().name, call)), note(call))

    def hang():
        sim.wait_until(sim.busy_until_ms)
        sim.launch(1e6)

    beat = in_forwards(trainer, {1: hang, 3: stall})
    assert beat["open_spans"][-1] == {**FORWARD, "microbatch": 3}
    where = beat["device"]
    assert (where["state"], where["step"]) == ("behind", 3)
    assert where["event"] == {**FORWARD, "microbatch": 1, "edge": "end"}
    assert [span["name"] for span in where["open_spans"]] == ["forward-backward", "forward-compute"]
    threads, names = zip(*(entry for entry in calls if entry[0] != "MainThread"))
    assert set(threads) == {"mindspeed_perf-stall"} and sim.contexts == {1}
    assert names[0] == "set_device" and set(names[1:]) == {"event_query"}


def test_a_device_that_is_a_step_behind_names_that_step(sim, start, stall):
    trainer = start(sim)
    trainer.run(2)
    sim.wait_until(sim.busy_until_ms)
    sim.launch(1e6)
    where = in_forwards(trainer, {0: stall})["device"]
    assert (where["step"], where["open_spans"]) == (2, [])
    assert (where["event"]["name"], where["event"]["edge"]) == ("step", "end")


def test_a_hung_host_has_a_device_that_caught_up_and_leaves_a_line_when_it_recovers(
    sim, start, stall, folder
):
    trainer = start(sim)
    trainer.run(2)

    def hang():
        sim.wait_until(sim.busy_until_ms)
        return stall()

    sim.host_work(5000)
    before_s = time.time()
    beat = in_forwards(trainer, {2: hang})
    assert (beat["device"]["state"], beat["device"]["event"]) == ("caught_up", None)
    assert beat["device"]["open_spans"] == beat["open_spans"] and beat["collective"] is None
    assert beat["progress_s"] == pytest.approx(before_s, abs=0.002) and beat["time_s"] > before_s + 0.05
    perf.undo()
    (line,) = lines(folder, "stall")
    assert (line["step"], line["held_lock"], line["progress_s"]) == (3, False, beat["progress_s"])
    assert line["open_spans"] == beat["open_spans"] and any("in hang" in frame for frame in line["stack"])
    assert "device" not in json.loads(next(folder.rglob("*.json")).read_text())


def test_a_query_that_hangs_stops_neither_the_heartbeat_nor_the_exit(sim, start, stall, monkeypatch):
    trainer = start(sim)
    trainer.run(2)
    asked, answer = threading.Event(), threading.Event()
    monkeypatch.setattr(stall_probe, "_CLOSE_TIMEOUT_S", 0)
    monkeypatch.setattr(device_position.DevicePosition, "_query", lambda *_: asked.set() or answer.wait(120))
    first = stall(lambda beat: asked.is_set(), goes_on=True)
    later = stall(lambda beat: beat["beat"] > first["beat"] + 2)
    assert "groups" in later and "device" not in later
    perf.undo()
    answer.set()


@pytest.mark.parametrize("path", ["torch.cuda.graphs.CUDAGraph", "torch_npu.npu.graphs.NPUGraph"])
def test_the_device_is_left_alone_during_a_capture(sim, start, stall, monkeypatch, path):
    module, _, name = path.rpartition(".")
    graph = type(name, (), {"capture_begin": lambda self: None, "capture_end": lambda self: None})
    monkeypatch.setitem(sys.modules, module, ModuleType(module))
    setattr(sys.modules[module], name, graph)
    start(sim).run(2)
    graph = graph()
    graph.capture_begin()
    sim.reset_counters()
    assert stall(goes_on=True)["device"] == {"state": "capturing"} and not sim.calls
    graph.capture_end()
    assert stall(lambda beat: beat["device"]["state"] != "capturing")["device"]["state"] == "behind"


@pytest.mark.parametrize("next_call", ["step", "checkpoint", "end of this step"])
def test_a_device_error_that_the_probe_gets_is_raised_in_the_training_thread(sim, start, stall, next_call):
    trainer, error = start(sim), RuntimeError(LOST_DEVICE)
    trainer.run(2)
    trainer.in_phase = mock.Mock()

    def fail():
        sim.fail_next(error, "event_query")
        assert stall()["device"] == {"state": "error", "error": "RuntimeError"}

    with pytest.raises(RuntimeError) as raised:
        if next_call == "end of this step":
            in_forwards(trainer, {3: fail})
        else:
            fail()
            trainer.run(1) if next_call == "step" else trainer.module.save_checkpoint()
    assert raised.value is error and not trainer.in_phase.called


def test_the_collective_its_group_and_the_counters_are_recorded(sim, start, stall, monkeypatch):
    with one_rank():
        start(sim).run(2)
        group = torch.distributed.new_group([0])
        monkeypatch.setattr("megatron.core.parallel_state._PIPELINE_MODEL_PARALLEL_GROUP", group)
        for _ in range(3):
            torch.distributed.all_reduce(torch.zeros(1), group=group)
        beats, enqueue = [], torch.distributed.ProcessGroup.allreduce

        def blocking(*arguments):
            work = enqueue(*arguments)
            work.wait()
            beats.append(stall())
            return work

        monkeypatch.setattr(torch.distributed.ProcessGroup, "allreduce", blocking)
        torch.distributed.all_reduce(torch.zeros(1), group=group)
        perf.undo()
    (beat,) = beats
    world, pipeline = beat["groups"]
    assert beat["collective"] == {"op": "all_reduce", "group": pipeline["name"]} and world["roles"] == [
        "world"
    ]
    assert (pipeline["roles"], pipeline["backend"]) == (["pipeline_model_parallel"], "gloo")
    assert pipeline["members"] == [[0, 1, 1]]
    if not hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json"):
        return  # An old gloo has no recorder, and may not count.
    assert (pipeline["sequence"], world["sequence"]) == (4, 0)
    assert (pipeline["name"], 4) in [(one["group"], one["enqueued"]) for one in beat["flight_recorder"]]


def test_a_devices_flight_recorder_is_read_without_its_entries(monkeypatch):
    status = {
        "last_enqueued_collective": "7",
        "last_started_collective": "-1",
        "last_completed_collective": "5",
    }
    dump = mock.Mock(return_value=json.dumps({"pg_status": {"2": status}}).encode())
    monkeypatch.setitem(
        sys.modules, "torch_npu._C._distributed_c10d", SimpleNamespace(_dump_hccl_trace_json=dump)
    )
    group = mock.Mock(**{"_get_backend.return_value.uid": 2})
    monkeypatch.setattr(process_groups, "_world", lambda: SimpleNamespace(pg_names={group: "5"}))
    monkeypatch.setattr(torch, "device", str)
    entry = {"backend": "hccl", "id": 2, "group": "5", "enqueued": 7, "started": None, "completed": 5}
    assert entry in process_groups.read_flight_recorder() and dump.call_args == mock.call(False, False)


@pytest.mark.parametrize(
    "ranks, count", [([], 0), ([5], 1), (range(10_000), 1), (range(3, 99, 8), 1), ([0, 1, 8, 9, 11, 30], 3)]
)
def test_members_are_stored_as_ranges(ranks, count):
    ranges = process_groups.as_ranges(ranks)
    assert [rank for one in ranges for rank in range(*one)] == list(ranks) and len(ranges) == count


@pytest.mark.parametrize(
    "owner, name",
    [
        (process_groups, "collective_in"),
        (process_groups, "read_groups"),
        (process_groups, "read_flight_recorder"),
        (device_position.DevicePosition, "read"),
        (stall_probe.StallProbe, "ask"),
    ],
)
@pytest.mark.parametrize("make_sim", ["cuda"], indirect=True)
def test_a_fault_in_a_stall_costs_one_warning(sim, start, stall, folder, monkeypatch, capsys, owner, name):
    fault = mock.Mock(side_effect=ZeroDivisionError("no luck"))
    monkeypatch.setattr(owner, name, fault)
    trainer = start(sim)
    trainer.run(2)
    first = stall(lambda beat: fault.called, goes_on=True)
    stall(lambda beat: beat["beat"] > first["beat"] + 2)
    trainer.run(2)
    perf.undo()
    assert capsys.readouterr().err.count("warning") == 1 and len(lines(folder)) == 4


def test_a_fault_in_noting_an_exit_changes_no_exit_and_undo_restores_it(sim, start, monkeypatch, capsys):
    original = sys.exit
    start(sim).run(1)
    monkeypatch.setattr(endings, "describe", mock.Mock(side_effect=ZeroDivisionError("no luck")))
    with pytest.raises(SystemExit) as request:
        sys.exit(3)
    perf.undo()
    assert request.value.code == 3 and capsys.readouterr().err.count("warning") == 1 and sys.exit is original
