"""When events are read, what a span asks of the device, and what a full pool keeps."""

from unittest import mock

import pytest
import torch

import mindspeed_perf as perf
from mindspeed_perf.runtime.recording import recorder
from mindspeed_perf.runtime.timing import stopwatch
from mindspeed_perf.schema.spans import SpanKind
from tests.support.in_process import Trainer
from tests.support.runs import lines, report_json, report_text, spans_of, timeline


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def start(megatron, patch, monkeypatch, folder):
    def start(sim, events=16384, **arguments):
        patch(MINDSPEED_PERF_DIR=folder, MINDSPEED_PERF_EVENTS=events)
        return Trainer(sim, megatron, monkeypatch, **arguments)

    return start


def test_events_are_read_only_while_the_device_has_work(make_sim, start):
    sim = make_sim()
    trainer = start(sim, microbatches=40)
    trainer.run(3)
    backlogs, note = [], sim.note

    def noting(call):
        note(call)
        if call == "elapsed_time":
            backlogs.append(sim.busy_until_ms - sim.host_ms)

    sim.reset_counters()
    with mock.patch.object(sim, "note", noting):
        for _ in range(2):
            sim.wait_until(sim.busy_until_ms)  # As Megatron does, when it reads the step's figures.
            trainer.run(1)
    assert len(backlogs) > 2 * 2 * 120 and min(backlogs) >= 10
    assert sim.calls["event_query"] < 40 and not sim.calls["current_stream"]


def test_reading_adds_no_wait_and_each_drain_is_counted(make_sim, start, megatron, monkeypatch):
    def waited_ms(make_trainer):
        sim = make_sim()
        sim.launch_ms = 0.01 * sim.is_npu
        make_trainer(sim).run(6)
        return sim, sim.host_waited_ms

    _, unpatched_ms = waited_ms(lambda sim: Trainer(sim, megatron, monkeypatch))
    sim, patched_ms = waited_ms(start)
    assert patched_ms == pytest.approx(unpatched_ms, abs=0.1)
    assert perf.status()["timers"]["counters"].get("launch_queue_drains", 0) == sim.calls["drain"]
    assert bool(sim.calls["drain"]) == sim.is_npu


def test_a_job_whose_device_is_never_busy_is_still_read(sim, start, folder):
    start(sim)
    for number in range(1, 6):
        with perf.record_step(number):
            for _ in range(50):
                with perf.get_timers().idle:
                    sim.host_work(1)
    assert sim.live_events <= 2 * 2 * 51
    perf.undo()
    assert spans_of(timeline(folder, 3), SpanKind.USER)["device_ms"] == pytest.approx([1] * 50)


def test_spans_follow_the_current_stream(sim):
    api, timer = getattr(torch, sim.kind), perf.Timer("t")
    side = api.Stream()
    sim.launch(1000)
    for _ in range(2):
        with api.stream(side):
            timer.start(), sim.launch(3)
            assert timer.stop() == 3
        timer.start(), sim.launch(7), sim.launch(50, stream=side)
        assert timer.stop() == 7
    assert sim.calls["current_stream"] == 2


def test_a_long_step_reuses_the_events_that_have_finished(sim, start, folder, capsys):
    trainer = start(sim, events=200, microbatches=300)
    trainer.in_forward = lambda: sim.wait_until(sim.busy_until_ms - 300)  # A launch queue has an end.
    trainer.run(3)
    assert not sim.calls["event_synchronize"] and sim.live_events <= 200
    perf.undo()
    assert lines(folder)[1]["device_ms"] == {"data": 0, "forward": 3000, "backward": 6000, "optimizer": 5}
    assert "warning" not in capsys.readouterr().err


def test_a_pool_that_stays_full_never_waits_and_is_named_once(sim, start, folder, capsys):
    start(sim, events=12).run(5)
    assert not sim.calls["event_synchronize"] and sim.live_events <= 12
    perf.undo()
    assert capsys.readouterr().err.count("raise MINDSPEED_PERF_EVENTS") == 1
    line = lines(folder)[2]
    assert line["device_ms"]["backward"] is None and line["step_ms"] == 125
    assert spans_of(timeline(folder, 3), SpanKind.FORWARD)["device_ms"][0] == 10
    assert "MINDSPEED_PERF_EVENTS" in " ".join(report_json(folder)["notes"])
    assert "Cannot tell whether this run has a fault: compute times are missing" in report_text(folder)


def test_a_step_with_too_many_spans_has_no_sums_rather_than_short_ones(
    sim, start, folder, capsys, monkeypatch
):
    for module in (stopwatch, recorder):
        monkeypatch.setattr(module, "MOST_SPANS_PER_STEP", 10)
    start(sim).run(3)
    perf.undo()
    assert lines(folder)[1]["device_ms"]["forward"] is None
    assert capsys.readouterr().err.count("over 10 spans") == 1
