"""Plays a job's steps out, event by event.

The gradient norm's all-reduce holds every rank, so nothing but the optimizer's tail and the work after it
reaches from one step into the next. All steps and replicas therefore run at once: each time is an array of
steps by DP ranks by TP ranks, counted from the previous step's all-reduce.
"""

from collections import namedtuple

import numpy as np

from mindspeed_perf.schema.spans import LAUNCH_ONLY, RECV_NEXT, RECV_PREV, SEND_NEXT, SEND_PREV, SpanKind
from tests.support.synthetic.costs import Costs
from tests.support.synthetic.faults import SlowOptimizer
from tests.support.synthetic.layers import Layers
from tests.support.synthetic.schedules import Compute, Transfer, operations

#: Times count from the rank's own beginning of the step. `present` masks spans that only some have.
Span = namedtuple("Span", "name kind start_ms length_ms chunk microbatch flags detail present")
#: `origins_ms` says when each step's zero was, counted from the launch. `wall_ms` is `step_ms` with the
#: evaluation and the checkpoint after the step.
Outcome = namedtuple("Outcome", "stages origins_ms step_ms wall_ms")
#: The steps with one batch size: a mask, where their spans lie among the stage's, and their detail spans.
Stretch = namedtuple("Stretch", "steps places details")

MICRO_BATCH_SIZE, SEQ_LENGTH = 2, 4096
# For each direction, where the peer is and what it calls the same message.
_PEERS = {
    SEND_NEXT: (1, RECV_PREV),
    RECV_NEXT: (1, SEND_PREV),
    SEND_PREV: (-1, RECV_NEXT),
    RECV_PREV: (-1, SEND_NEXT),
}
_BEFORE_THE_NORM = 0.2


