"""Faults that start, stop, recur or drift, whole hosts, and what no single rank explains."""

import pytest

from mindspeed_perf.schema.files import SPANS_SUFFIX
from tests.support.run_edits import edit_lines
from tests.support.runs import report_json, report_text
from tests.support.synthetic_job import (
    Checkpoints,
    Jitter,
    Job,
    SequenceImbalance,
    SlowCompute,
    SlowGradSync,
    SlowHost,
    SlowOptimizer,
    SlowRank,
    SlowTransfers,
    When,
    restarted,
    true_cost,
    write_run,
)

pytestmark = pytest.mark.slow

JOB = Job(stages=2, dp=4, microbatches=4, steps=120, ranks_per_host=4)


def faults_of(job, *arguments):
    write_run("run", job)
    report = report_json("run", *arguments)
    return report["verdict"], [finding for finding in report["findings"] if finding["cause"] != "bubble"]


def assert_true_gain(finding, job, fault):
    steps = {"first_step": finding["first_step"], "last_step": finding["last_step"] or job.steps}
    assert finding["gain_fraction"] == pytest.approx(true_cost(job, fault, **steps), abs=0.03)


@pytest.mark.parametrize(
    ("shape", "host", "when", "ranks"),
    [
        ({"stages": 1, "dp": 8}, 1, When(), range(4, 8)),
        ({"dp": 8}, 1, When(), range(4, 8)),
        ({"stages": 1, "dp": 8, "ranks_per_host": 6}, 0, When(), range(6)),
        ({}, 1, When(61), range(4, 8)),
        ({"stages": 3}, 1, When(), range(4, 8)),
        ({"stages": 4, "dp": 2}, 0, When(61), range(4)),
    ],
    ids=["half the job", "half a stage", "most of a stage", "a stage", "a middle stage", "two stages"],
)
def test_a_slow_host_is_named_however_much_of_a_stage_it_holds(shape, host, when, ranks):
    job = JOB.but(fault=SlowHost(host, 1.5, when), **shape)
    verdict, (finding,) = faults_of(job)
    assert (verdict, finding["cause"], finding["ranks"]) == ("degraded", "slow_rank", list(ranks))
    assert finding["hosts"] == [f"node-{host:03d}"] and "all the ranks of" in finding["evidence"]
    assert_true_gain(finding, job, job.fault)


@pytest.mark.parametrize(
    ("factor", "when", "pattern", "steps"),
    [
        (4, When(share=0.05), "bursts", None),
        (2, When(share=0.3), "bursts", None),
        (3, When(10, every=10), "periodic", (10, None)),
        (2, When(41, 90), "shift", (41, 90)),
        (1.8, When(30, ramp_steps=90), "drift", None),
    ],
    ids=str,
)
def test_a_rank_that_is_slow_only_sometimes(factor, when, pattern, steps):
    job = JOB.but(fault=SlowRank(5, factor, when=when))
    verdict, (finding,) = faults_of(job)
    assert (finding["cause"], finding["ranks"], finding["pattern"]) == ("slow_rank", [5], pattern)
    assert steps in (None, (finding["first_step"], finding["last_step"]))
    assert verdict == ("healthy" if steps == (41, 90) else "degraded")
    assert_true_gain(finding, job, job.fault)


def test_an_ended_fault_says_so_and_comes_last():
    write_run("run", JOB.but(fault=(SlowRank(1, 3, when=When(21, 60)), SlowRank(6, 1.3, when=When(81)))))
    findings = report_json("run")["findings"]
    assert [(each["ranks"], each["last_step"]) for each in findings] == [([6], None), ([], None), ([1], 60)]
    assert "rank 1, ended at step 60" in report_text("run")


def test_two_slow_ranks_keep_their_own_onsets_and_the_hidden_one_says_what_it_is_worth():
    job = JOB.but(fault=(SlowRank(1, 2), SlowRank(3, 1.5, when=When(111))))
    _, (always, late) = faults_of(job)
    assert (always["ranks"], always["first_step"], late["ranks"], late["first_step"]) == ([1], 4, [3], 111)
    alone = true_cost(job.but(fault=job.fault[1]), first_step=111)
    assert late["gain_fraction"] < 0.02 and late["gain_after_first_fraction"] == pytest.approx(
        alone, abs=0.03
    )


