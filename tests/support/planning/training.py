"""What a job really takes on the simulated cluster, and the job that a plan's flags make of it."""

from __future__ import annotations

import hashlib
import itertools
import pickle
import shutil
import statistics
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Sequence

from tests.support.simulated_cluster import Cluster, Job
from tests.support.simulated_cluster.launcher import Outcome

from .scenarios import STAGES, Scenario

# The optimizer has its state in the second step, and every overlap is at work in the third.
_STEPS_FOR_PEAK, _STEPS_FOR_TIME = 2, 4
_GIB = 2**30


@dataclass(frozen=True)
class Measured:
    job: Job
    run: Path
    #: "out of memory", or the end of the output of a job that failed otherwise.
    failure: str | None = None
    step_ms: float = 0.0
    #: Allocated, by stage.
    peak_bytes: Sequence[int] = ()
    reserved_bytes: int = 0

    @property
    def sample_ms(self) -> float:
        return self.step_ms / number_of(self.job, "--global-batch-size")


OUT_OF_MEMORY = "out of memory"


def measure(outcome: Outcome) -> Measured:
    job, truths = outcome.job, outcome.truths
    if set(outcome.statuses) != {0}:
        failure = OUT_OF_MEMORY if OUT_OF_MEMORY in outcome.output else outcome.output[-1500:]
        return Measured(job, outcome.run, failure)
    per_stage = job.ranks // number_of(job, STAGES)
    peaks = [truth.peak_allocated_bytes for truth in truths]
    return Measured(
        job,
        outcome.run,
        # The last step lacks what comes between two steps.
        step_ms=statistics.mean(truth.steps[-2].step_ms for truth in truths),
        peak_bytes=[max(peaks[first : first + per_stage]) for first in range(0, job.ranks, per_stage)],
        reserved_bytes=max(truth.peak_reserved_bytes for truth in truths),
    )


def number_of(job: Job, flag: str) -> int:
    """The flag's last value, as Megatron takes it, or 1."""
    words = job.arguments()
    return next((int(value) for word, value in zip(words[-2::-1], words[::-1]) if word == flag), 1)


def with_flags(job: Job, add: Sequence[str], remove: Sequence[str], ranks: int | None = None) -> Job:
    """The launch as its user would edit it, and only as long as it takes to measure."""
    words = job.flags.split()
    assert set(remove) <= set(words), f"the launch lacks some of {remove}"
    owners = itertools.accumulate(words, lambda flag, word: word if word.startswith("--") else flag)
    kept = [word for word, flag in zip(words, owners) if flag not in remove]
    return replace(
        job, flags=" ".join([*kept, *add]), ranks=ranks or job.ranks, steps=_STEPS_FOR_TIME, env={}
    )


class Trainer:
    """Trains a job once: one that `folder` already holds is not trained again."""

    def __init__(self, cluster: Cluster, folder: Path) -> None:
        self._cluster, self._folder = cluster, folder

    def train_base(self, scenario: Scenario) -> Measured:
        job = scenario.job
        if scenario.room is not None:
            reserved_bytes = self.train(replace(job, steps=_STEPS_FOR_PEAK)).reserved_bytes
            job = replace(job, memory_gib=scenario.room * reserved_bytes / _GIB)
        return self.train(job, scenario.earlier_flags)

    def train(self, job: Job, earlier_flags: str | None = None) -> Measured:
        home = self._folder / hashlib.sha256(repr((job, earlier_flags)).encode()).hexdigest()[:12]
        result = home / "measured.pickle"
        if not result.exists():
            shutil.rmtree(home, ignore_errors=True)
            home.mkdir(parents=True)
            for launch in [job] if earlier_flags is None else with_restart(job, earlier_flags):
                with self._cluster.start(launch, home) as running:
                    measured = measure(running.wait())
            result.write_bytes(pickle.dumps(replace(measured, job=job)))
        return pickle.loads(result.read_bytes())


def with_restart(job: Job, earlier_flags: str) -> tuple[Job, Job]:
    """A launch with those flags that saves and stops, and the job that resumes from it."""
    saving = f"{job.flags} --save saved --load saved --save-interval 1000 --ckpt-format torch"
    resuming = replace(job, flags=saving, steps=2 * job.steps)
    stopping = f"{saving} {earlier_flags} --exit-interval {job.steps}"
    return replace(resuming, flags=stopping, start_s=float(int(time.time()) - 600)), resuming
