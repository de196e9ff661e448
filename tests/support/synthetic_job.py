"""Simulated training jobs, written as run directories, with any faults planted, and what each truly costs.

    job = Job(stages=4, dp=2, fault=SlowRank(rank=5, factor=1.5))
    step_ms = write_run(folder, job)
    cost = true_cost(job)

`fault` is one fault or a tuple of them; synthetic/faults.py describes each. Every fault takes a `when`:

    SlowHost(1, 1.5, When(101))                       starts at step 101
    SlowCompute(1.4, When(61, 150))                   and stops after step 150
    HostWork(2000, when=When(10, every=10))           recurs; `on=3` makes it three steps of every ten
    SlowRank(13, 4, when=When(share=0.05))            strikes in 5% of the steps, at random
    SlowGradSync(40, When(50, ramp_steps=100))        drifts in

    true_cost(job, fault, first_step=61, last_step=150)   what removing that fault alone saves there
    latest_loss(job, steps=20)                            what all faults cost in the latest steps

Some events are no faults: `Job(eval_every=20, eval_ms=900)`, and `Job(batch_changes=((51, 16),))` for 16
microbatches from step 51. A `Job` is one launch. A restart is a second one in the same folder:

    killed = job.but(steps=100, state="running")
    write_run(folder, killed)
    write_run(folder, restarted(killed, resume_after=80, fault=None, host_names={1: "spare"}))

It shares no code with mindspeed_perf.analysis, so that it can judge it.
"""

import time

from tests.support.synthetic.description import Job
from tests.support.synthetic.faults import (
    Checkpoints,
    DataWait,
    ExpertImbalance,
    GcPause,
    HostWork,
    Jitter,
    MemoryLeak,
    MemoryPressure,
    SequenceImbalance,
    SlowCompute,
    SlowGradSync,
    SlowHost,
    SlowLink,
    SlowOptimizer,
    SlowRank,
    SlowTransfers,
    StageImbalance,
    When,
)
from tests.support.synthetic.files import write_files
from tests.support.synthetic.simulation import simulate

__all__ = [
    "Checkpoints",
    "DataWait",
    "ExpertImbalance",
    "GcPause",
    "HostWork",
    "Jitter",
    "Job",
    "MemoryLeak",
    "MemoryPressure",
    "SequenceImbalance",
    "SlowCompute",
    "SlowGradSync",
    "SlowHost",
    "SlowLink",
    "SlowOptimizer",
    "SlowRank",
    "SlowTransfers",
    "StageImbalance",
    "When",
    "latest_loss",
    "restarted",
    "step_times_ms",
    "true_cost",
    "wall_times_ms",
    "write_run",
]


def write_run(folder, job):
    """Adds the job to the folder as one launch, and returns each step's true time in milliseconds."""
    outcome = simulate(job)
    write_files(folder, job, outcome)
    return outcome.step_ms


def restarted(job, resume_after=None, downtime_s=60.0, **changes):
    """The launch after `job`, with those changes. It resumes after that step, or else after the last one."""
    start_s = job.start_s + wall_times_ms(job).sum() / 1e3 + downtime_s + (job.startup_s or 0)
    following = {
        "first_step": (job.last_step if resume_after is None else resume_after) + 1,
        "start_s": float(start_s),
        "launch": time.strftime("%Y%m%d-%H%M%S.000-0000", time.gmtime(start_s)),
        "seed": job.seed + 2**20,
        "state": "finished",
    }
    return job.but(**{**following, **changes})


def step_times_ms(job):
    return simulate(job).step_ms


def wall_times_ms(job):
    """Each step with the evaluation and the checkpoint that follow it."""
    return simulate(job).wall_ms


def true_cost(job, fault=None, first_step=1, last_step=None):
    """The share of the time in those steps that removing the fault alone would save; None means all."""
    steps = (job.step_numbers >= first_step) & (job.step_numbers <= (last_step or job.last_step))
    fixed = job.without(fault) if fault else job.healthy()
    return float(1 - wall_times_ms(fixed)[steps].sum() / wall_times_ms(job)[steps].sum())


def latest_loss(job, steps=20):
    """The share of the time in the job's latest steps that its faults cost."""
    return true_cost(job, first_step=job.last_step - steps + 1)