class Stage:
    def __init__(self, job, index, posts):
        self.job, self.index, self.costs = job, index, Costs(job, index)
        self.spans = []
        self.optimizer_ms = job.optimizer_ms * self.costs.slowdown(SlowOptimizer)
        self.tail_ms = self.costs.jittered(self.optimizer_ms * (1 - _BEFORE_THE_NORM))
        #: What follows the optimizer, and how long that takes so far, counted from the end of it.
        self.afterwards, self.after_ms = [], np.zeros(self.costs.shape)
        self.phases_ms = np.zeros(self.costs.shape)
        self._posts = posts
        self.layers = None if job.detail_every is None else Layers(self)

    def follow_with(self, name, kind, ms, present):
        if name:
            self.afterwards.append((name, kind, self.after_ms, self.after_ms + ms, present))
        self.after_ms = self.after_ms + ms

    def begin(self):
        self.begin_ms = np.roll(self.tail_ms, 1, axis=0) + self.job.gap_ms
        self.begin_ms[1:] += self.after_ms[:-1]
        self.now = self.begin_ms.copy()
        self.now[0] += self.job.warm_up_ms

    def finish(self):
        for name, kind, start_ms, end_ms, present in self.afterwards:
            self.record(name, kind, self.now + start_ms, self.now + end_ms, present=present)
        self.train_ms = self.now - self.begin_ms - self.job.gap_ms
        self.step_ms = self.now - self.begin_ms + (self.after_ms - self.phases_ms)
        details = self.layers.details if self.layers else []
        self.stretches = [Stretch(np.ones(self.job.steps, bool), range(len(self.spans)), details)]

    def take_over(self, other, steps):
        """Those steps become the other stage's, which was played with another batch size."""
        mask, first = steps.reshape(-1, 1, 1), len(self.spans)
        self.spans = [span._replace(present=span.present & ~mask) for span in self.spans]
        self.spans += [span._replace(present=span.present & mask) for span in other.spans]
        self.stretches = [stretch._replace(steps=stretch.steps & ~steps) for stretch in self.stretches]
        self.stretches.append(Stretch(steps, range(first, len(self.spans)), other.stretches[0].details))
        self.train_ms = np.where(mask, other.train_ms, self.train_ms)
        self.step_ms = np.where(mask, other.step_ms, self.step_ms)

    def record(self, name, kind, start, end, chunk=-1, microbatch=-1, flags=0, detail=-1, present=True):
        if np.any(present):
            times = (start - self.begin_ms).astype(np.float32), (end - start).astype(np.float32)
            self.spans.append(Span(name, kind, *times, chunk, microbatch, flags, detail, present))

    def spend(self, name, kind, until, **facts):
        end = np.broadcast_to(until, self.now.shape)
        self.record(name, kind, self.now, end, **facts)
        self.now = end + self.job.gap_ms

    def play(self):
        """Yields whenever it needs a message that its peer has not posted yet."""
        for operation in operations(self.job, self.index):
            if isinstance(operation, Compute):
                self._compute(*operation)
            elif isinstance(operation, Transfer):
                yield from self._transfer(*operation)
            else:
                direction, ordinal = operation.message
                end = np.maximum(self.now, (yield from self._arrival(direction, ordinal)))
                self.spend("p2p-wait", SpanKind.P2P_WAIT, end, flags=direction, detail=ordinal)

    def _compute(self, forward, chunk, microbatch):
        job, costs, at = self.job, self.costs, self.now
        place = {"chunk": chunk, "microbatch": microbatch}
        first = self.index == 0 and chunk == 0
        last = self.index == job.stages - 1 and chunk == job.chunks - 1
        tokens = -1
        if forward and (first or last):
            reads = np.arange(job.tp) == 0
            tokens = np.where(reads, MICRO_BATCH_SIZE * SEQ_LENGTH, -1)
            loaded = at + costs.data_ms()
            self.record("data-wait", SpanKind.DATA, at, loaded, **place, detail=tokens, present=reads)
            loaded = loaded + job.batch_ms
            self.record("batch-generator", SpanKind.BATCH, at, loaded)
            at = _together(loaded, axis=2)
            if self.layers:
                self.layers.note_broadcast(loaded, at, chunk, microbatch)
        work_ms = costs.compute_ms(forward, chunk, microbatch)
        pause_ms, generation = costs.collection()
        if self.layers is None:
            at = at + work_ms / 2
        self.record("gc", SpanKind.GC, at, at + pause_ms, detail=generation, present=pause_ms > 0)
        if self.layers is None:
            at = _together(at + pause_ms + work_ms / 2, axis=2)
        else:
            at = self.layers.play(at, work_ms, pause_ms, forward, chunk, microbatch)
        if forward and last:
            summed = at + costs.jittered(job.loss_ms)
            if job.loss_all_reduce and job.dp > 1:
                summed = _together(summed, axis=1) + job.gap_ms
            self.record("loss-function", SpanKind.LOSS, at, summed, **place)
            at = summed
        if forward:
            self.spend("forward-compute", SpanKind.FORWARD, at, **place, detail=tokens)
            cleaning_ms = costs.cleaning_ms()
            cleaned = self.now + cleaning_ms
            self.record("memory-cleaning", SpanKind.CLEANING, self.now, cleaned, present=cleaning_ms > 0)
            self.now = cleaned
        else:
            self.spend("backward-compute", SpanKind.BACKWARD, at, **place)

    def _transfer(self, name, messages, blocking):
        for direction, ordinal in messages:
            sends = direction & (SEND_NEXT | SEND_PREV)
            length_ms = self.costs.transfer_ms(to_next=direction == SEND_NEXT) if sends else 0.0
            self._posts[self.index, direction, ordinal] = self.now, length_ms
        end = self.now + self.job.gap_ms
        if blocking:
            for message in messages:
                end = np.maximum(end, (yield from self._arrival(*message)))
        flags = sum(direction for direction, _ in messages) | (0 if blocking else LAUNCH_ONLY)
        self.spend(name, SpanKind.P2P, end, flags=flags)

    def _arrival(self, direction, ordinal):
        distance, opposite = _PEERS[direction]
        theirs = ((self.index + distance) % self.job.stages, opposite, ordinal)
        while theirs not in self._posts:
            yield
        posted, lengths_ms = zip(self._posts[self.index, direction, ordinal], self._posts[theirs])
        return np.maximum(*posted) + sum(lengths_ms)


