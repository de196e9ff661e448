"""Slow members, slow links and busy experts inside TP and EP groups, on simulated jobs."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from mindspeed_perf.analysis.causes import expert_imbalance
from mindspeed_perf.analysis.details import selection
from mindspeed_perf.analysis.sources import run as run_module
from mindspeed_perf.cli import main
from tests.support.runs import report_json, report_text
from tests.support.synthetic_job import (
    ExpertImbalance,
    GcPause,
    Job,
    SequenceImbalance,
    SlowLink,
    SlowRank,
    step_times_ms,
    true_cost,
    write_run,
)

pytestmark = pytest.mark.slow

JOB = Job(stages=1, steps=14, microbatches=8, detail_every=101)
TP2, EP2, EP4 = JOB.but(tp=2), JOB.but(dp=2, ep=2), JOB.but(dp=4, ep=4)
TP_JOBS = {
    "one pair": TP2,
    "TP 4": JOB.but(tp=4),
    "with DP": TP2.but(dp=3),
    "with PP": TP2.but(stages=3),
    "interleaved, with DP": TP2.but(stages=2, dp=2, chunks=2, detail_every=4),
    "one sampled microbatch": TP2.but(sampled_microbatches=1),
}
EP_JOBS = {
    "EP 2": EP2,
    "EP 8": JOB.but(dp=8, ep=8, detail_every=4),
    "EP with DP": EP2.but(dp=4),
    "EP with PP and TP": EP2.but(stages=2, tp=2),
}
JOBS = {**TP_JOBS, **EP_JOBS}
ALL_CLEAR = "No fault stands out"


@pytest.fixture
def faults_of(tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())

    def faults(job):
        faults.folder = next(folders)
        write_run(faults.folder, job)
        return [one for one in report_json(faults.folder)["findings"] if one["cause"] != "bubble"]

    return faults


def places(findings):
    return [(finding["cause"], finding["ranks"]) for finding in findings]


@pytest.mark.parametrize("name", JOBS)
def test_a_healthy_job_is_not_accused(faults_of, name):
    assert faults_of(JOBS[name]) == [] and ALL_CLEAR in report_text(faults_of.folder)


@pytest.mark.parametrize("name", JOBS)
def test_a_slow_member_is_named_alone(faults_of, name):
    rank = JOBS[name].world_size - 1
    job = JOBS[name].but(fault=SlowRank(rank, 1.5))
    found = faults_of(job)
    assert places(found) == [("slow_rank", [rank])]
    assert found[0]["gain_fraction"] == pytest.approx(true_cost(job), abs=0.025)
    assert found[0]["figures"]["factor"] == pytest.approx(1.5, abs=0.08)


def test_a_device_that_is_slow_only_in_its_experts_is_no_busy_expert(faults_of):
    assert places(faults_of(EP4.but(fault=SlowRank(2, 2, only_experts=True)))) == [("slow_rank", [2])]


@pytest.mark.parametrize("name", EP_JOBS)
def test_a_busy_expert_is_no_slow_device(faults_of, name):
    job = EP_JOBS[name].but(fault=ExpertImbalance(ep_rank=1))
    found = faults_of(job)
    busy = [rank for rank in range(job.world_size) if job.place_of(rank)[1] % job.ep == 1]
    assert places(found) == [("expert_imbalance", busy)]
    assert found[0]["gain_fraction"] == pytest.approx(true_cost(job), abs=0.025)
    assert found[0]["figures"]["load"] == pytest.approx(1.6, abs=0.03)
    assert found[0]["figures"]["growing"] is (False if job.detail_every == 4 else None)


def test_one_busy_layer_is_no_heavy_stage(faults_of):
    job = EP4.but(stages=2, fault=ExpertImbalance(2, load=3, layers=(6,)))
    found = faults_of(job)
    assert places(found) == [("expert_imbalance", [6])] and found[0]["figures"]["layers"] == [6]
    assert found[0]["gain_fraction"] == pytest.approx(true_cost(job), abs=0.025)


def test_a_drift_is_growing(faults_of):
    job = EP2.but(steps=40, detail_every=4, fault=ExpertImbalance(load=1.9, grows=True))
    (found,) = faults_of(job)
    assert found["ranks"] == [0] and found["figures"]["growing"] and "is growing" in found["evidence"]
    assert found["gain_fraction"] == pytest.approx(true_cost(job), abs=0.03)


@pytest.mark.parametrize(
    ("early", "late", "growing"),
    [
        ([1.2, 1.2, 1.9, 1.9], [1.5, 1.5, 2.2, 2.2], True),
        ([1.2, 1.9, 1.2, 1.9], [1.5, 2.2, 1.5, 2.2], None),
        ([1.2, 1.9, 1.2, 1.9], [1.9, 1.2, 1.9, 1.2], False),
    ],
    ids=["unlike layers", "noisy microbatches", "no rise"],
)
def test_a_load_that_rose_is_never_called_steady(early, late, growing):
    every = np.ones(8, dtype=bool)
    loads = SimpleNamespace(
        step=np.arange(8) // 4, site=np.arange(8) // 2 % 2, load=np.array(early + late), is_forward=every
    )
    assert expert_imbalance._is_growing(loads, every, steps=2) is growing


@pytest.mark.parametrize("slow", [0, 1], ids=["the busy rank", "another"])
def test_a_slow_device_and_a_busy_expert_are_both_found(faults_of, slow):
    device, expert = SlowRank(slow, 1.4), ExpertImbalance(0, 2.2)
    job = EP4.but(fault=(device, expert))
    found = {finding["cause"]: finding for finding in faults_of(job)}
    assert sorted(places(found.values())) == [("expert_imbalance", [0]), ("slow_rank", [slow])]
    for fixed, left in ((device, expert), (expert, device)):
        cost = 1 - step_times_ms(job.but(fault=left)).sum() / step_times_ms(job).sum()
        assert found[fixed.cause]["gain_fraction"] == pytest.approx(cost, abs=0.03)


@pytest.mark.parametrize(
    ("job", "link", "ranks"),
    [
        (TP2.but(dp=2), SlowLink(3, 10, "tp"), [2, 3]),
        (TP2.but(stages=3), SlowLink(2, 10, "tp"), [2, 3]),
        (EP2.but(dp=4), SlowLink(0, 10, "ep"), [0, 1]),
        (TP2.but(detail_every=4), SlowLink(0, 10, "tp", from_step=8), [0, 1]),
    ],
    ids=["TP with DP", "TP with PP", "EP", "against its own past"],
)
def test_a_slow_link_is_no_slow_device(faults_of, job, link, ranks):
    job = job.but(fault=link)
    found = faults_of(job)
    assert places(found) == [("slow_link", ranks)] and found[0]["figures"]["group"] == link.group
    since = slice(link.from_step - 1, None)
    cost = 1 - step_times_ms(job.healthy())[since].sum() / step_times_ms(job)[since].sum()
    assert found[0]["gain_fraction"] == pytest.approx(cost, abs=0.025)


def test_slow_transfers_with_nothing_to_compare_them_with_give_no_all_clear(faults_of):
    assert places(faults_of(TP2.but(fault=SlowLink(0, 20, "tp")))) == [("exposed_communication", [])]
    assert faults_of(TP2.but(fault=SlowLink(0, 14, "tp"))) == []
    assert "no second group" in report_text(faults_of.folder)


def test_a_fault_between_detail_steps_gets_its_own_first_step(faults_of):
    (found,) = faults_of(TP2.but(steps=24, detail_every=10, fault=SlowRank(0, 1.5, from_step=13)))
    assert found["ranks"] == [0] and found["figures"]["from_step"] == 13


def test_a_fault_after_the_last_detail_step_neither_clears_nor_singles_out(faults_of):
    late = SlowRank(1, 1.5, from_step=8)
    assert places(faults_of(TP2.but(dp=2, fault=late))) == [("slow_rank", [0, 1])]
    drift = ExpertImbalance(load=2, grows=True)
    for job in (TP2.but(fault=late), EP2.but(stages=2, fault=late), EP2.but(steps=90, fault=drift)):
        assert places(faults_of(job)) == [("job_slowdown", [])]
        assert "since the last detail step, 3" in report_text(faults_of.folder)


@pytest.mark.parametrize("last_step", [3, 6])
def test_a_fault_that_ended_after_the_last_detail_step_is_not_named(faults_of, last_step):
    assert faults_of(TP2.but(fault=SlowRank(1, 1.5, last_step=last_step))) == []


@pytest.mark.parametrize("sampled", [1, 4])
@pytest.mark.parametrize("fault", [SequenceImbalance(), GcPause(40, every_steps=0.5)], ids=str)
def test_chance_in_one_detail_step_accuses_nobody(faults_of, fault, sampled):
    for seed in range(4):
        found = faults_of(EP2.but(steps=8, fault=fault, seed=seed, sampled_microbatches=sampled))
        assert {finding["cause"] for finding in found} <= {fault.cause}


def test_long_waits_without_a_cause_give_no_all_clear(faults_of, monkeypatch):
    monkeypatch.setattr("mindspeed_perf.analysis.diagnosis.CAUSES", ())
    assert faults_of(TP2.but(fault=SlowRank(1, 1.5))) == []
    assert "wait long for each other" in report_text(faults_of.folder)


def test_hidden_collectives_give_no_all_clear(faults_of):
    assert faults_of(TP2.but(fault=SlowRank(1, 1.5), not_measured={"tp": "tp_comm_overlap"})) == []
    text = report_text(faults_of.folder)
    assert "Cannot tell" in text and "TP communication (hidden by --tp-comm-overlap)" in text


@pytest.mark.parametrize(
    ("job", "part"),
    [
        (TP2.but(fault=SlowRank(1, 1.5)), "communication_tp"),
        (EP2.but(fault=ExpertImbalance()), "communication_ep"),
    ],
    ids=["tp", "ep"],
)
def test_an_export_lacks_the_detail_steps_and_gives_no_all_clear(tmp_path, job, part):
    write_run(tmp_path / "run", job)
    export = tmp_path / "export.parquet"
    assert main(["trace", str(tmp_path / "run"), "-o", str(export)]) == 0
    assert "Cannot tell" in report_text(export) and report_json(export)["time_fractions"][part] is None


def test_format_1_has_no_detail_steps_and_gives_no_all_clear(faults_of):
    assert faults_of(TP2.but(format=1, detail_every=None)) == []
    assert "Cannot tell" in report_text(faults_of.folder)


def test_a_window_before_any_detail_step_says_how_to_get_one(faults_of):
    faults_of(TP2)
    assert "widen --steps" in report_text(faults_of.folder, "--steps", "1:2")


def test_a_busy_expert_is_found_where_its_collectives_are_hidden(faults_of):
    job = EP2.but(
        stages=3, fault=ExpertImbalance(0, 1.9, (5, 6, 7)), not_measured={"ep": "moe_enable_deepep"}
    )
    found = faults_of(job)
    assert places(found) == [("expert_imbalance", [2])] and found[0]["gain_fraction"] is None


def test_a_host_that_a_restart_replaced_is_not_accused(tmp_path):
    write_run(tmp_path, TP2.but(fault=SlowRank(1, 1.5)))
    write_run(tmp_path, TP2.but(first_step=15, launch="20250615-160000.000-0001", start_s=TP2.start_s + 100))
    report = report_json(tmp_path)
    assert report["findings"] == [] and report["details"]["steps"] == [17]


def test_a_large_job_is_read_in_part_and_its_slow_rank_is_still_found(faults_of, monkeypatch):
    monkeypatch.setattr(selection, "MOST_RECORDS", 10_000)
    job = TP2.but(stages=2, dp=24, steps=8, fault=SlowRank(77, 1.5))
    assert places(faults_of(job)) == [("slow_rank", [77])]
    assert report_json(faults_of.folder)["details"]["ranks"] <= 32


def test_a_long_runs_sample_has_its_latest_detail_steps_and_the_oldest_on_disk(faults_of, monkeypatch):
    monkeypatch.setattr(run_module, "MOST_LINES", 128)
    job = EP2.but(steps=900, detail_every=11, steps_with_spans=600, segment_steps=100)
    (found,) = faults_of(job.but(fault=ExpertImbalance(load=1.9, grows=True)))
    steps = report_json(faults_of.folder)["details"]["steps"]
    assert found["figures"]["growing"] and len(steps) <= 12 and (steps[0], steps[-1]) == (308, 891)


@pytest.mark.parametrize("most_lines", [300_000, 100], ids=["small run", "long run"])
def test_a_window_without_a_detail_step_is_judged_by_the_one_before(tmp_path, monkeypatch, most_lines):
    monkeypatch.setattr("mindspeed_perf.analysis.sources.run.MOST_LINES", most_lines)
    write_run(tmp_path, Job(stages=2, tp=2, steps=70, microbatches=4, detail_every=101, fault=SlowRank(1)))
    report = report_json(tmp_path, "--steps", "10:30")
    first = report["findings"][0]
    assert (first["cause"], first["ranks"], report["details"]["steps"]) == ("slow_rank", [1], [3])
