"""How long each piece of a stage's work takes, as arrays of steps by DP ranks by TP ranks."""

import numpy as np

from tests.support.synthetic import description as faults

_HICCUP_CHANCE, _HICCUP_SIZE = 0.003, 0.3
_SMALL_COLLECTIONS_PER_STEP = 0.1
_WANDER_MEMORY = 0.8
# Faults draw from streams of their own, so that the healthy twin meets the same noise.
_NOISE, _FAULT, _WANDER, _SEQUENCES = range(4)


class Costs:
    def __init__(self, job, stage):
        self.job, self.stage = job, stage
        self.shape = (job.steps, job.dp, job.tp)
        self._noise = np.random.default_rng([job.seed, _NOISE, stage])
        self._chance = np.random.default_rng([job.seed, _FAULT, stage])
        self.ranks = job.rank_at(stage) + np.arange(job.dp * job.tp).reshape(1, job.dp, job.tp)
        self._pace = np.exp(job.noise / 4 * self._noise.standard_normal(self.ranks.shape)) * _wander(job)
        slow = job.planted(faults.SlowRank)
        if slow and not slow.only_experts:
            steps = job.first_step + np.arange(job.steps).reshape(-1, 1, 1)
            lasts = (steps >= slow.from_step) & (steps <= slow.last_step)
            self._pace *= np.where(lasts & (self.ranks == slow.rank), slow.factor, 1)
        spread = getattr(job.planted(faults.SequenceImbalance), "spread", 0.0)
        draws = np.random.default_rng([job.seed, _SEQUENCES]).standard_normal(
            (job.microbatches, job.steps, job.dp, 1)
        )
        weights = np.exp(spread * draws)
        self._weights = weights / weights.mean()

    def jittered(self, ms, shape=None):
        return ms * np.exp(self.job.noise * self._noise.standard_normal(shape or self.shape))

    def compute_ms(self, forward, chunk, microbatch):
        job = self.job
        share = job.layer_split[self.stage] * job.stages / job.layer_count if job.layer_split else 1
        share /= job.chunks
        heavy = job.planted(faults.StageImbalance)
        if heavy and heavy.stage % job.stages == self.stage and chunk == job.chunks - 1:
            share += heavy.factor - 1
        ms = self.jittered(job.forward_ms * share * (1 if forward else job.backward_ratio))
        if job.noise:
            ms *= 1 + _HICCUP_SIZE * (self._noise.random(self.shape) < _HICCUP_CHANCE)
        return ms * self._pace * self._weights[microbatch]

    def data_ms(self):
        ms = self.jittered(self.job.data_ms)
        if slow := self.job.planted(faults.DataWait):
            waits = True if slow.ranks is None else np.isin(self.ranks, slow.ranks)
            ms += waits * slow.wait_ms * self._chance.uniform(0.8, 1.2, self.shape)
        return ms * (np.arange(self.job.tp) == 0)

    def collection(self):
        """The pause within one forward or backward, mostly zero, and the generation collected."""
        per_step = 2 * self.job.microbatches * self.job.chunks
        ms, generation = np.zeros(self.shape), 1
        if self.job.noise:
            small = self._noise.random(self.shape) < _SMALL_COLLECTIONS_PER_STEP / per_step
            ms[small] = self._noise.uniform(0.5, 1.5, small.sum())
        if pause := self.job.planted(faults.GcPause):
            full = self._chance.random(self.shape) < 1 / (pause.every_steps * per_step)
            ms[full] = pause.pause_ms * self._chance.uniform(0.9, 1.1, full.sum())
            generation = np.where(full, 2, 1)
        return ms, generation

    @property
    def short_of_memory(self):
        pressure = self.job.planted(faults.MemoryPressure)
        return bool(pressure) and pressure.stage % self.job.stages == self.stage

    def cleaning_ms(self):
        if not self.short_of_memory:
            return np.zeros(self.shape)
        cleans = self._chance.random(self.shape) < self.job.fault.share
        return cleans * self.job.fault.cleaning_ms * self._chance.uniform(0.9, 1.1, self.shape)

    def transfer_ms(self, to_next):
        ms = self.jittered(self.job.transfer_ms)
        slow = self.job.planted(faults.SlowLink)
        if slow and slow.group == "pp":
            stage, dp_rank, tp_rank = self.job.place_of(slow.rank)
            if self.stage == (stage if to_next else (stage + 1) % self.job.stages):
                ms[:, dp_rank, tp_rank] *= slow.factor
        return ms

    def grad_sync_ms(self):
        job = self.job
        ms = self.jittered(job.grad_sync_ms if job.dp > 1 else job.gap_ms, (job.steps, 1, job.tp))
        slow = job.planted(faults.SlowLink)
        if slow and slow.group == "dp" and job.place_of(slow.rank)[0] == self.stage:
            ms[:, :, job.place_of(slow.rank)[2]] *= slow.factor
        return ms


def _wander(job):
    draws = np.random.default_rng([job.seed, _WANDER]).standard_normal(job.steps)
    for step in range(1, job.steps):
        draws[step] = _WANDER_MEMORY * draws[step - 1] + (1 - _WANDER_MEMORY**2) ** 0.5 * draws[step]
    return np.exp(job.wander * draws).reshape(-1, 1, 1)
