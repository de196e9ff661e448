"""Exporting our own runs in the public trace format."""

import dataclasses
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest

from mindspeed_perf.analysis.sources.opening import open_run
from mindspeed_perf.analysis.sources.trace_rows import StepRows
from mindspeed_perf.analysis.timeline import load_timeline
from mindspeed_perf.cli import main
from mindspeed_perf.report import trace_export
from mindspeed_perf.schema.errors import UserError
from mindspeed_perf.schema.spans import SpanKind
from tests.support.launch import ROOT
from tests.support.synthetic_job import GcPause, Job, write_run
from tests.support.trace_files import assert_holds, exported, rows_of


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [
        Job(stages=4, dp=2, tp=2, steps=2, ranks_per_host=4, clock_skew_s=3.0),
        Job(stages=3, dp=2, steps=2, tied_embeddings=False),
        Job(stages=4, dp=2, chunks=2, steps=2, overlap_p2p=True),
        Job(stages=2, chunks=3, steps=2),
        Job(stages=1, dp=3, steps=2),
    ],
    ids=["skewed clocks", "untied", "overlapped", "interleaved", "no pipeline"],
)
def test_an_export_reads_back_as_the_run(tmp_path, job):
    run, back = exported(tmp_path, job)
    leaders = [column for column, place in enumerate(run.ranks) if place.tp_rank == 0]
    for name in ("rank", "world_size", "stage", "stages", "dp_rank", "dp_size", "tp_size"):
        assert [getattr(place, name) for place in back.ranks] == [
            getattr(run.ranks[c], name) for c in leaders
        ]
    assert (back.schedule, back.chunks, back.missing_ranks) == (run.schedule, run.chunks, [])
    for name in ("forward_ms", "backward_ms", "pipeline_ms", "microbatches"):
        assert back.table[name] == pytest.approx(run.table[name][:, leaders], rel=0.02)
    assert back.table["step_ms"][:, 0] == pytest.approx(run.table["train_ms"].max(axis=1), rel=0.02)
    phases = ("forward", "backward", "optimizer", "p2p", "grad_sync", "shared_grad_sync")
    assert (sum(back.table[f"{name}_ms"] for name in phases) <= back.table["step_ms"]).all()

    rows = rows_of(tmp_path / "run.parquet")
    by_step = [[row for row in rows if row["step"] == step] for step in run.steps]
    assert len({frozenset((r["rank"], r["optype"], r["seq_id"]) for r in own) for own in by_step}) == 1
    assert [min(row["start_ts"] for row in own) for own in by_step] == [0, 0]
    counts = Counter(row["optype"] for row in by_step[0])
    assert counts["gc"] == counts["optimizer"] == counts["optimizer-clip-main-grad"] == len(leaders)
    assert counts["grads-reduce-scatter"] == len(leaders) * (job.dp > 1)
    assert {row["gmc"] for row in rows if row["mb_id"] >= 0} == set(range(job.stages * job.chunks))

    step = load_timeline(back, 0)
    assert len(step.messages.forward) == 2 * job.dp * job.microbatches * (job.stages * job.chunks - 1)
    assert (step.end_ms[step.messages.recv_done] >= step.start_ms[step.messages.send_posted]).all()


def test_an_overlapped_transfer_lasts_until_its_wait_ends(tmp_path):
    run, back = exported(tmp_path, Job(stages=2, chunks=2, steps=1, overlap_p2p=True))
    lengths_ms = []
    for step in (load_timeline(run, 0), load_timeline(back, 0)):
        messages = step.messages
        assert (messages.recv_done >= 0).all()
        lengths_ms.append(np.sort(step.end_ms[messages.recv_done] - step.start_ms[messages.recv_posted]))
    assert lengths_ms[1] == pytest.approx(lengths_ms[0], abs=1e-3)


def test_a_collection_moves_out_of_the_compute_that_it_held_up(tmp_path):
    job = Job(steps=4, noise=0.0, fault=GcPause(pause_ms=150.0, every_steps=2.0))
    run, back = exported(tmp_path, job)
    assert run.table["host_gc_ms"].max() > 100
    assert back.table["host_gc_ms"] == pytest.approx(run.table["host_gc_ms"], abs=0.01)
    compute_ms = Counter()
    for row in rows_of(tmp_path / "run.parquet"):
        compute_ms[row["rank"], row["step"]] += row["duration"] * 1e3 * row["optype"].endswith("compute")
    assert np.ptp(np.reshape([ms for _, ms in sorted(compute_ms.items())], (2, -1)), axis=1).max() < 1


def test_the_gather_at_a_steps_end_opens_it_in_the_export(small):
    run = open_run([small.parent / "run"])
    step = load_timeline(run, 0)
    # Simulated jobs gather nothing, so another collective at the step's end stands in.
    gathers = step.spans["kind"] == SpanKind.GRAD_SYNC
    step.spans["kind"][gathers], run.table["param_gather_ms"][:] = SpanKind.PARAM_GATHER, 1.0
    table = StepRows(run).table(step)
    moved = table.optype == table.optypes.index("params-all-gather")
    assert table.duration_ms[moved] == pytest.approx((step.end_ms - step.start_ms)[gathers])
    for rank, end_ms in zip(table.rank[moved], (table.start_ms + table.duration_ms)[moved]):
        assert end_ms <= table.start_ms[~moved & (table.rank == rank)].min() + 1e-6


def test_a_real_run_is_exported(tmp_path):
    run = open_run([ROOT / "tests" / "samples" / "format-1"])
    trace_export.write(tmp_path / "real.parquet", run)
    back = open_run([tmp_path / "real.parquet"])
    assert back.table["microbatches"].tolist() == run.table["microbatches"].tolist()
    assert back.table["pipeline_ms"] == pytest.approx(run.table["pipeline_ms"], rel=0.05)


def test_steps_unlike_the_rest_are_left_out_and_counted(tmp_path):
    write_run(tmp_path, Job(steps=2, microbatches=2))
    later = {"first_step": 3, "launch": "later", "start_s": 1_750_001_000.0}
    write_run(tmp_path, Job(steps=4, microbatches=4, steps_with_spans=3, **later))
    result = trace_export.write(tmp_path / "out.parquet", open_run([tmp_path]))
    assert result.steps == open_run([tmp_path / "out.parquet"]).steps.tolist() == [4, 5, 6]
    assert "lack span detail: 1." in result.notes[0] and "ramp-up: 2." in result.notes[1]


def test_a_long_export_is_written_in_row_groups(small, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(trace_export, "_ROWS_IN_A_GROUP", len(rows) // 2)
    assert main(["trace", str(small.parent / "run"), "-o", str(tmp_path / "out"), "--format", "parquet"]) == 0
    assert pq.ParquetFile(tmp_path / "out").num_row_groups == 2
    assert_holds(tmp_path / "out", rows)


def test_an_unknown_schedule_is_not_exported(small, tmp_path):
    run = open_run([small.parent / "run"])
    run.header = dataclasses.replace(run.header, layout=dataclasses.replace(run.layout, schedule="dualpipev"))
    with pytest.raises(UserError, match=r"chunk and microbatch.*'dualpipev'"):
        trace_export.write(tmp_path / "out.parquet", run)
    assert not list(tmp_path.iterdir())