def _together(times, axis):
    return np.broadcast_to(times.max(axis=axis, keepdims=True), times.shape)


def simulate(job):
    stages, norm_ms = _play(job)
    for count in dict.fromkeys(count for _, count in job.batch_changes):
        steps = job.microbatches_by_step == count
        others, other_norm_ms = _play(job.but(microbatches=count))
        norm_ms = np.where(steps, other_norm_ms, norm_ms)
        for stage, other in zip(stages, others):
            stage.take_over(other, steps)
    step_ms = np.median([stage.step_ms for stage in stages], axis=(0, 2, 3))
    wall_ms = np.median([stage.step_ms + stage.phases_ms for stage in stages], axis=(0, 2, 3))
    return Outcome(stages, np.cumsum(norm_ms) - norm_ms, step_ms, wall_ms)


def _play(job):
    """Every step with the same batch size. Returns the stages, and when each gradient norm was known."""
    posts = {}
    stages = [Stage(job, index, posts) for index in range(job.stages)]
    _work_between_steps(stages)
    for stage in stages:
        stage.begin()
    playing = [stage.play() for stage in stages]
    while playing:
        before = len(posts), len(playing)
        playing = [player for player in playing if next(player, "done") != "done"]
        if (len(posts), len(playing)) == before:
            raise RuntimeError(f"the schedule deadlocks: {job}")
    posts.clear()  # In a large job they take gigabytes.
    _sum_gradients(job, stages)
    norm_ms = _optimize(job, stages)
    for stage in stages:
        stage.finish()
    return stages, norm_ms


def _work_between_steps(stages):
    """In Megatron's order: logging, evaluation, checkpoint. The last two wait for every rank."""
    for stage in stages:
        for timer, runs, ms in stage.costs.host_work():
            stage.follow_with(timer, SpanKind.USER, ms, runs)
    for kind, ms in zip((SpanKind.EVALUATE, SpanKind.CHECKPOINT), stages[0].costs.phases_ms()):
        met = np.max([stage.tail_ms + stage.after_ms for stage in stages], axis=(0, 2, 3)).reshape(-1, 1, 1)
        for stage in stages:
            own_ms = np.where(ms > 0, met + ms - stage.tail_ms - stage.after_ms, 0)
            stage.follow_with(kind.key, kind, own_ms, ms > 0)
            stage.phases_ms += own_ms


def _sum_gradients(job, stages):
    for stage in stages:
        stage.spend(
            "all-grads-sync", SpanKind.GRAD_SYNC, _together(stage.now, axis=1) + stage.costs.grad_sync_ms()
        )
    ends = stages[0], stages[-1]
    tied = np.maximum(ends[0].now, ends[1].now) + ends[0].costs.jittered(job.embedding_sync_ms)
    for stage in stages:
        shares = job.tied_embeddings and job.stages > 1 and stage in ends
        stage.spend("embedding-grads-all-reduce", SpanKind.SHARED_GRAD_SYNC, tied if shares else stage.now)
        stage.record("forward-backward", SpanKind.OTHER, stage.begin_ms, stage.now)


def _optimize(job, stages):
    """Returns when each step's gradient norm was known."""
    ready = [stage.now + stage.costs.jittered(stage.optimizer_ms * _BEFORE_THE_NORM) for stage in stages]
    norm_ms = np.max(ready, axis=(0, 2, 3)) + job.gap_ms
    known = np.broadcast_to(norm_ms.reshape(-1, 1, 1), stages[0].now.shape)
    for stage in stages:
        stage.record("optimizer-inner-step", SpanKind.OTHER, known, known + stage.tail_ms)
        stage.spend("optimizer", SpanKind.OPTIMIZER, known + stage.tail_ms)
    return norm_ms
