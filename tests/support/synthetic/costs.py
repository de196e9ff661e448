"""How long each piece of a stage's work takes, as arrays of steps by DP ranks by TP ranks."""

import math

import numpy as np

from tests.support.synthetic import faults

_HICCUP_CHANCE, _HICCUP_SIZE = 0.003, 0.3
_SMALL_COLLECTIONS_PER_STEP = 0.1
_WANDER_MEMORY = 0.8
# Faults draw from streams of their own, so that the healthy twin meets the same noise.
_NOISE, _FAULT, _WANDER, _SEQUENCES, _JITTER, _BETWEEN_STEPS = range(6)
_TAIL_DEGREES, _LARGEST_DRAW = 3, 30


class Costs:
    def __init__(self, job, stage):
        self.job, self.stage = job, stage
        self.shape = (job.steps, job.dp, job.tp)
        self._noise = np.random.default_rng([job.seed, _NOISE, stage])
        self._chance = np.random.default_rng([job.seed, _FAULT, stage])
        self.ranks = job.rank_at(stage) + np.arange(job.dp * job.tp).reshape(1, job.dp, job.tp)
        self._pace = np.exp(job.noise / 4 * self._noise.standard_normal(self.ranks.shape)) * _wander(job)
        self._late = np.random.default_rng([job.seed, _JITTER, stage])
        self._between_steps = np.random.default_rng([job.seed, _BETWEEN_STEPS, stage])
        self._strengths = {fault: fault.strength(job) for fault in job.faults}
        self._pace = self._pace * self.slowdown(faults.SlowCompute) * self._lateness("step")
        for slow in job.planted(faults.SlowRank):
            self._pace *= slow.slowdown(job, (self.ranks == slow.rank) & (not slow.only_experts))
        for slow in job.planted(faults.SlowHost):
            self._pace *= slow.slowdown(job, self.ranks // job.ranks_per_host == slow.host)
        self._weights = _microbatch_weights(job)

    def _planted(self, kind):
        return [(fault, self._strengths[fault]) for fault in self.job.planted(kind)]

    def _on_this_stage(self, kind):
        return [pair for pair in self._planted(kind) if pair[0].stage % self.job.stages == self.stage]

    def _among(self, ranks):
        return True if ranks is None else np.isin(self.ranks, ranks)

    def slowdown(self, kind):
        """Of all faults of a kind that strikes every rank."""
        return math.prod(1 + (fault.factor - 1) * strength for fault, strength in self._planted(kind))

    def _lateness(self, per):
        factor = 1
        for jitter, strength in self._planted(faults.Jitter):
            if jitter.per == per:
                draws = self._late.standard_t(_TAIL_DEGREES, self.shape).clip(0, _LARGEST_DRAW)
                factor = factor * (1 + jitter.size * strength * draws)
        return factor

    def jittered(self, ms, shape=None):
        return ms * np.exp(self.job.noise * self._noise.standard_normal(shape or self.shape))

    def compute_ms(self, forward, chunk, microbatch):
        job = self.job
        share = job.layer_split[self.stage] * job.stages / job.layer_count if job.layer_split else 1
        share /= job.chunks
        if job.layout:
            share = job.layout[chunk * job.stages + self.stage] * job.stages / job.layer_count
        for heavy, strength in self._on_this_stage(faults.StageImbalance):
            if chunk == job.chunks - 1:
                share = share + (heavy.factor - 1) * strength
        ms = self.jittered(job.forward_ms * share * (1 if forward else job.backward_ratio))
        if job.noise:
            ms *= 1 + _HICCUP_SIZE * (self._noise.random(self.shape) < _HICCUP_CHANCE)
        return ms * self._pace * self._weights[microbatch] * self._lateness("operation")

    def data_ms(self):
        ms = self.jittered(self.job.data_ms)
        for slow, strength in self._planted(faults.DataWait):
            ms += (
                self._among(slow.ranks) * slow.wait_ms * strength * self._chance.uniform(0.8, 1.2, self.shape)
            )
        return ms * (np.arange(self.job.tp) == 0)

    def collection(self):
        """The pause within one forward or backward, mostly zero, and the generation collected."""
        per_step = 2 * self.job.microbatches * self.job.chunks
        ms, generation = np.zeros(self.shape), 1
        if self.job.noise:
            small = self._noise.random(self.shape) < _SMALL_COLLECTIONS_PER_STEP / per_step
            ms[small] = self._noise.uniform(0.5, 1.5, small.sum())
        for pause, strength in self._planted(faults.GcPause):
            full = self._chance.random(self.shape) < 1 / (pause.every_steps * per_step)
            full_ms = np.zeros(self.shape)
            full_ms[full] = pause.pause_ms * self._chance.uniform(0.9, 1.1, full.sum())
            full &= strength > 0
            ms, generation = np.where(full, full_ms * strength, ms), np.where(full, 2, generation)
        return ms, generation

    @property
    def short_of_memory(self):
        """By step."""
        strengths = [strength.ravel() for _, strength in self._on_this_stage(faults.MemoryPressure)]
        return sum(strengths, np.zeros(self.job.steps)) > 0

    def cleaning_ms(self):
        ms = np.zeros(self.shape)
        for pressure, strength in self._on_this_stage(faults.MemoryPressure):
            cleans = self._chance.random(self.shape) < pressure.share
            ms += cleans * pressure.cleaning_ms * strength * self._chance.uniform(0.9, 1.1, self.shape)
        return ms

    def transfer_ms(self, to_next):
        ms = self.jittered(self.job.transfer_ms) * self.slowdown(faults.SlowTransfers)
        for slow, strength in self._planted(faults.SlowLink):
            stage, dp_rank, tp_rank = self.job.place_of(slow.rank)
            if slow.group == "pp" and self.stage == (stage if to_next else (stage + 1) % self.job.stages):
                ms[:, dp_rank, tp_rank] *= 1 + (slow.factor - 1) * strength.ravel()
        return ms

    def grad_sync_ms(self):
        job = self.job
        usual_ms = job.grad_sync_ms * self.slowdown(faults.SlowGradSync) if job.dp > 1 else job.gap_ms
        ms = self.jittered(usual_ms, (job.steps, 1, job.tp))
        for slow, strength in self._planted(faults.SlowLink):
            stage, _, tp_rank = job.place_of(slow.rank)
            if slow.group == "dp" and stage == self.stage:
                ms[:, 0, tp_rank] *= 1 + (slow.factor - 1) * strength.ravel()
        return ms

    def collective_ms(self, axis):
        ms = self.jittered(self.job.collective_ms)
        for slow, strength in self._planted(faults.SlowLink):
            if slow.group == axis:
                ms *= 1 + (slow.factor - 1) * strength * (self.ranks == slow.rank)
        return ms

    def host_work(self):
        """Each piece of work after a step: its timer, the ranks that run it, and its time."""
        for work, strength in self._planted(faults.HostWork):
            runs = np.broadcast_to(self._among(work.ranks), self.shape)
            spread = np.exp(self.job.noise * self._between_steps.standard_normal(self.shape))
            yield work.timer, runs, work.ms * strength * runs * spread

    def phases_ms(self):
        """The evaluation and the checkpoint after each step, mostly zero."""
        job = self.job
        steps = job.step_numbers.reshape(-1, 1, 1)
        evaluation_ms = job.eval_ms * (steps % job.eval_every == 0) if job.eval_every else 0
        checkpoint_ms = sum(
            saves.ms * strength * (steps % saves.every_steps == 0)
            for saves, strength in self._planted(faults.Checkpoints)
        )
        spreads = np.exp(job.noise * self._between_steps.standard_normal((2, *steps.shape)))
        return evaluation_ms * spreads[0], checkpoint_ms * spreads[1]


def _microbatch_weights(job):
    chance = np.random.default_rng([job.seed, _SEQUENCES])
    weights = np.ones((job.microbatches, job.steps, job.dp, 1))
    for uneven in job.planted(faults.SequenceImbalance):
        strength = uneven.strength(job)
        own = np.exp(uneven.spread * strength * chance.standard_normal(weights.shape))
        # Steps of any strength cost the same on average, and those without the fault are left alone.
        own *= np.exp(-((uneven.spread * strength) ** 2) / 2)
        at_work = strength.ravel() > 0
        if at_work.any():
            weights[:, at_work] *= own[:, at_work] / own[:, at_work].mean()
    return weights


def _wander(job):
    draws = np.random.default_rng([job.seed, _WANDER]).standard_normal(job.steps)
    for step in range(1, job.steps):
        draws[step] = _WANDER_MEMORY * draws[step - 1] + (1 - _WANDER_MEMORY**2) ** 0.5 * draws[step]
    return np.exp(job.wander * draws).reshape(-1, 1, 1)
