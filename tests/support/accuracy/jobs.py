"""Draws a job from a seed: its layout, its restart, its harmless events and its faults."""

import random
from collections import namedtuple

from tests.support import synthetic_job as synthetic
from tests.support.accuracy.faults import LATEST_STEPS, draw_faults, usual_step_ms
from tests.support.synthetic_job import Job, When

#: `launches` all list every fault, also those that never strike in them. `faults` are the ones to find.
Case = namedtuple("Case", "seed launches faults")
#: `host` is the one replaced. `cured` is the kind of fault that the new flags end.
Restart = namedtuple("Restart", "resume_after redone_steps host cured changes")

_HEALTHY_SHARE, _RESTARTED_SHARE = 0.25, 0.3
_MOST_BACKGROUND_LOSS = 0.015
_NEW_FLAGS = (
    (synthetic.DataWait, {"arguments": {"num_workers": 8}}),
    (synthetic.GcPause, {"arguments": {"manual_gc": True}}),
    (synthetic.SlowGradSync, {"arguments": {"overlap_grad_reduce": True}}),
    (synthetic.MemoryPressure, {"arguments": {"recompute_granularity": "full"}, "backward_ratio": 3.0}),
)


def draw_case(seed):
    rng = random.Random(seed)
    job = _layout(rng, seed)
    restart = _restart(rng, job) if rng.random() < _RESTARTED_SHARE else None
    healthy = rng.random() < _HEALTHY_SHARE
    job = _with_harmless_events(rng, job, healthy)
    faults = [] if healthy else draw_faults(rng, job, restart)
    job = job.but(fault=(*job.faults, *(planted.fault for planted in faults)))
    if not restart:
        return Case(seed, [job], faults)
    killed = job.but(steps=restart.resume_after + restart.redone_steps, state="running")
    resumed = synthetic.restarted(
        killed,
        restart.resume_after,
        downtime_s=rng.uniform(20, 600),
        steps=job.steps - restart.resume_after,
        **restart.changes,
    )
    launches = [
        launch.without(*(planted.fault for planted in faults if number not in planted.launches))
        for number, launch in enumerate((killed, resumed))
    ]
    return Case(seed, launches, faults)


def _layout(rng, seed):
    stages, tp = rng.choice([1, 1, 2, 2, 4, 4, 8]), rng.choice([1, 1, 1, 2, 2, 4])
    most_ranks = max(stages * tp, rng.choice([8, 8, 16, 16, 32]))
    dp = rng.choice([dp for dp in (1, 2, 4, 8, 16) if 2 <= stages * tp * dp <= most_ranks])
    chunks = rng.choice([1, 1, 2]) if stages > 1 else 1
    ep = rng.choice([2, min(dp, 4)]) if dp > 1 and rng.random() < 0.15 else 1
    detailed = ep > 1 or (tp > 1 and rng.random() < 0.4)
    forward_ms = rng.uniform(10, 60)
    # A job with detail steps is played layer by layer, which takes long.
    counts, layers = ((4, 8), 2) if detailed else ((4, 8, 8, 12, 16), rng.choice([4, 8, 12]))
    job = Job(
        stages=stages,
        tp=tp,
        dp=dp,
        ep=ep,
        chunks=chunks,
        overlap_p2p=chunks > 1 and rng.random() < 0.5,
        microbatches=rng.choice([count for count in counts if count % stages == 0]),
        steps=rng.randint(60, 160),
        layers=stages * layers,
        detail_every=10 if detailed else None,
        loss_all_reduce=rng.random() < 0.4,
        tied_embeddings=rng.random() < 0.5,
        ranks_per_host=rng.choice([size for size in (2, 4, 8, 8) if size >= tp]),
        forward_ms=forward_ms,
        transfer_ms=forward_ms * rng.uniform(0.005, 0.025),
        collective_ms=forward_ms * rng.uniform(0.002, 0.008),
        noise=rng.uniform(0.005, 0.05),
        wander=rng.choice([0, 0.02]),
        clock_skew_s=rng.choice([0, 3]),
        drift_ppm=30,
        startup_s=rng.uniform(10, 120),
        host_rss_bytes=8 * 2**30,
        format=1 if not detailed and rng.random() < 0.2 else 2,
        seed=seed,
    )
    step_ms = usual_step_ms(job)
    return job.but(
        grad_sync_ms=step_ms * rng.uniform(0.005, 0.03),
        optimizer_ms=step_ms * rng.uniform(0.005, 0.03),
        warm_up_ms=step_ms * rng.choice([0, 3, 10]),
    )


def _restart(rng, job):
    resume_after = rng.randint(25, job.steps - LATEST_STEPS - 10)
    host, cured, changes = None, None, {}
    kind = rng.choice(["same", "host", "flags"])
    if kind == "host":
        host = rng.randrange(job.world_size) // job.ranks_per_host
        changes = {"host_names": {host: "spare"}}
    elif kind == "flags":
        cured, changes = rng.choice(_NEW_FLAGS)
    return Restart(resume_after, rng.choice([0, rng.randint(1, 20)]), host, cured, changes)


def _with_harmless_events(rng, job, healthy):
    step_ms, events = usual_step_ms(job), []
    if rng.random() < 0.4:
        events.append(_heavy_tailed_noise(rng, job))
    if rng.random() < 0.3:
        every = rng.choice([20, 25, 50])
        events.append(synthetic.Checkpoints(step_ms * every * rng.uniform(0.002, 0.01), every))
    if healthy and rng.random() < 0.2:
        events.append(synthetic.SlowCompute(rng.uniform(0.7, 0.95), When(rng.randint(10, job.steps - 10))))
    if rng.random() < 0.25:
        every = rng.choice([20, 25, 50])
        job = job.but(eval_every=every, eval_ms=step_ms * every * rng.uniform(0.01, 0.08))
    if rng.random() < 0.15:
        counts = [count for count in (4, 8, 16) if count % job.stages == 0 and count != job.microbatches]
        job = job.but(batch_changes=((rng.randint(10, job.steps - 10), rng.choice(counts)),))
    return job.but(fault=tuple(events))


def _heavy_tailed_noise(rng, job):
    """Too little to be a fault."""
    noise = synthetic.Jitter(rng.uniform(0.005, 0.03), rng.choice(["step", "operation"]))
    loss = synthetic.true_cost(job.but(fault=noise))
    return (
        noise if loss < _MOST_BACKGROUND_LOSS else noise.but(size=noise.size * _MOST_BACKGROUND_LOSS / loss)
    )
