"""What is recorded, on simulated devices whose every duration is known."""

import csv
import gc
import json
import sys
from unittest import mock

import numpy as np
import pytest
import torch

import mindspeed_perf as perf
from mindspeed_perf.runtime.device import Device
from mindspeed_perf.schema.spans import FUSED, UNFINISHED, SpanKind
from tests.support import internals
from tests.support.in_process import Trainer
from tests.support.runs import lines, report_json, report_text, spans_of, timeline
from tests.support.simulated_device import GIB


@pytest.mark.parametrize("level", [0, 2])
def test_each_span_has_its_place_on_both_clocks(sim, start, folder, level):
    start(sim, level=level).run(4)
    sim.wait_until(sim.busy_until_ms)
    perf.undo()
    step = timeline(folder, 3)
    forwards, backwards = spans_of(step, SpanKind.FORWARD), spans_of(step, SpanKind.BACKWARD)
    assert forwards["microbatch"].tolist() == backwards["microbatch"].tolist() == [0, 1, 2, 3]
    # The host is ahead: the last step's optimizer has 5 ms still to run.
    assert forwards["device_start_ms"] == pytest.approx([5, 35, 65, 95], abs=0.02)
    assert forwards["host_start_ms"] == pytest.approx([0, 0.1, 0.2, 0.3], abs=1e-3)
    assert backwards["device_ms"] == pytest.approx([20] * 4) and backwards["host_ms"].tolist() == [0] * 4
    line = lines(folder)[2]
    assert (line["step"], line["step_ms"], line["microbatches"]) == (3, 125, 4)
    assert line["device_ms"] == {"data": 0, "forward": 40, "backward": 80, "optimizer": 5}


def test_a_steady_step_adds_no_wait(sim, start):
    trainer = start(sim)
    trainer.run(12)
    sim.reset_counters()
    with mock.patch.object(torch.distributed, "barrier") as barrier:
        trainer.run(1)
    assert not (barrier.called or sim.calls["synchronize"] or sim.calls["event_synchronize"])
    assert sim.calls["memory_stats"] == 1 and not sim.calls["event_create"]


def test_the_device_clock_is_followed_though_it_drifts(make_sim, start, folder):
    sim = make_sim(drift_ppm=80)
    trainer = start(sim)
    trainer.run(300)
    perf.undo()
    assert spans_of(timeline(folder, 298), SpanKind.FORWARD)["device_start_ms"][0] == pytest.approx(
        5, abs=0.03
    )


@pytest.mark.parametrize("load_ms, idle_ms, forward_ms", [(4, 0, 40), (50, 45 + 3 * 20, 40.4)])
def test_loading_costs_only_the_time_that_the_device_sat_idle(
    sim, start, folder, load_ms, idle_ms, forward_ms
):
    trainer = start(sim)
    trainer.load_ms = load_ms
    trainer.run(4)
    perf.undo()
    line = lines(folder)[1]
    assert line["host_ms"]["data"] == 4 * load_ms
    assert (line["device_ms"]["data"], line["device_ms"]["forward"]) == (idle_ms, forward_ms)


@pytest.mark.parametrize(
    "batches, tokens",
    [
        ([{"input_ids": torch.zeros(2, length)} for length in (5, 7, 9, 11)], 64),
        ([{"text": torch.zeros(2, 9)}] * 4, 64),
        ([("unknown",)] * 4, None),
    ],
)
def test_tokens_are_counted_from_shapes_or_left_empty(sim, start, folder, batches, tokens):
    trainer = start(sim)
    trainer.batches = iter(batches)
    trainer.run(1)
    perf.undo()
    assert lines(folder)[0]["tokens"] == tokens


def test_a_disabled_timer_can_be_misused_and_ignores_its_barrier(sim, start, folder):
    trainer = start(sim)

    def misuse():
        trainer.timers("never-stopped", log_level=1).start(barrier=True)
        trainer.timers("never-started").stop(barrier=True)

    trainer.in_forward = misuse
    trainer.run(3)
    with pytest.raises(Exception, match="dummy timer"):
        trainer.timers("never-stopped").elapsed()
    assert list(trainer.timers._timers) == ["interval-time"]
    perf.undo()
    step = timeline(folder, 2)
    unfinished = step.spans[step.spans["flags"] & UNFINISHED > 0]
    assert [step.names[0][name] for name in unfinished["name"]] == ["never-stopped"]


