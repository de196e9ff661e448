"""The faults that can be planted in a simulated job, and when they are at work."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

_STRIKES = 100


@dataclass(frozen=True)
class When:
    """In Megatron's step numbers, which go on over restarts. The fields combine."""

    first_step: int = 1
    last_step: float = math.inf
    #: At work in the first `on` of every so many steps, counted from `first_step`.
    every: int = 1
    on: int = 1
    #: At work in this share of the steps, at random. Faults with equal timing strike together.
    share: float = 1.0
    #: It grows evenly, and reaches its full size after so many steps.
    ramp_steps: int = 1

    def strength(self, steps, seed):
        since = steps - self.first_step
        at_work = (since >= 0) & (steps <= self.last_step) & (since % self.every < self.on)
        if self.share < 1:
            chance = np.random.default_rng([seed, _STRIKES, self.first_step, round(self.share * 1e6)])
            at_work &= chance.random(steps.max() + 1)[steps] < self.share
        return at_work * np.clip((since + 1) / self.ramp_steps, 0, 1)


ALWAYS, NEVER = When(), When(last_step=0)


class Fault:
    # Some faults have these as fields: a short way to write the commonest timing.
    from_step, last_step = 1, math.inf

    def strength(self, job):
        """From 0 to 1, as steps by 1 by 1."""
        steps = job.step_numbers.reshape(-1, 1, 1)
        return self.when.strength(steps, job.seed) * ((steps >= self.from_step) & (steps <= self.last_step))

    def slowdown(self, job, where=True):
        """For a fault with a `factor`: what it multiplies times by."""
        return 1 + (self.factor - 1) * self.strength(job) * where

    def but(self, **changes):
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True)
class SlowRank(Fault):
    cause = "slow_rank"
    rank: int = 0
    factor: float = 1.5
    from_step: int = 1
    last_step: float = math.inf
    only_experts: bool = False
    when: When = ALWAYS


@dataclass(frozen=True)
class ExpertImbalance(Fault):
    """That rank of each EP group gets `load` times the mean of tokens; if it grows, only in the last step."""

    cause = "expert_imbalance"
    ep_rank: int = 0
    load: float = 1.6
    layers: tuple[int, ...] | None = None
    grows: bool = False
    when: When = ALWAYS


@dataclass(frozen=True)
class StageImbalance(Fault):
    """The stage has work that is not in its layers, as the output layer is, and so cannot be moved."""

    cause = "stage_imbalance"
    stage: int = -1
    factor: float = 1.5
    when: When = ALWAYS


@dataclass(frozen=True)
class SequenceImbalance(Fault):
    """Microbatches hold as many tokens and cost the same on average, but vary by this log-normal sigma."""

    cause = "sequence_imbalance"
    spread: float = 0.4
    when: When = ALWAYS


@dataclass(frozen=True)
class DataWait(Fault):
    """At each read. Only TP rank 0 of the first and last stage reads; None means all that do."""

    cause = "data_wait"
    ranks: tuple[int, ...] | None = None
    wait_ms: float = 20.0
    when: When = ALWAYS


@dataclass(frozen=True)
class GcPause(Fault):
    """Each rank pauses at random moments, on average once in `every_steps`."""

    cause = "gc_pause"
    pause_ms: float = 150.0
    every_steps: float = 8.0
    when: When = ALWAYS


@dataclass(frozen=True)
class SlowLink(Fault):
    """Between the rank and its next stage, both ways; or in the rank's "dp", "tp" or "ep" group."""

    cause = "slow_link"
    rank: int = 0
    factor: float = 20.0
    group: str = "pp"
    from_step: int = 1
    when: When = ALWAYS


@dataclass(frozen=True)
class MemoryPressure(Fault):
    """The stage is nearly full. In that `share` of its forwards the allocator retries and we clean."""

    cause = "memory_pressure"
    stage: int = 0
    cleaning_ms: float = 30.0
    share: float = 0.5
    when: When = ALWAYS


@dataclass(frozen=True)
class SlowHost(Fault):
    """Every rank of the host computes slower. Hosts are numbered from 0."""

    cause = "slow_rank"
    host: int = 0
    factor: float = 1.5
    when: When = ALWAYS


@dataclass(frozen=True)
class SlowCompute(Fault):
    """Every forward and backward of every rank. A factor below 1 is a speed-up."""

    cause = "job_slowdown"
    factor: float = 1.4
    when: When = ALWAYS


@dataclass(frozen=True)
class SlowOptimizer(Fault):
    cause = "job_slowdown"
    factor: float = 20.0
    when: When = ALWAYS


@dataclass(frozen=True)
class SlowGradSync(Fault):
    """In every DP group. If it begins in the middle of a job, `job_slowdown` is as right a name."""

    cause = "exposed_communication"
    factor: float = 40.0
    when: When = ALWAYS


@dataclass(frozen=True)
class SlowTransfers(Fault):
    """Between all stages. If it begins in the middle of a job, `job_slowdown` is as right a name."""

    cause = "exposed_communication"
    factor: float = 40.0
    when: When = ALWAYS


@dataclass(frozen=True)
class HostWork(Fault):
    """After the optimizer, as logging is. None means all ranks. The others wait in the next step."""

    cause = "host_work"
    ms: float = 200.0
    ranks: tuple[int, ...] | None = None
    #: The name of the user's timer around it.
    timer: str | None = None
    when: When = ALWAYS


@dataclass(frozen=True)
class Checkpoints(Fault):
    """All ranks save together, after each step whose number `every_steps` divides."""

    cause = "checkpoint"
    ms: float = 3000.0
    every_steps: int = 10
    when: When = ALWAYS


@dataclass(frozen=True)
class Jitter(Fault):
    """Any rank's compute is late by `size` times a heavy-tailed draw, for each "step" or "operation".

    The draw is the positive half of Student's t with three degrees of freedom. So the median stays.
    """

    cause = "jitter"
    size: float = 0.1
    per: str = "step"
    when: When = ALWAYS


@dataclass(frozen=True)
class MemoryLeak(Fault):
    """In "device" or "host" memory; None means all ranks. It costs no time, and the job does not die."""

    cause = "memory_leak"
    bytes_per_step: float = 2**28
    memory: str = "device"
    ranks: tuple[int, ...] | None = None
    when: When = ALWAYS
