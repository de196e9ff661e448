"""Compute by part and communication by group, on simulated jobs."""

import numpy as np
import pytest

from mindspeed_perf.analysis.sources.rank_log import DETAIL_DTYPE
from mindspeed_perf.schema.files import DETAILS_SUFFIX
from tests.support.launch import ROOT
from tests.support.run_edits import edit_lines
from tests.support.runs import report_json, report_text
from tests.support.synthetic import layers
from tests.support.synthetic_job import Job, SlowRank, write_run

JOB = Job(stages=2, tp=4, steps=10, microbatches=16, noise=0, detail_every=101, data_ms=3)
KEYS = ("compute_by_part_ms", "communication_by_group", "layers", "not_measured")


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def test_the_sampled_microbatches_are_scaled_to_the_step(run):
    write_run(run, JOB.but(stages=3, chunks=2, microbatches=12))
    stage = report_json(run)["stages"][1]
    parts, tp = stage["compute_by_part_ms"], stage["communication_by_group"]["tp"]
    work_ms, calls = 12 * 3 * JOB.forward_ms, 12 * 2 * 8 * 2
    assert parts == pytest.approx(
        {"attention": 0.4 * work_ms, "mlp": 0.6 * work_ms, "recompute": 0, "other": 0}, abs=0.05
    )
    assert sum(parts.values()) + tp["exposed_ms"] == pytest.approx(stage["compute_ms"], rel=1e-3)
    assert tp["transfer_ms"] == pytest.approx(calls * JOB.collective_ms, rel=1e-3) and tp["wait_ms"] < 0.01
    assert tp["bytes"] == calls * layers.MESSAGE_BYTES
    assert tp["bus_bytes_per_second"] == pytest.approx(
        1.5 * layers.MESSAGE_BYTES / JOB.collective_ms * 1e3, rel=1e-3
    )
    assert [layer["layer"] for layer in stage["layers"][::2]] == [5, 6, 7, 8, 17, 18, 19, 20]
    assert stage["layers"][-1] == {
        **{"part": "mlp", "layer": 20, "chunk": 1, "recompute_ms": 0, "expert_load": None},
        **{"forward_ms": pytest.approx(1.5, abs=1e-3), "backward_ms": pytest.approx(3, abs=1e-3)},
        "communication_ms": pytest.approx(2 * JOB.collective_ms, abs=1e-3),
        **{
            "parameters": layers.PARAMETERS,
            "activation_bytes": layers.ACTIVATION_BYTES,
            "recomputed_bytes": None,
        },
    }


def test_a_slow_member_adds_waiting_and_no_transfer(run):
    write_run(run, JOB.but(stages=1, data_ms=0, fault=SlowRank(2, 1.5)))
    report = report_json(run)
    tp = report["stages"][0]["communication_by_group"]["tp"]
    assert tp["transfer_ms"] == pytest.approx(16 * 16 * JOB.collective_ms, rel=1e-3)
    assert tp["wait_ms"] == pytest.approx(3 / 4 * 0.5 * 16 * 3 * JOB.forward_ms, rel=1e-3)
    assert report["details"]["groups"] == [{"name": "tp", "first_rank": 0, "size": 4, **tp}]


@pytest.mark.slow
def test_what_is_not_measured_is_null_and_never_zero(run):
    write_run(run, JOB.but(dp=2, not_measured={"tp": "use_ascend_mc2"}))
    report = report_json(run)
    assert report["stages"][0]["communication_by_group"] == {"tp": None, "dp": None}
    assert report["stages"][0]["not_measured"] == {"tp": "use_ascend_mc2", "dp": "no_records"}
    page = run.parent / "page.html"
    assert "not measured" in report_text(run, "--html", page)
    assert "<td>not measured</td>" in page.read_text() and "<th>Attention</th>" in page.read_text()


def test_a_missing_members_group_has_no_split(run):
    write_run(run, JOB.but(stages=1, data_ms=0, fault=SlowRank(2, 1.5)))
    next((run / "rank-00002").glob("*" + DETAILS_SUFFIX)).unlink()
    tp = report_json(run)["stages"][0]["communication_by_group"]["tp"]
    assert tp["exposed_ms"] > 0 and tp["wait_ms"] is tp["transfer_ms"] is tp["bus_bytes_per_second"] is None
    assert "Cannot tell" in report_text(run)


def test_without_detail_steps_the_report_says_why(run):
    write_run(run, JOB.but(detail_every=0, arguments={"cuda_graph_impl": "local"}))
    report = report_json(run)
    assert report["details"] is None and "--cuda-graph-impl" in report["notes"][0]
    old = report_json(ROOT / "tests/samples/format-1")
    assert old["details"] is None and not any(old["stages"][0][key] for key in KEYS)


def test_detail_steps_stay_out_of_the_median_and_p95_but_not_the_throughput(run):
    write_run(run, JOB.but(tp=1, detail_every=2))
    before = report_json(run)

    def lengthen(line):
        if line.get("detail_step"):
            line["step_ms"] *= 2

    edit_lines(run, "step", lengthen)
    after = report_json(run)
    assert (
        after["step_ms"] == before["step_ms"]
        and after["samples_per_second"] < 0.7 * before["samples_per_second"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("field", DETAIL_DTYPE.names)
def test_damaged_records_do_not_stop_the_report(run, field):
    write_run(run, Job(stages=1, dp=2, ep=2, tp=2, steps=5, microbatches=2, detail_every=2))
    chance = np.random.default_rng(0)
    for path in run.rglob("*" + DETAILS_SUFFIX):
        records = np.fromfile(path, DETAIL_DTYPE)
        noise = np.frombuffer(chance.bytes(records.nbytes), DETAIL_DTYPE)[field]
        records[field] = np.where(chance.random(len(records)) < 0.3, noise, records[field])
        records.tofile(path)
    assert report_json(run)["details"] and report_text(run)
