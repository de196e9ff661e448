"""A device error that surfaces in one of our calls is the job's, and reaches it untouched."""

from unittest import mock

import pytest
import torch

import mindspeed_perf as perf
from tests.support.in_process import Trainer
from tests.support.runs import lines

JOBS_ERRORS = [
    "The Inner error is reported as above. The process exits for this inner error",
    "The Inner error is reported as above, the current working operator is record_event, code 207007",
    "FORCE STOP",
    "NPU function error: error code is 507015 (PID:107028, Device:0, RankID:0)",
    "UCE ERROR",
    "CUDA error: an illegal memory access was encountered",
    "a text that no release has used yet",
]
OUR_ERRORS = [
    RuntimeError("Both events must be recorded before calculating elapsed time."),
    RuntimeError("CUDA error: device not ready"),
    RuntimeError("NPU function error: AclrtEventElapsedTime, error code is 107007"),
    TypeError("record() takes no argument"),
]
EVERY_FEATURE = {"MINDSPEED_PERF_CLEAN": "always", "MINDSPEED_PERF_GC": 1, "MINDSPEED_PERF_MARKERS": 1}
CALLS = ["event_record", "event_query", "elapsed_time", "is_capturing", "empty_cache", "memory_stats"]


@pytest.fixture
def trainer(megatron, patch, monkeypatch, sim, tmp_path):
    monkeypatch.setattr("gc.collect", lambda: 0)  # Real collections would only make these tests slow.
    monkeypatch.setattr("gc.get_freeze_count", lambda: 10**6)
    patch(MINDSPEED_PERF_DIR=tmp_path / "run", **EVERY_FEATURE)
    trainer = Trainer(sim, megatron, monkeypatch, microbatches=2)
    trainer.run(3)
    return trainer


def nothing_was_turned_off():
    return "failed" not in {feature["state"] for feature in perf.status().values()}


@pytest.mark.parametrize("call", [*CALLS, "range_start", "range_end"])
def test_it_passes_from_each_of_our_calls_wherever_in_a_step_that_is(sim, trainer, capsys, call):
    sim.reset_counters()
    trainer.run(1)
    assert sim.calls[call]
    note = sim.note
    for nth in range(sim.calls[call]):
        error, calls_left = RuntimeError(JOBS_ERRORS[nth % len(JOBS_ERRORS)]), [nth]

        def fail_the_nth(name, error=error, calls_left=calls_left):
            note(name)
            calls_left[0] -= name == call
            if name == call and calls_left[0] == -1:
                raise error

        with mock.patch.object(sim, "note", fail_the_nth), pytest.raises(RuntimeError) as caught:
            trainer.run(2)
        assert caught.value is error and error.__context__ is None
        trainer.run(2)  # A job that recovers is still recorded.
    assert nothing_was_turned_off() and "training goes on" not in capsys.readouterr().err


def test_it_passes_from_the_copy_of_the_loss(sim, trainer, monkeypatch):
    error = RuntimeError("a text that no release has used yet")
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    buffer = mock.Mock(**{"copy_.side_effect": error})
    monkeypatch.setattr("mindspeed_perf.runtime.device.Device.pinned_scalar", lambda self, dtype: buffer)
    trainer.losses = {"lm loss": torch.ones(())}
    with pytest.raises(RuntimeError) as caught:
        trainer.run(1)
    assert caught.value is error and nothing_was_turned_off()


def test_the_run_says_that_the_rank_failed(sim, trainer, tmp_path):
    sim.fail_next(RuntimeError("FORCE STOP"), "memory_stats")
    with pytest.raises(RuntimeError):
        trainer.run(1)
    perf.undo()
    assert [(event["error"], event["step"]) for event in lines(tmp_path / "run", "error")] == [
        ("RuntimeError", 4)
    ]


@pytest.mark.parametrize("error", OUR_ERRORS, ids=str)
@pytest.mark.parametrize("call", ["event_record", "elapsed_time"])
def test_an_error_about_our_own_events_only_turns_them_off(sim, trainer, capsys, call, error):
    sim.fail_next(error, call)
    trainer.run(3)
    assert perf.status()["timers"]["state"] == "failed"
    assert capsys.readouterr().err.count("training goes on") == 1


@pytest.mark.parametrize("where", ["forward", "loader", "phase", "timer", "context"])
def test_no_device_call_follows_the_jobs_own_exception(sim, trainer, where):
    """CUDA's errors are sticky, so such a call would raise again and take the place of the first."""
    error = RuntimeError("CUDA error: device-side assert triggered")

    def fail():
        sim.reset_counters()
        raise error

    def fail_inside(block):
        with block:
            fail()

    trainer.in_phase = fail
    trainer.in_forward = {
        "timer": lambda: fail_inside(perf.get_timers().mine),
        "context": lambda: fail_inside(perf.TimerContext.timer(use_cuda_sync=True)),
    }.get(where, fail)
    if where == "loader":
        trainer.batches = iter(fail, None)
    with pytest.raises(RuntimeError) as caught:
        trainer.module.evaluate() if where == "phase" else trainer.run(1)
    assert caught.value is error and not sim.calls


@pytest.mark.parametrize("use", ["with", "stop", "total", "context"])
def test_it_passes_from_the_users_timers(sim, use):
    error, timer = RuntimeError("UCE ERROR"), perf.Timer("t")
    with pytest.raises(RuntimeError) as caught:
        with perf.TimerContext.timer(use_cuda_sync=True) if use == "context" else timer:
            sim.fail_next(error, {"with": "event_record", "context": "synchronize"}.get(use, "elapsed_time"))
        if use == "stop":
            timer.start(), timer.stop()
        assert timer.total_time_ms >= 0
    assert caught.value is error


def test_an_allocator_that_keeps_no_figures_is_no_error(sim, trainer, tmp_path):
    refusal = RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")
    with mock.patch.object(sim.allocators[0], "stats", side_effect=refusal):
        trainer.run(2)
    assert nothing_was_turned_off()
    perf.undo()
    assert lines(tmp_path / "run")[-1]["memory"] is None
