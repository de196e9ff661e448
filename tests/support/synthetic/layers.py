"""Plays a forward or backward layer by layer, with its TP and EP collectives, and notes the detail spans."""

import math
from collections import Counter, namedtuple

import numpy as np

from mindspeed_perf.schema.details import DetailKind, Group
from tests.support.synthetic import faults

#: `span` is its pass's place among the stage's spans, and `parent` a place among the stage's details.
Detail = namedtuple(
    "Detail", "name kind start_ms length_ms span parent group layer sequence bytes tokens parameters"
)

TOKENS, MESSAGE_BYTES = 8192, 2**26
PARAMETERS, ACTIVATION_BYTES = 50_000_000, 2**28
ATTENTION_SHARE, _ROUTER_SHARE = 0.4, 0.1
_BATCH_BYTES = 8 * TOKENS
_AXES = ("tp", "ep")
_ROUTING_NOISE = 1.0


def groups_of(job, rank):
    """In the order of their numbers in the rank's records."""
    stage, dp_rank, tp_rank = job.place_of(rank)
    return [
        Group("tp", job.rank_at(stage, dp_rank), job.tp),
        Group("ep", job.rank_at(stage, dp_rank - dp_rank % job.ep, tp_rank), job.ep),
    ]


class Layers:
    def __init__(self, stage):
        self.job, self.stage, self.details = stage.job, stage, []
        self._calls, self._span = Counter(), None
        self._count = self.job.layer_count // (self.job.stages * self.job.chunks)

    def is_sampled(self, microbatch):
        stride = max(1, self.job.microbatches // self.job.sampled_microbatches)
        return microbatch % stride == stride // 2

    def play(self, at, work_ms, pause_ms, forward, chunk, microbatch):
        """Returns when each rank ends. `work_ms` is the pass's own work with even routing."""
        job = self.job
        first_detail, self._span = len(self.details), (forward, chunk, microbatch)
        kind = DetailKind.LAYER_FORWARD if forward else DetailKind.LAYER_BACKWARD
        sizes = {"bytes": ACTIVATION_BYTES, "parameters": PARAMETERS} if forward else {}
        first = (chunk * job.stages + self.stage.index) * self._count + 1
        layer_ms = work_ms / self._count
        for layer in range(first, first + self._count)[:: 1 if forward else -1]:
            end = self._collective("tp", "all_reduce", at + pause_ms + ATTENTION_SHARE * layer_ms)
            self._note("attention", kind, at, end, layer=layer, **sizes)
            at, pause_ms = end, 0
            if job.ep == 1:
                end = self._collective("tp", "all_reduce", at + (1 - ATTENTION_SHARE) * layer_ms)
                self._note("mlp", kind, at, end, layer=layer, **sizes)
            else:
                load = self._load(layer, microbatch)
                sent = self._collective("ep", "all_to_all", at + _ROUTER_SHARE * layer_ms)
                done = sent + (1 - ATTENTION_SHARE - _ROUTER_SHARE) * layer_ms * load * self._experts_pace()
                end = self._collective("tp", "all_reduce", self._collective("ep", "all_to_all", done))
                self._note("moe", kind, at, end, layer=layer, **sizes)
                if forward:
                    facts = {
                        "layer": layer,
                        "tokens": np.rint(TOKENS * load),
                        "parent": len(self.details) - 1,
                    }
                    self._note("experts", DetailKind.EXPERTS, sent, done, **facts)
            at = end
        if not self.is_sampled(microbatch):
            del self.details[first_detail:]
        return at

    def note_broadcast(self, start, end, chunk, microbatch):
        """The batch, from the TP rank that reads it. Left out where no rank waits for it."""
        job = self.job
        if job.tp == 1 or "tp" in job.not_measured or not job.planted(faults.DataWait):
            return
        if self.is_sampled(microbatch):
            self._span = (True, chunk, microbatch)
            facts = {"group": _AXES.index("tp"), "sequence": self._calls["tp"], "bytes": _BATCH_BYTES}
            self._note("broadcast", DetailKind.COLLECTIVE, start, end, **facts)
        self._calls["tp"] += 1

    def _note(self, name, kind, start, end, **facts):
        facts = {**dict.fromkeys(Detail._fields[5:], -1), **facts}
        self.details.append(Detail(name, kind, start - self.stage.begin_ms, end - start, self._span, **facts))

    def _over_group(self, axis, values, reduce):
        job = self.job
        values = np.broadcast_to(values, self.stage.costs.shape).reshape(job.steps, -1, job.ep, job.tp)
        reduced = reduce(values, axis=3 if axis == "tp" else 2, keepdims=True)
        return np.broadcast_to(reduced, values.shape).reshape(self.stage.costs.shape)

    def _collective(self, axis, name, at):
        if getattr(self.job, axis) == 1:
            return at
        transfer_ms = self.stage.costs.collective_ms(axis)
        end = self._over_group(axis, at, np.max) + self._over_group(axis, transfer_ms, np.max)
        if axis not in self.job.not_measured:
            facts = {"group": _AXES.index(axis), "sequence": self._calls[axis], "bytes": MESSAGE_BYTES}
            self._note(name, DetailKind.COLLECTIVE, at, end, **facts)
        self._calls[axis] += 1
        return end

    def _load(self, layer, microbatch):
        """Each rank's tokens over the mean. A forward and its backward get the same."""
        job = self.job
        draws = np.random.default_rng([job.seed, layer, microbatch]).standard_normal((job.steps, job.dp, 1))
        load = np.exp(_ROUTING_NOISE * job.noise * draws)
        for busy in job.planted(faults.ExpertImbalance):
            if busy.layers is None or layer in busy.layers:
                growth = np.linspace(0, 1, job.steps).reshape(-1, 1, 1) if busy.grows else 1
                excess = (busy.load - 1) * growth * busy.strength(job)
                is_busy = np.arange(job.dp).reshape(1, -1, 1) % job.ep == busy.ep_rank
                load = load * np.where(is_busy, 1 + excess, 1 - excess / (job.ep - 1))
        return load / self._over_group("ep", load, np.mean)

    def _experts_pace(self):
        return math.prod(
            slow.slowdown(self.job, self.stage.costs.ranks == slow.rank)
            for slow in self.job.planted(faults.SlowRank)
            if slow.only_experts
        )