@pytest.mark.parametrize(
    ("fault", "part"),
    [
        (SlowCompute(1.4, When(61)), "compute"),
        (SlowCompute(1.5, When(20, ramp_steps=100)), "compute"),
        (SlowCompute(2.5, When(10, every=10)), "compute"),
        (SlowGradSync(40, When(61)), "communication_dp"),
        (SlowTransfers(40, When(61)), "communication_pp"),
        (SlowOptimizer(15, When(61)), "optimizer"),
    ],
    ids=str,
)
def test_a_slowdown_of_all_ranks_names_the_part_that_grew(fault, part):
    job = JOB.but(fault=fault, wander=0.01)
    verdict, (finding,) = faults_of(job)
    assert (verdict, finding["cause"], finding["figures"]["part"]) == ("degraded", "job_slowdown", part)
    assert_true_gain(finding, job, fault)


def test_a_slowdown_says_what_it_coincides_with():
    job = JOB.but(fault=(SlowCompute(1.4, When(51)), Checkpoints(100, every_steps=50)))
    _, (finding,) = faults_of(job)
    assert (finding["first_step"], finding["coincides_with"]) == (51, ["checkpoint"])
    assert "coincides with a checkpoint" in finding["evidence"]


def test_a_job_that_is_slower_on_its_new_hosts_is_degraded():
    killed = JOB.but(steps=40, state="running")
    write_run("run", killed)
    moved = restarted(killed, resume_after=40, host_names={0: "spare-0", 1: "spare-1"})
    verdict, (finding,) = faults_of(moved.but(fault=SlowCompute(1.3), state="finished"))
    assert (verdict, finding["cause"], finding["figures"]["part"]) == ("degraded", "job_slowdown", "compute")


@pytest.mark.parametrize(
    "changes", [{"fault": SlowCompute(1.4, When(1, 60))}, {"batch_changes": ((61, 12),)}], ids=str
)
def test_a_speed_up_or_a_larger_batch_is_healthy(changes):
    assert faults_of(JOB.but(**changes)) == ("healthy", [])
    assert ("The step time fell" in report_text("run")) == ("fault" in changes)


def test_a_slowdown_in_a_loop_without_timers_is_still_found(tmp_path):
    job = JOB.but(fault=SlowCompute(1.4, When(61)))
    write_run("run", job)
    edit_lines(tmp_path / "run", "step", lambda line: line.update(device_ms={}, host_ms={}, spans=None))
    (finding,) = [each for each in report_json("run")["findings"] if each["cause"] != "bubble"]
    assert (finding["cause"], finding["first_step"]) == ("job_slowdown", 61)
    assert_true_gain(finding, job, job.fault)


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("per", ["operation", "step"])
def test_heavy_tailed_noise_with_even_data_is_jitter(stages, per):
    job = JOB.but(stages=stages, dp=8, loss_all_reduce=True, fault=Jitter(per=per))
    _, (finding,) = faults_of(job)
    assert finding["cause"] == "jitter" and "loss_all_reduce" in finding["figures"]["coupled_by"]
    assert_true_gain(finding, job, job.fault)


def test_uneven_data_has_an_onset_too():
    job = JOB.but(fault=SequenceImbalance(0.5, when=When(61)))
    _, (finding,) = faults_of(job)
    assert finding["cause"] == "sequence_imbalance" and finding["first_step"] == pytest.approx(61, abs=3)
    assert_true_gain(finding, job, job.fault)


def test_a_slow_rank_without_span_files_gets_a_finding_without_a_gain(tmp_path):
    write_run("run", JOB.but(fault=SlowRank(5, 1.5)))
    for path in (tmp_path / "run" / "rank-00005").glob("*" + SPANS_SUFFIX):
        path.unlink()
    report = report_json("run")
    first = report["findings"][0]
    assert (first["ranks"], first["gain_fraction"], report["estimates_reliable"]) == ([5], None, False)


def test_one_step_of_a_slow_rank_is_inconclusive():
    assert faults_of(JOB.but(fault=SlowRank(5, 1.5)), "--steps", "60:60") == ("inconclusive", [])


