"""What format 2 adds to a step, and the sinks that take it. On simulated devices."""

import os
import sys
from unittest import mock

import numpy as np
import psutil
import pytest

import mindspeed_perf as perf
from mindspeed_perf.runtime import session
from mindspeed_perf.runtime.recording.dashboards import TensorBoardSink, WandbSink
from mindspeed_perf.runtime.recording.figures import MOST_TIMERS_PER_STEP
from mindspeed_perf.runtime.recording.metrics_csv import CsvSink
from mindspeed_perf.runtime.recording.run_directory import RunDirectory
from mindspeed_perf.runtime.recording.step import Detail
from mindspeed_perf.runtime.timing.stopwatch import TIMELINE, Stopwatch
from mindspeed_perf.schema.details import DETAIL_FIELDS, DetailKind, Group
from mindspeed_perf.schema.files import DETAILS_SUFFIX, SPANS_SUFFIX
from mindspeed_perf.schema.spans import SPAN_FIELDS, UNFINISHED, SpanKind
from tests.support import internals
from tests.support.details import records
from tests.support.runs import lines
from tests.support.simulated_device import GIB

TP = Group("tp", first_rank=0, size=2)


def finish(sim):
    sim.wait_until(sim.busy_until_ms)
    perf.undo()


def begin_detail(name, kind, **values):
    span = Stopwatch(name, essential=False).start()
    detail = Detail(span, kind, within=TIMELINE.open_span(SpanKind.FORWARD), **values)
    session.current().signals.detail_began.emit(detail)
    return detail


def layer_with_a_collective(sim):
    layer = begin_detail("mlp", DetailKind.LAYER_FORWARD, layer=7, parameters=5 * 2**32)
    sim.launch(3)
    reduce = begin_detail(
        "allreduce", DetailKind.COLLECTIVE, parent=layer, group=TP, sequence=2**40, bytes=64
    )
    sim.launch(2)
    reduce.span.watch.end(), layer.span.watch.end()
    layer.tokens, layer.bytes = 512, 6 * GIB


def test_detail_spans_come_back_as_they_went_in_and_stay_out_of_the_sums(sim, start, folder):
    trainer = start(sim)
    trainer.run(1)
    trainer.in_forward = lambda: layer_with_a_collective(sim)
    trainer.run(1)
    trainer.in_forward = lambda: begin_detail("never-stopped", DetailKind.EXPERTS)
    trainer.run(1)
    finish(sim)
    plain, line, unfinished = lines(folder)
    assert "details" not in plain and line["device_ms"]["forward"] == 60
    details = records(folder, line["details"], DETAILS_SUFFIX, DETAIL_FIELDS)
    spans = records(folder, line["spans"], SPANS_SUFFIX, SPAN_FIELDS)
    names = [name for entry in lines(folder, "names") for name in entry["names"]]
    assert len(spans) == plain["spans"][2] and details["microbatch"].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    layer, reduce = details[4:6]
    assert [names[layer["name"]], names[reduce["name"]]] == ["mlp", "allreduce"]
    values = ["step", "kind", "parent", "group", "layer", "sequence", "bytes", "tokens", "parameters"]
    assert layer[values].tolist() == (2, DetailKind.LAYER_FORWARD, -1, -1, 7, -1, 6 * GIB, 512, 5 * 2**32)
    assert reduce[values].tolist() == (2, DetailKind.COLLECTIVE, 4, 0, -1, 2**40, 64, -1, -1)
    assert lines(folder, "groups") == [{"type": "groups", "first": 0, "groups": [TP._asdict()]}]
    forward = spans[reduce["span"]]
    assert (forward["kind"], forward["microbatch"]) == (SpanKind.FORWARD, 2)
    assert (layer["device_ms"], reduce["device_ms"]) == (5, 2)
    assert reduce["device_start_ms"] == pytest.approx(forward["device_start_ms"] + 3, abs=0.01)
    left_open = records(folder, unfinished["details"], DETAILS_SUFFIX, DETAIL_FIELDS)
    assert np.all(left_open["flags"] == UNFINISHED) and np.isnan(left_open["host_ms"]).all()


