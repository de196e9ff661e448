"""Draws a job's faults, each with the names and the ranks that a right finding may give it."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from tests.support import synthetic_job as synthetic
from tests.support.synthetic_job import When

#: A fault that has ended did so before these, and one that continues strikes in them.
LATEST_STEPS = 20
_LEAST_STEPS = 12
_STEADY = ("throughout", "throughout", "throughout", "starts", "starts", "ends", "ends", "drifts")
_ANY = (*_STEADY, "recurs", "at random")
_MEMORY_FAULTS = {synthetic.MemoryLeak, synthetic.MemoryPressure}


@dataclass(frozen=True)
class Planted:
    fault: object
    timing: str = "throughout"
    #: A finding must name all of `culprits`, one of `some_of`, and none outside `within`, where given.
    culprits: frozenset = frozenset()
    some_of: frozenset = frozenset()
    within: frozenset = frozenset()
    #: Causes that describe the same data as well as the fault's own does.
    other_names: tuple[str, ...] = ()
    launches: tuple[int, ...] = (0, 1)

    @property
    def continues(self):
        return self.timing not in ("ends", "cured")


def usual_step_ms(job):
    return (1 + job.backward_ratio) * job.forward_ms * (job.microbatches + (job.stages - 1) / job.chunks)


def draw_faults(rng, job, restart):
    count, drawn = rng.choice([1, 1, 2, 2, 3]), []
    while len(drawn) < count:
        planted = rng.choice(_KINDS)(_Draw(rng, job, restart))
        if planted and not any(_clash(planted, other) for other in drawn):
            drawn.append(_over_the_restart(rng, job, restart, planted))
    return drawn


def _clash(one, other):
    """Only faults in different places may be of one kind: nobody could tell the others apart."""
    kinds = {type(one.fault), type(other.fault)}
    if one.fault.cause == other.fault.cause and one.culprits and other.culprits:
        return bool(one.culprits & other.culprits)
    return len(kinds) == 1 or kinds == _MEMORY_FAULTS


def _over_the_restart(rng, job, restart, planted):
    """A new host or flag ends its fault, and a spare host may be the slow one."""
    if not restart or planted.timing != "throughout":
        return planted
    hosts = {rank // job.ranks_per_host for rank in planted.culprits}
    replaced = planted.fault.cause == "slow_rank" and hosts == {restart.host}
    if replaced and rng.random() < 0.25:
        return dataclasses.replace(planted, launches=(1,))
    if replaced or type(planted.fault) is restart.cured:
        return dataclasses.replace(planted, launches=(0,), timing="cured")
    return planted


class _Draw:
    def __init__(self, rng, job, restart):
        self.rng, self.job, self.restart = rng, job, restart
        self.step_ms = usual_step_ms(job)
        self.rank = rng.randrange(job.world_size)
        if restart and restart.host is not None and rng.random() < 0.7:
            self.rank = self.rank % job.ranks_per_host + restart.host * job.ranks_per_host
        #: About how much longer a step with the fault takes.
        self.excess = rng.uniform(0.06, 0.7)

    def time(self, timings=_ANY, needs_a_before=False):
        """A fault that strikes all ranks alike shows only against earlier steps with the same settings."""
        rng, steps = self.rng, self.job.steps
        while True:
            self.timing = rng.choice(timings)
            earliest = 1 + _LEAST_STEPS
            if needs_a_before and self.restart and self.restart.changes:
                earliest += self.restart.resume_after
            first = rng.randint(earliest, steps - _LEAST_STEPS)
            if self.timing == "throughout" and not needs_a_before:
                return When()
            if self.timing == "starts":
                return When(first)
            if self.timing == "drifts" and first <= steps - 30:
                return When(first, ramp_steps=rng.randint(20, steps - first))
            first = rng.choice([first, earliest if needs_a_before else 1])
            if self.timing == "ends" and first + _LEAST_STEPS <= steps - LATEST_STEPS:
                return When(first, rng.randint(first + _LEAST_STEPS, steps - LATEST_STEPS))
            if self.timing in ("recurs", "at random") and (when := self._now_and_then(first)):
                return when

    def _now_and_then(self, first):
        rng, job, every = self.rng, self.job, self.rng.randint(4, LATEST_STEPS)
        if self.timing == "recurs":
            when = When(first, every=every, on=rng.choice([1, rng.randint(1, every // 2)]))
        else:
            when = When(first, share=rng.uniform(0.05, 0.5))
        # Which steps it strikes in differs between launches, so it is checked in the last.
        last = synthetic.restarted(job.but(steps=1), 0, steps=job.steps) if self.restart else job
        strikes = when.strength(job.step_numbers, last.seed)
        if np.sum(np.diff(strikes, prepend=0) > 0) < 3 or not strikes[-LATEST_STEPS:].any():
            return None
        self.excess *= min(5, 0.7 / strikes[first - 1 :].mean())
        return when

    def planted(self, fault, other_names=(), **places):
        places = {key: frozenset(ranks) for key, ranks in places.items()}
        return Planted(fault, self.timing, other_names=tuple(other_names), **places)

    def stage_ranks(self, stage):
        first = self.job.rank_at(stage)
        return set(range(first, first + self.job.dp * self.job.tp))

    def coupled(self, ranks):
        """With the ranks that wait for them inside every layer."""
        size = self.job.tp * self.job.ep
        return {rank - rank % size + offset for rank in ranks for offset in range(size)}

    def shift_name(self):
        return [] if self.timing == "throughout" else ["job_slowdown"]


def _slow_ranks(draw, make, ranks):
    job, coupled = draw.job, draw.coupled(ranks)
    seen = ranks if job.detail_every else coupled
    everyone = len(seen) == job.world_size
    when = draw.time(needs_a_before=everyone)
    names = ["job_slowdown"] if everyone else []
    if when.first_step == 1 and draw.timing in ("throughout", "ends"):
        names += ["stage_imbalance"] * (
            job.stages > 1 and seen in (draw.stage_ranks(0), draw.stage_ranks(-1))
        )
    return draw.planted(make(1 + draw.excess, when=when), names, culprits=ranks, within=coupled)


def _slow_rank(draw):
    return _slow_ranks(
        draw, lambda factor, when: synthetic.SlowRank(draw.rank, factor, when=when), {draw.rank}
    )


def _slow_host(draw):
    size = draw.job.ranks_per_host
    host = draw.rank // size
    ranks = set(range(host * size, min((host + 1) * size, draw.job.world_size)))
    return _slow_ranks(draw, lambda factor, when: synthetic.SlowHost(host, factor, when), ranks)


def _stage_imbalance(draw):
    job = draw.job
    if job.stages == 1:
        return None
    stage, draw.timing = draw.rng.choice([0, -1, -1]), "throughout"
    ranks = draw.stage_ranks(stage)
    # One device, or all of one host, that was always slow leaves the same data.
    one_suspect = len(ranks) == job.ranks_per_host or len(ranks) == (1 if job.detail_every else job.tp)
    fault = synthetic.StageImbalance(stage, 1.1 + draw.excess)
    return draw.planted(fault, ["slow_rank"] * one_suspect, some_of=ranks)


def _sequence_imbalance(draw):
    if draw.job.stages * draw.job.dp == 1:
        return None
    return draw.planted(synthetic.SequenceImbalance(draw.rng.uniform(0.15, 0.6), draw.time(_STEADY)))


def _jitter(draw):
    if draw.job.stages * draw.job.dp == 1:
        return None
    per = draw.rng.choice(["step", "operation"])
    return draw.planted(synthetic.Jitter(draw.rng.uniform(0.04, 0.25), per, draw.time(_STEADY)))


def _expert_imbalance(draw):
    job = draw.job
    if job.ep == 1:
        return None
    busy = draw.rng.randrange(job.ep)
    fault = synthetic.ExpertImbalance(busy, draw.rng.uniform(1.25, 1.9), when=draw.time(_STEADY))
    return draw.planted(fault, some_of=(r for r in range(job.world_size) if r // job.tp % job.ep == busy))


def _data_wait(draw):
    job, when = draw.job, draw.time()
    wait_ms = draw.excess * draw.step_ms / job.microbatches
    if draw.rng.random() < 0.5:
        return draw.planted(synthetic.DataWait(None, wait_ms, when))
    reader = job.rank_at(draw.rng.choice([0, -1]), draw.rng.randrange(job.dp))
    fault = synthetic.DataWait((reader,), wait_ms, when)
    return draw.planted(fault, culprits=[reader], within=range(reader, reader + job.tp))


def _gc_pause(draw):
    when, every = draw.time(_STEADY), draw.rng.uniform(0.5, 2) * draw.job.world_size
    return draw.planted(synthetic.GcPause(draw.excess * draw.step_ms, every, when))


def _memory_pressure(draw):
    job, when = draw.job, draw.time(_STEADY)
    stage, share = draw.rng.randrange(job.stages), draw.rng.uniform(0.2, 0.8)
    cleaning_ms = draw.excess * draw.step_ms / (job.microbatches * job.chunks * share)
    fault = synthetic.MemoryPressure(stage, cleaning_ms, share, when)
    return draw.planted(fault, some_of=draw.stage_ranks(stage))


def _transfer_factor(draw):
    return 1 + draw.excess * 3 * draw.job.forward_ms / (draw.job.chunks * draw.job.transfer_ms)


def _slow_link(draw):
    job = draw.job
    sizes = {"pp": job.stages, "dp": job.dp, **({"tp": job.tp, "ep": job.ep} if job.detail_every else {})}
    groups = [group for group, size in sizes.items() if size > 1]
    if not groups:
        return None
    group = draw.rng.choice(groups)
    # Only detail steps show the inside of a layer, and they could miss a fault that comes and goes.
    when = draw.time(_ANY if group in ("pp", "dp") else _STEADY)
    rank = draw.rank % job.rank_at(-1) if group == "pp" else draw.rank
    if group == "pp":
        factor = _transfer_factor(draw)
    elif group == "dp":
        factor = 1 + draw.excess * draw.step_ms / job.grad_sync_ms
    else:
        factor = 1 + draw.excess * 3 * job.forward_ms / (8 * job.collective_ms)
    alone = job.world_size == (2 if group == "pp" else sizes[group])
    names = ["exposed_communication", *draw.shift_name()] if alone else []
    return draw.planted(synthetic.SlowLink(rank, factor, group, when=when), names, culprits=[rank])


def _slow_grad_sync(draw):
    if draw.job.dp == 1:
        return None
    when = draw.time()
    fault = synthetic.SlowGradSync(1 + draw.excess * draw.step_ms / draw.job.grad_sync_ms, when)
    return draw.planted(fault, draw.shift_name() + ["slow_link"] * (draw.job.world_size == draw.job.dp))


def _slow_transfers(draw):
    if draw.job.stages == 1:
        return None
    when = draw.time()
    fault = synthetic.SlowTransfers(_transfer_factor(draw), when)
    return draw.planted(fault, draw.shift_name() + ["slow_link"] * (draw.job.world_size == 2))


def _slow_compute(draw):
    when = draw.time(needs_a_before=True)
    return draw.planted(synthetic.SlowCompute(1 + draw.excess, when))


def _slow_optimizer(draw):
    when = draw.time(needs_a_before=True)
    return draw.planted(synthetic.SlowOptimizer(1 + draw.excess * draw.step_ms / draw.job.optimizer_ms, when))


def _host_work(draw):
    when, ranks = draw.time(), draw.rng.choice([None, (draw.rank,)])
    fault = synthetic.HostWork(draw.excess * draw.step_ms, ranks, draw.rng.choice([None, "upload"]), when)
    return draw.planted(fault, culprits=ranks or (), within=ranks or ())


def _checkpoints(draw):
    when, every = draw.time(("throughout", "throughout", "starts")), draw.rng.choice([5, 10, 10, 20])
    if draw.job.steps - when.first_step < 2 * every:
        return None
    return draw.planted(synthetic.Checkpoints(draw.excess * draw.step_ms * every, every, when))


def _memory_leak(draw):
    """It takes 10 to 30 GiB by the end of the job, which fills no device."""
    job, when = draw.job, draw.time(("throughout", "starts"))
    memory = draw.rng.choice(["device", "host"]) if job.format > 1 else "device"
    rate = draw.rng.uniform(10, 30) * 2**30 / (job.steps - when.first_step + 1)
    ranks = draw.rng.choice([None, (draw.rank,)])
    return draw.planted(synthetic.MemoryLeak(rate, memory, ranks, when), culprits=ranks or ())


_KINDS = (
    *[_slow_rank] * 3,
    *[_slow_host, _slow_link, _host_work] * 2,
    *[_expert_imbalance] * 4,  # Few jobs have experts.
    *(_stage_imbalance, _sequence_imbalance, _jitter, _data_wait, _gc_pause, _memory_pressure),
    *(_slow_grad_sync, _slow_transfers, _slow_compute, _slow_optimizer, _checkpoints, _memory_leak),
)