def test_a_fault_whose_spans_are_long_gone_is_accounted_for_and_leaves_the_job_healthy():
    verdict, (finding,) = faults_of(JOB.but(steps_with_spans=20, fault=SlowRank(5, 2, when=When(21, 80))))
    assert (verdict, finding["last_step"], finding["gain_fraction"]) == ("healthy", 80, None)
    assert report_json("run")["time_fractions"]["unexplained"] < 0.05


@pytest.mark.parametrize("fault", [SlowRank(5, 5, from_step=119), SlowCompute(3, When(119))], ids=str)
def test_a_slowdown_in_the_last_two_steps_has_neither_lasted_nor_ended(fault):
    assert faults_of(JOB.but(fault=fault)) == ("inconclusive", [])


def test_the_wait_for_a_rank_whose_records_end_is_not_blamed_on_the_network(tmp_path):
    write_run("run", JOB.but(fault=SlowRank(5, 2, from_step=80)))
    edit_lines(tmp_path / "run", "step", lambda line: line["step"] <= 70, rank=5)
    text = report_text("run")
    assert "The records of rank 5 end by step 70" in text and "HEALTHY" not in text and "network" not in text


def test_three_slow_devices_of_four_are_no_heavy_stage():
    job = JOB.but(fault=tuple(SlowRank(rank, 1.5) for rank in (4, 5, 6)))
    _, (finding,) = faults_of(job)
    assert (finding["cause"], finding["ranks"]) == ("slow_rank", [4, 5, 6])


def test_the_end_of_a_short_quick_stretch_is_no_slowdown():
    assert faults_of(JOB.but(fault=SlowCompute(0.7, When(20, 30)))) == ("healthy", [])


def test_new_settings_that_slow_the_job_are_in_the_verdicts_sentence():
    killed = JOB.but(steps=40, state="running")
    write_run("run", killed)
    upgraded = restarted(killed, resume_after=40, versions={"torch": "2.8.0"})
    write_run("run", upgraded.but(fault=SlowCompute(1.5), state="finished"))
    assert "but throughput fell 3" in report_json("run")["verdict_sentence"]


@pytest.mark.parametrize("when", [When(1, every=2), When(share=0.5), When(1, every=10, on=7)], ids=str)
@pytest.mark.parametrize("fault", [SlowCompute(2), SlowRank(5, 2)], ids=["job", "rank"])
def test_slow_steps_that_are_very_frequent_are_no_noise(fault, when):
    job = JOB.but(steps=60, fault=fault.but(when=when))
    _, (finding,) = faults_of(job)
    assert finding["cause"] == fault.cause
    assert_true_gain(finding, job, job.fault)


def test_most_hosts_can_be_slow():
    job = JOB.but(stages=1, dp=8, steps=30, ranks_per_host=2, fault=tuple(map(SlowHost, range(3))))
    _, (finding,) = faults_of(job)
    assert finding["ranks"] == list(range(6))
    assert finding["gain_fraction"] == pytest.approx(true_cost(job), abs=0.03)


def test_a_fault_that_has_eased_says_what_it_costs_now():
    write_run("run", JOB.but(fault=(SlowCompute(1.2, When(30)), SlowCompute(2, When(30, 60)))))
    assert "now costs about 16%" in report_json("run")["verdict_sentence"]


def test_much_waiting_without_a_cause_is_no_all_clear(monkeypatch):
    monkeypatch.setattr("mindspeed_perf.analysis.diagnosis.CAUSES", ())
    write_run("run", JOB.but(steps=20, fault=SlowRank(5, 1.5)))
    assert "goes to waiting for stragglers" in report_json("run")["verdict_sentence"]


def test_one_stall_is_no_jitter():
    job = JOB.but(steps=40, fault=SlowRank(5, 40, when=When(20, 20)))
    verdict, findings = faults_of(job)
    assert verdict == "healthy" and [(each["first_step"], each["last_step"]) for each in findings] == [
        (20, 20)
    ]


def test_a_slowdown_that_ends_after_the_batch_size_changed_has_ended():
    verdict, findings = faults_of(JOB.but(batch_changes=((61, 8),), fault=SlowOptimizer(30, When(31, 90))))
    assert (verdict, [each["last_step"] for each in findings]) == ("healthy", [90])
