"""Short seeded jobs with one lasting fault, of the kinds that an exported trace can show."""

import random

from tests.support import synthetic_job as synthetic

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
    """None if the job has no room for it."""
    rank, stage = rng.randrange(job.world_size), rng.randrange(job.stages)
    if cause == "slow_rank" and job.dp > 1:
        return synthetic.SlowRank(rank, rng.uniform(1.08, 2), rng.choice([1, 1, job.steps // 2]))
    if cause == "stage_imbalance" and job.stages > 1:
        return synthetic.StageImbalance(stage if job.dp > 1 else job.stages - 1, rng.uniform(1.08, 1.9))
    if cause == "sequence_imbalance" and job.stages * job.dp > 1:
        return synthetic.SequenceImbalance(rng.uniform(0.1, 0.6))
    if cause == "data_wait":
        reader = job.rank_at(rng.choice([0, -1]), rng.randrange(job.dp))
        return synthetic.DataWait(rng.choice([None, (reader,)]), job.forward_ms * rng.uniform(0.1, 1.5))
    if cause == "gc_pause":
        return synthetic.GcPause(rng.uniform(40, 400), rng.uniform(2, 30))
    if cause == "slow_link" and job.stages > 2:
        group = rng.choice(["pp", "dp"]) if job.dp > 1 else "pp"
        return synthetic.SlowLink(rng.randrange(job.rank_at(-1)), rng.uniform(5, 80), group)
    if cause == "memory_pressure":
        return synthetic.MemoryPressure(stage, job.forward_ms * rng.uniform(0.3, 2), rng.uniform(0.2, 0.8))
    return None


def faulty_job(seed):
    causes = "slow_rank stage_imbalance sequence_imbalance data_wait gc_pause slow_link memory_pressure"
    cause, rng = causes.split()[seed % 7], random.Random(seed)
    while True:
        job = random_job(rng, seed)
        fault = random_fault(rng, cause, job)
        if fault and synthetic.true_cost(job.but(fault=fault)) >= LEAST_COST:
            return job.but(fault=fault)
