"""Seeded simulated jobs, each with one planted cause or none. The generator is independent of the replay."""

import random
import shutil

import pytest

from mindspeed_perf.analysis.diagnosis import diagnose
from mindspeed_perf.report.findings import diagnosis_json
from tests.support import synthetic_job as synthetic
from tests.support.runs import load_run

FAULTY_JOBS, HEALTHY_JOBS = 168, 60
LEAST_COST = 0.05


def random_job(rng, seed):
    stages = rng.choice([1, 2, 2, 4, 4, 8])
    tp = rng.choice([1, 1, 2, 4])
    chunks = rng.choice([1, 1, 2]) if stages > 1 else 1
    return synthetic.Job(
        stages=stages,
        tp=tp,
        dp=rng.choice([dp for dp in (1, 2, 4, 8) if stages * tp * dp <= 64]),
        chunks=chunks,
        overlap_p2p=chunks > 1 and rng.random() < 0.5,
        microbatches=max(stages, 2) * rng.choice([1, 2, 3]),
        steps=rng.randint(14, 28),
        loss_all_reduce=rng.random() < 0.5,
        tied_embeddings=rng.random() < 0.5,
        forward_ms=rng.uniform(10, 60),
        noise=rng.uniform(0.005, 0.05),
        wander=rng.choice([0, 0.02]),
        clock_skew_s=rng.choice([0, 3]),
        drift_ppm=30,
        seed=seed,
    )


def random_fault(rng, cause, job):
    """A fault and a test of the place that the finding names; None if the job has no room for it."""
    rank, stage = rng.randrange(job.world_size), rng.randrange(job.stages)
    if cause == "slow_rank" and job.dp > 1:
        fault = synthetic.SlowRank(rank, rng.uniform(1.08, 2), rng.choice([1, 1, job.steps // 2]))
        return fault, lambda found: rank in found["ranks"] and len(found["ranks"]) <= job.tp
    if cause == "stage_imbalance" and job.stages > 1:
        stage = stage if job.dp > 1 else job.stages - 1
        return synthetic.StageImbalance(stage, rng.uniform(1.08, 1.9)), lambda found: found["stage"] == stage
    if cause == "sequence_imbalance" and job.stages * job.dp > 1:
        return synthetic.SequenceImbalance(rng.uniform(0.1, 0.6)), bool
    if cause == "data_wait":
        reader = job.rank_at(rng.choice([0, -1]), rng.randrange(job.dp))
        fault = synthetic.DataWait(rng.choice([None, (reader,)]), job.forward_ms * rng.uniform(0.1, 1.5))
        return (
            fault,
            lambda found: reader in found["ranks"] and (fault.ranks is None or len(found["ranks"]) == 1),
        )
    if cause == "gc_pause":
        return synthetic.GcPause(rng.uniform(40, 400), rng.uniform(2, 30)), bool
    if cause == "slow_link" and job.stages > 2:
        group = rng.choice(["pp", "dp"]) if job.dp > 1 else "pp"
        rank = rng.randrange(job.rank_at(-1))
        return synthetic.SlowLink(rank, rng.uniform(5, 80), group), lambda found: rank in found["ranks"]
    if cause == "memory_pressure":
        fault = synthetic.MemoryPressure(stage, job.forward_ms * rng.uniform(0.3, 2), rng.uniform(0.2, 0.8))
        return fault, lambda found: found["stage"] == stage
    return None


def faulty_job(seed):
    causes = "slow_rank stage_imbalance sequence_imbalance data_wait gc_pause slow_link memory_pressure"
    cause, rng = causes.split()[seed % 7], random.Random(seed)
    while True:
        job = random_job(rng, seed)
        planted = random_fault(rng, cause, job)
        if planted and synthetic.true_cost(job.but(fault=planted[0])) >= LEAST_COST:
            return job.but(fault=planted[0]), planted[1]


def report_of(job, folder):
    synthetic.write_run(folder, job)
    run = load_run([folder])
    report = diagnosis_json(diagnose(run, run.rows()))
    shutil.rmtree(folder)
    return report


@pytest.mark.slow
def test_the_first_finding_is_right_in_95_percent(tmp_path):
    wrong = []
    for seed in range(FAULTY_JOBS):
        job, is_the_place = faulty_job(seed)
        first = next(iter(report_of(job, tmp_path / "run")["findings"]), None)
        if not (first and first["cause"] == job.fault.cause and is_the_place(first)):
            wrong.append((seed, job.fault, first))
    print(f"{FAULTY_JOBS - len(wrong)} of {FAULTY_JOBS} right")
    assert len(wrong) <= 0.05 * FAULTY_JOBS, wrong


@pytest.mark.slow
def test_at_most_2_percent_of_healthy_jobs_are_accused(tmp_path):
    accused = []
    for seed in range(1000, 1000 + HEALTHY_JOBS):
        report = report_of(random_job(random.Random(seed), seed), tmp_path / "run")
        assert report["estimates_reliable"], seed
        if faults := [finding for finding in report["findings"] if finding["cause"] != "bubble"]:
            accused.append((seed, faults))
    print(f"{len(accused)} of {HEALTHY_JOBS} accused")
    assert len(accused) <= 0.02 * HEALTHY_JOBS, accused