def test_details_and_spans_share_one_cap(sim, start, folder):
    trainer = start(sim, {"MINDSPEED_PERF_DISK_MB": 0.03})
    trainer.in_forward = lambda: layer_with_a_collective(sim)
    trainer.run(60)
    finish(sim)
    sizes = {
        suffix: sum(path.stat().st_size for path in folder.rglob("*" + suffix))
        for suffix in (SPANS_SUFFIX, DETAILS_SUFFIX)
    }
    assert min(sizes.values()) > 0.005 * 2**20 and sum(sizes.values()) <= 0.03 * 2**20
    assert records(folder, lines(folder)[-1]["details"], DETAILS_SUFFIX, DETAIL_FIELDS)["step"][0] == 60


def test_user_timers_are_kept_by_name_and_only_the_longest_of_many(sim, start, folder):
    def timed(name, ms):
        with getattr(perf.get_timers(), name):
            sim.launch(ms)

    trainer = start(sim)
    trainer.run(1)
    trainer.in_forward = lambda: timed("upload", 6)
    trainer.run(1)
    trainer.in_forward = lambda: [timed(f"sample_{ms}", ms) for ms in range(1, 41)]
    trainer.run(2)
    finish(sim)
    none, one, many, _ = lines(folder)
    assert "timers" not in none and one["timers"] == {"upload": {"count": 4, "host_ms": 0, "device_ms": 24}}
    assert set(many["timers"]) == {f"sample_{40 - place}" for place in range(MOST_TIMERS_PER_STEP)}
    assert many["timers_left_out"] == 40 - MOST_TIMERS_PER_STEP


def test_a_step_has_its_own_peak_only_where_that_is_known(sim, start, folder):
    trainer = start(sim)
    sim.allocate(2 * GIB).free()  # In the set-up.
    for peak_gib in (1, 3, 2, "evaluation", 4, 6):
        if peak_gib == "evaluation":
            trainer.in_phase = lambda: sim.allocate(5 * GIB).free()
            trainer.module.evaluate()
        else:
            trainer.in_forward = lambda gib=peak_gib: sim.allocate(gib * GIB).free()
            trainer.run(1)
    finish(sim)
    memory = [line["memory"] for line in lines(folder)]
    assert [step["step_peak_allocated_bytes"] for step in memory] == [None, 3 * GIB, None, None, 6 * GIB]
    assert [step["peak_allocated_bytes"] // GIB for step in memory] == [2, 3, 3, 5, 6]
    assert memory[2]["step_peak_reserved_bytes"] == memory[2]["reserved_bytes"]


def test_resident_host_memory_follows_the_process(sim, start, folder):
    trainer = start(sim)
    trainer.run(4)
    internals.recorder().writer.flush(60)
    held = os.urandom(2**20) * 200
    trainer.run(1)
    finish(sim)
    first, *_, last = (line["host_rss_bytes"] for line in lines(folder))
    assert last - first == pytest.approx(len(held), rel=0.2)
    assert last == pytest.approx(psutil.Process().memory_info().rss, rel=0.1)


@pytest.mark.parametrize(
    "broken, method",
    [(RunDirectory, "write"), (CsvSink, "write"), (TensorBoardSink, "write"), (WandbSink, "send")],
)
def test_a_sink_that_fails_leaves_the_others_working(sim, start, folder, monkeypatch, capsys, broken, method):
    monkeypatch.setattr(broken, method, mock.Mock(side_effect=ZeroDivisionError("no luck")))
    trainer = start(sim)
    holder, board, wandb = sys.modules["megatron.training.global_vars"], mock.Mock(), mock.Mock()
    holder._GLOBAL_TENSORBOARD_WRITER, holder._GLOBAL_WANDB_WRITER = board, wandb
    for _ in range(2):
        trainer.run(3)
        internals.recorder().writer.flush(60)
    finish(sim)
    working = {
        RunDirectory: len(lines(folder)) == 6,
        CsvSink: [len(path.read_text().splitlines()) for path in folder.rglob("*.csv")] == [7],
        TensorBoardSink: mock.call("mindspeed_perf/backward_ms", 80, 6) in board.add_scalar.call_args_list,
        WandbSink: wandb.log.called,
    }
    assert [sink for sink, works in working.items() if not works] == [broken]
    errors = capsys.readouterr().err
    assert errors.count("warning") == 1 and f"{broken.name} turned off" in errors
    (heartbeat,) = folder.rglob("*.heartbeat.json")
    assert ('"off"' in heartbeat.read_text()) == (broken is RunDirectory)
