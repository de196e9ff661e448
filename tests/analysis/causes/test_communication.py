"""Slow links on the time axis, and communication that is exposed on all ranks, on simulated jobs."""

import pytest

from tests.support.runs import report_json
from tests.support.synthetic_job import (
    ExpertImbalance,
    Job,
    SlowGradSync,
    SlowLink,
    SlowTransfers,
    When,
    step_times_ms,
    true_cost,
    write_run,
)

JOB = Job(stages=4, dp=2, microbatches=4, steps=48, noise=0.04, wander=0.02)
SHORT = JOB.but(steps=10)
IN_GROUPS = JOB.but(stages=1, detail_every=8)
WITH_ENGINE = {"sequence_parallel": True, "transformer_impl": "transformer_engine", "tp_comm_overlap": False}
TIMINGS = {
    "starts": (When(21), 21, None),
    "stops": (When(13, 34), 13, 34),
    "recurs": (When(8, every=16, on=5), 8, None),
}


@pytest.fixture
def faults_of(tmp_path_factory):
    def faults(job):
        folder = tmp_path_factory.mktemp("run")
        write_run(folder, job)
        return [one for one in report_json(folder)["findings"] if one["cause"] != "bubble"]

    return faults


def has_true_gain(finding, job, fault=None):
    cost = true_cost(job, fault, finding["first_step"], finding["last_step"])
    return finding["gain_fraction"] == pytest.approx(cost, abs=0.025)


@pytest.mark.slow
@pytest.mark.parametrize("timing", TIMINGS)
@pytest.mark.parametrize(
    ("job", "fault", "ranks"),
    [
        (JOB, SlowLink(2, 60), [2, 4]),
        (JOB, SlowLink(0, 20, "dp"), [0, 1]),
        (JOB.but(stages=2, dp=1), SlowLink(0, 60), [0, 1]),
        (IN_GROUPS.but(tp=2), SlowLink(0, 14, "tp"), [0, 1]),
        (IN_GROUPS.but(ep=2), ExpertImbalance(load=1.8), [0]),
    ],
    ids=["PP", "DP", "the only pair", "TP", "experts"],
)
def test_a_fault_gets_its_own_steps_and_its_gain_in_them(faults_of, job, fault, ranks, timing):
    when, *steps = TIMINGS[timing]
    job = job.but(fault=fault.but(when=when))
    (found,) = faults_of(job)
    assert (found["cause"], found["ranks"]) == (fault.cause, ranks)
    assert [found["first_step"], found["last_step"]] == steps and has_true_gain(found, job)


def test_a_link_that_decays_is_a_drift(faults_of):
    job = JOB.but(fault=SlowLink(2, 80, when=When(10, ramp_steps=38)))
    (found,) = faults_of(job)
    assert (found["ranks"], found["pattern"]) == ([2, 4], "drift") and has_true_gain(found, job)


def test_links_that_are_slow_at_different_times_are_two_findings(faults_of):
    job = JOB.but(fault=(SlowLink(0, 60, when=When(8, 24)), SlowLink(3, 60, when=When(30))))
    assert [(one["ranks"], one["last_step"]) for one in faults_of(job)] == [([3, 5], None), ([0, 2], 24)]


def test_a_host_whose_every_link_is_slow_is_named_once(faults_of):
    job = SHORT.but(
        ranks_per_host=2, fault=(*(SlowLink(rank, 30) for rank in range(4)), SlowLink(2, 30, "dp"))
    )
    (found,) = faults_of(job)
    assert (found["cause"], found["hosts"]) == ("slow_link", ["node-001"]) and has_true_gain(found, job)


@pytest.mark.parametrize(
    "fault", [SlowLink(0, 30, "dp"), SlowGradSync(), SlowTransfers()], ids=lambda f: f.cause
)
def test_without_spans_the_step_sums_give_a_finding_without_a_gain(faults_of, fault):
    (found,) = faults_of(SHORT.but(fault=fault, steps_with_spans=0, noise=0.02, wander=0))
    assert (found["cause"], found["gain_fraction"]) == (fault.cause, None)


def test_the_only_link_of_a_job_is_exposed_communication_if_it_was_always_slow(faults_of):
    job = Job(stages=2, fault=SlowLink(0, 60))
    (found,) = faults_of(job)
    assert (found["cause"], found["ranks"], found["flags"]) == ("exposed_communication", [0, 1], None)
    assert has_true_gain(found, job)


def test_a_gradient_sync_gets_its_flag_as_the_fix_only_if_one_backward_can_hide_it(faults_of):
    job = Job(stages=1, dp=4, steps=10, fault=SlowGradSync(50))
    (found,) = faults_of(job)
    assert found["cause"] == "exposed_communication" and has_true_gain(found, job)
    assert found["figures"]["exposed_fraction"] == pytest.approx(0.45, abs=0.01)
    one_backward = job.forward_ms * job.backward_ratio / step_times_ms(job).mean()
    # The last bucket is ready only when that backward ends.
    assert 0.8 * one_backward < found["figures"]["hidden_fraction"] <= one_backward
    assert found["flags"] == ["--overlap-grad-reduce"] and "hide part of them" in found["advice"]

    (found,) = faults_of(job.but(microbatches=2, fault=SlowGradSync(4)))
    assert found["flags"] == ["--overlap-grad-reduce"]
    (found,) = faults_of(job.but(arguments={"overlap_grad_reduce": True}))
    assert "--overlap" not in found["advice"]


@pytest.mark.slow
def test_overlapping_the_pipelines_transfers_gains_about_what_was_estimated(faults_of):
    job = SHORT.but(chunks=2, microbatches=24, transfer_ms=6)
    (found,) = faults_of(job)
    gain = 1 - step_times_ms(job.but(overlap_p2p=True)).sum() / step_times_ms(job).sum()
    assert found["remove_flags"] == ["--no-overlap-p2p-communication"]
    assert found["gain_fraction"] == pytest.approx(gain, abs=0.03)


@pytest.mark.parametrize("changes", [{"grad_sync_ms": 35}, {"transfer_ms": 3}], ids=str)
def test_ordinary_communication_is_no_fault(faults_of, changes):
    assert faults_of(SHORT.but(**changes)) == []


def test_usual_tp_communication_is_named_only_where_a_flag_would_hide_it(faults_of):
    job = IN_GROUPS.but(tp=2, steps=10, collective_ms=0.7)
    assert faults_of(job) == []
    (found,) = faults_of(job.but(arguments=WITH_ENGINE))
    gain = 1 - step_times_ms(job.but(collective_ms=0)).sum() / step_times_ms(job).sum()
    assert found["flags"] == ["--tp-comm-overlap"] and found["gain_fraction"] == pytest.approx(
        gain, abs=0.025
    )


def test_what_a_slow_link_explains_is_not_counted_again(faults_of):
    link = SlowLink(0, 4, "dp")
    job = SHORT.but(fault=(SlowGradSync(20), link))
    found = {one["cause"]: one for one in faults_of(job)}
    assert has_true_gain(found["slow_link"], job, link)
    assert (
        found["exposed_communication"]["figures"]["exposed_fraction"] < 160 / step_times_ms(job).mean() + 0.03
    )
