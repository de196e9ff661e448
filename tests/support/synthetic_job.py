"""Simulated training jobs, written as run directories, with a fault planted or none.

    job = Job(stages=4, dp=2, fault=SlowRank(rank=5, factor=1.5))
    step_ms = write_run(folder, job)
    cost = 1 - step_times_ms(job.healthy()).sum() / step_ms.sum()

It shares no code with mindspeed_perf.analysis, so that it can judge it.
"""

from tests.support.synthetic.description import (
    DataWait,
    ExpertImbalance,
    GcPause,
    Job,
    MemoryPressure,
    SequenceImbalance,
    SlowLink,
    SlowRank,
    StageImbalance,
)
from tests.support.synthetic.files import write_files
from tests.support.synthetic.simulation import simulate

__all__ = [
    "DataWait",
    "ExpertImbalance",
    "GcPause",
    "Job",
    "MemoryPressure",
    "SequenceImbalance",
    "SlowLink",
    "SlowRank",
    "StageImbalance",
    "step_times_ms",
    "true_cost",
    "write_run",
]


def write_run(folder, job):
    """Adds the job to the folder as one launch, and returns each step's true time in milliseconds."""
    outcome = simulate(job)
    write_files(folder, job, outcome)
    return outcome.step_ms


def step_times_ms(job):
    return simulate(job).step_ms


def true_cost(job):
    """The share of the job's time that mending its fault would save."""
    return float(1 - step_times_ms(job.healthy()).sum() / step_times_ms(job).sum())
