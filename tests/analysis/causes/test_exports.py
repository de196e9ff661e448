"""A run and its Parquet export give the same first finding, within three points."""

import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mindspeed_perf.analysis.sources.trace_checks import TRACE_COLUMNS
from mindspeed_perf.cli import main
from tests.analysis.causes.seeded_jobs import faulty_job, random_job
from tests.support import surface
from tests.support.runs import report_json
from tests.support.synthetic_job import (
    DataWait,
    GcPause,
    Job,
    MemoryPressure,
    SlowLink,
    SlowRank,
    StageImbalance,
    true_cost,
    write_run,
)

pytestmark = pytest.mark.slow

JOB = Job(stages=4, dp=2, steps=10)


def export(run, path):
    assert main(["trace", str(run), "-o", str(path)]) == 0
    return path


def reports(folder, job):
    shutil.rmtree(folder / "run", ignore_errors=True)
    write_run(folder / "run", job)
    return report_json(folder / "run"), report_json(export(folder / "run", folder / "run.parquet"))


def first_finding(report, tp=1, within=None):
    """An export names the first rank of a TP group."""
    if not report["findings"]:
        return None
    first = report["findings"][0]
    gain = first["gain_fraction"]
    gain = pytest.approx(gain, abs=within) if within and gain is not None else gain
    return first["cause"], first["stage"], {rank - rank % tp for rank in first["ranks"]}, first["flags"], gain


@pytest.mark.parametrize(
    "changes",
    [
        {"chunks": 2, "fault": SlowRank(3, 1.6)},
        {"chunks": 2, "overlap_p2p": True, "fault": SlowRank(3, 1.6)},
        {"loss_all_reduce": True, "fault": SlowRank(7, 2)},
        {"tp": 2, "fault": SlowLink(3, 60)},
        {"tp": 2, "fault": GcPause()},
        {"tied_embeddings": False, "fault": DataWait((1,), 30)},
        {"layers": 24, "fault": StageImbalance()},
        {"fault": MemoryPressure(stage=2)},
    ],
    ids=str,
)
def test_an_export_has_its_runs_first_finding(tmp_path, changes):
    job = JOB.but(**changes)
    run, exported = reports(tmp_path, job)
    assert first_finding(run)[0] == job.fault.cause
    assert first_finding(exported, job.tp) == first_finding(run, job.tp, within=0.03)
    assert exported["estimates_reliable"]


def test_so_have_the_exports_of_seeded_jobs(tmp_path):
    jobs = [faulty_job(seed) for seed in range(7)]  # One of each cause.
    jobs.append(random_job(random.Random(1000), 1000))
    differing = []
    for job in jobs:
        run, exported = reports(tmp_path, job)
        if first_finding(exported, job.tp) != first_finding(run, job.tp, within=0.03):
            differing.append((job.seed, first_finding(run), first_finding(exported)))
    assert not differing


def test_so_has_the_export_of_a_real_run(tmp_path):
    run, exported = report_json(surface.SAMPLE), report_json(export(surface.SAMPLE, tmp_path / "a.parquet"))
    assert first_finding(exported) == first_finding(run, within=0.03)
    assert exported["slowdown"] == pytest.approx(run["slowdown"], abs=0.03)
    assert exported["replayed_steps"] == run["replayed_steps"] and exported["estimates_reliable"]


def test_an_export_with_the_formats_columns_alone_still_has_the_cost_of_an_interleaved_slow_rank(tmp_path):
    job = JOB.but(chunks=2, fault=SlowRank(3, 1.6))
    reports(tmp_path, job)
    bare = pq.read_table(tmp_path / "run.parquet", columns=list(TRACE_COLUMNS)).replace_schema_metadata()
    pq.write_table(bare, tmp_path / "bare.parquet")
    first = report_json(tmp_path / "bare.parquet")["findings"][0]
    assert first["ranks"] == [3] and first["gain_fraction"] == pytest.approx(true_cost(job), abs=0.04)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [-1.0, float("inf"), float("nan"), 1e30])
def test_added_columns_that_are_damaged_give_no_estimate(tmp_path, value):
    reports(tmp_path, Job(dp=2, steps=6, fault=SlowRank(1, 2)))
    table = pq.read_table(tmp_path / "run.parquet")
    place = table.column_names.index("op_duration")
    pq.write_table(
        table.set_column(place, "op_duration", pa.repeat(value, len(table))), tmp_path / "b.parquet"
    )
    first = report_json(tmp_path / "b.parquet")["findings"][0]
    assert (first["cause"], first["gain_fraction"]) == ("slow_rank", None)


@pytest.mark.parametrize("keeps_metadata", [True, False])
def test_compare_finds_no_changed_setting_between_a_run_and_its_trace(tmp_path, capsys, keeps_metadata):
    write_run(tmp_path / "run", JOB.but(settings={"MINDSPEED_PERF_DISK_MB": "64"}))
    trace = export(tmp_path / "run", tmp_path / "run.parquet")
    if not keeps_metadata:
        pq.write_table(pq.read_table(trace).replace_schema_metadata(), trace)
    assert main(["compare", str(tmp_path / "run"), str(trace), "--json"]) == 0
    printed = capsys.readouterr().out
    assert "MINDSPEED_PERF_DISK_MB" not in printed and "older release" not in printed
    assert "B: Of a trace file, only the layout is compared" in printed