def test_user_timers_collections_cleanings_and_phases_are_recorded(make_sim, start, folder):
    sim = make_sim(total_gib=8)
    trainer = start(sim, manual_gc=True)

    class SlowToCollect:
        def __del__(self):
            sim.host_work(30)

    def work():
        with perf.get_timers().tokenize:
            garbage = SlowToCollect()
            garbage.cycle = garbage
            del garbage
            gc.collect()

    trainer.in_forward = work
    trainer.in_phase = lambda: sim.launch(1000)
    trainer.run(2)
    trainer.module.evaluate(), trainer.module.save_checkpoint()
    trainer.run(2)
    perf.undo()
    step = timeline(folder, 2)
    assert spans_of(step, SpanKind.GC)["host_ms"] == pytest.approx([30] * 4)
    assert {step.names[0][name] for name in spans_of(step, SpanKind.USER)["name"]} == {"tokenize"}
    assert len(spans_of(step, SpanKind.CLEANING)) >= 10
    line = lines(folder)[1]
    assert line["device_ms"]["evaluate"] == line["device_ms"]["checkpoint"] == 1000 and line["step_ms"] < 300
    assert [event["step"] for event in lines(folder, "checkpoint")] == [2]


def test_the_loss_is_copied_without_waiting_and_read_a_step_later(sim, start, folder, monkeypatch):
    class Buffer:
        dtype = "f"

        def copy_(self, source, non_blocking=False):
            assert non_blocking
            self.value, self.ready_ms = source.value, sim.busy_until_ms
            return self

        def tolist(self):
            return self.value if sim.host_ms >= self.ready_ms else -1.0

    class OnDevice:
        dtype, is_cpu = "f", False

        def __init__(self, value):
            self.value = value
            self.numel, self.detach, self.reshape = (lambda: 1), (lambda: self), (lambda shape: self)

    pinned = mock.Mock(side_effect=lambda dtype: Buffer())
    monkeypatch.setattr(Device, "pinned_scalar", pinned)
    trainer = start(sim)
    for value in (3.0, 2.0, float("nan"), 1.0, 0.5):
        trainer.losses = {"aux": OnDevice(9.0), "lm loss": OnDevice(value)}
        trainer.run(1)
    perf.undo()
    # The device never finished the last step, so its loss is missing rather than wrong.
    assert [line["loss"] for line in lines(folder)] == [3.0, 2.0, "nan", 1.0, None] and pinned.call_count == 2


def test_the_csv_has_the_collectors_columns(sim, start, folder):
    trainer = start(sim)
    trainer.losses, trainer.load_ms = {"lm loss": torch.tensor([2.5])}, 1
    trainer.run(3)
    perf.undo()
    (path,) = folder.glob("rank-00000/M_*_P_*_metrics.csv")
    header, _, row, last = csv.reader(path.open(newline=""))
    assert header == perf.MetricsCollector("m", 1).fieldnames
    assert row == ["2", "4.0", "0.4", "125.0", "125.0", "2.5"] and last[3] == ""


def test_the_header_keeps_no_secret_and_memory_peaks_are_kept(sim, start, folder, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "s3cret")
    trainer = start(sim, num_layers=24, wandb_api_key="s3cret", data_path=["s3cret"])
    trainer.run(1)
    sim.allocate(3 * GIB).free()
    trainer.run(3)
    perf.undo()
    assert lines(folder, "run")[-1]["arguments"] == {"num_layers": 24, "log_interval": 10}
    assert not any(b"s3cret" in path.read_bytes() for path in folder.rglob("*.*"))
    assert report_json(folder)["stages"][0]["peak_memory_bytes"] == 3 * GIB


@pytest.mark.parametrize("plain", [False, True])
def test_running_out_of_memory_is_saved_and_raised_again(make_sim, start, folder, plain):
    sim = make_sim()
    sim.plain_oom = plain
    trainer = start(sim)
    trainer.run(2)
    held = []
    trainer.in_forward = lambda: held.append(sim.allocate(30 * GIB))
    with pytest.raises(RuntimeError, match="out of memory"):
        trainer.run(1)
    (event,) = lines(folder, "oom")  # Already on disk, in case the launcher now kills us.
    assert event["memory"]["allocated_bytes"] == 60 * GIB and event["in_flight"] == [
        {"chunk": 0, "microbatch": 2}
    ]
    assert "Rank 0 ran out of memory in step 3, in forward-compute (microbatch 2)" in report_text(folder)


def test_figures_reach_tensorboard_and_wandb(sim, start):
    def upload():
        with perf.get_timers().upload:
            sim.host_work(0.5)

    trainer = start(sim)
    holder, board, wandb = sys.modules["megatron.training.global_vars"], mock.Mock(), mock.Mock()
    holder._GLOBAL_TENSORBOARD_WRITER, holder._GLOBAL_WANDB_WRITER = board, wandb
    trainer.in_forward = upload
    trainer.run(3)
    internals.recorder().writer.flush(60)
    trainer.run(1)
    perf.undo()
    assert mock.call("mindspeed_perf/backward_ms", 80, 2) in board.add_scalar.call_args_list
    assert mock.call("mindspeed_perf/timers/upload/host_ms", 2, 2) in board.add_scalar.call_args_list
    figures, iteration = wandb.log.call_args.args
    assert (figures["mindspeed_perf/step"], figures["mindspeed_perf/step_ms"], iteration) == (2, 125, 4)


@pytest.mark.parametrize("markers", ["0", "1"])
def test_markers_are_balanced_and_work_with_recording_off(sim, start, folder, markers):
    start(sim, {"MINDSPEED_PERF_MARKERS": markers, "MINDSPEED_PERF_RECORD": 0}).run(2)
    perf.undo()
    assert sim.ranges.count(("start", "forward-compute")) == 8 * int(markers)
    assert sim.ranges.count(("end", "forward-compute")) == 8 * int(markers)
    assert not folder.exists() and not sim.calls["event_record"]


def test_a_fused_forward_is_marked_and_an_unknown_schedule_gets_no_guesses(sim, start, folder):
    trainer = start(sim, schedules_method="dualpipev")
    trainer.forward_keywords = {"extra_block_kwargs": {"bwd_model": 1}}
    trainer.run(3)
    perf.undo()
    step = timeline(folder, 2)
    assert np.all(spans_of(step, SpanKind.FORWARD)["flags"] == FUSED)
    assert np.all(spans_of(step, SpanKind.BACKWARD)["microbatch"] == -1)
    assert report_json(folder)["theoretical_bubble_fraction"] is None


@pytest.mark.slow
def test_the_default_folder_is_stable_for_a_job_and_new_otherwise(
    megatron, patch, sim, monkeypatch, tmp_path, capsys
):
    def launch(**arguments):
        patch()
        Trainer(sim, megatron, monkeypatch, **arguments).run(1)
        sim.wait_until(sim.busy_until_ms)
        perf.undo()
        return capsys.readouterr().out.split("run directory ")[1].strip()

    saved = [launch(save="a/ckpt"), launch(save="a/ckpt/"), launch(save="b/ckpt")]
    fresh = [launch(), launch()]
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    scheduled = [launch(), launch()]
    assert saved[0] == saved[1] != saved[2] and fresh[0] != fresh[1] and scheduled[0] == scheduled[1]
    assert sorted(map(str, (tmp_path / "mindspeed_perf_runs").iterdir())) == sorted(
        {*saved, *fresh, *scheduled}
    )
    assert report_json(saved[0])["job"]["launches"] == 2


def test_the_heartbeat_makes_no_device_call(sim, start, folder):
    trainer = start(sim)
    trainer.run(2)
    heartbeat = internals.recorder()._heartbeat
    beats = []

    def beat():
        sim.reset_counters()
        beats.append(json.loads(json.dumps(heartbeat.read())))
        assert not sim.calls

    trainer.in_forward = beat
    trainer.run(1)
    assert beats[1]["step"] == 3 and beats[1]["stack"] is None
    assert beats[1]["open_spans"][-1] == {
        "name": "forward-compute",
        "kind": "forward",
        "chunk": 0,
        "microbatch": 1,
    }
