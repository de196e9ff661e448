"""What one launch of a simulated job is."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field

import numpy as np

from tests.support.synthetic.faults import NEVER


@dataclass(frozen=True)
class Job:
    stages: int = 2
    dp: int = 1
    tp: int = 1
    #: It divides `dp`. More than 1 makes every layer a MoE layer, and needs `detail_every`.
    ep: int = 1
    chunks: int = 1
    microbatches: int = 8
    #: Pairs of a step and the number of microbatches from that step on, in the order of the steps.
    batch_changes: tuple[tuple[int, int], ...] = ()
    steps: int = 20
    #: In the whole model; by default four in each chunk of each stage.
    layers: int | None = None
    #: Layers on each stage, where they are not spread evenly.
    layer_split: tuple[int, ...] | None = None
    #: The layers of each chunk, in the model's order. For `step_times_ms` only: the header does not show it.
    layout: tuple[int, ...] | None = None
    overlap_p2p: bool = False
    loss_all_reduce: bool = False
    tied_embeddings: bool = True

    #: One microbatch through all chunks of a stage with an even share of the layers.
    forward_ms: float = 20.0
    backward_ratio: float = 2.0
    transfer_ms: float = 0.5
    data_ms: float = 0.1
    #: After each read, for copying and broadcasting the batch.
    batch_ms: float = 0.0
    loss_ms: float = 0.1
    grad_sync_ms: float = 8.0
    embedding_sync_ms: float = 1.0
    optimizer_ms: float = 6.0
    #: The host's time between spans, and what a launch or a tiny collective takes.
    gap_ms: float = 0.02
    #: What the launch's first step spends on compiling and connecting.
    warm_up_ms: float = 0.0
    #: From the process's start to the first step. None leaves the process's start unrecorded.
    startup_s: float | None = None
    #: All ranks evaluate after each step whose number this divides.
    eval_every: int | None = None
    eval_ms: float = 1000.0
    #: Each process's resident memory. None leaves it unrecorded, unless it leaks.
    host_rss_bytes: int | None = None

    #: Each operation's relative deviation. Ranks differ steadily by a quarter of it. Zero also ends
    #: the hiccups and small collections.
    noise: float = 0.02
    #: The relative deviation of the whole job's speed, which changes slowly from step to step.
    wander: float = 0.0
    seed: int = 0
    #: One, or a tuple of any number.
    fault: object = None

    #: If set, passes run layer by layer, and the third step and every such one are detail steps.
    detail_every: int | None = None
    sampled_microbatches: int = 4
    collective_ms: float = 0.1
    #: By axis: what hides its collectives from a detail step.
    not_measured: dict = field(default_factory=dict)

    ranks_per_host: int = 8
    #: By the host's number, for hosts that have taken another's place.
    host_names: dict = field(default_factory=dict)
    #: The most by which a host's clock differs from the first host's, at the start and in its rate.
    clock_skew_s: float = 0.0
    drift_ppm: float = 0.0
    start_s: float = 1_750_000_000.0
    first_step: int = 1
    launch: str = "20250615-150640.000-0000"
    state: str = "finished"
    format: int = 2
    segment_steps: int = 1000
    #: Span detail is kept for this many of the newest steps, as rotation would leave it.
    steps_with_spans: int | None = None
    #: These are laid over the header's own.
    arguments: dict = field(default_factory=dict)
    versions: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    device: dict = field(default_factory=dict)

    def __post_init__(self):
        if self.chunks > 1 and (self.stages == 1 or self.microbatches % self.stages):
            raise ValueError("interleaving needs a pipeline, and microbatches in a multiple of its stages")
        if self.overlap_p2p and self.chunks == 1:
            raise ValueError("Megatron overlaps transfers only when it interleaves")
        if self.layer_split and len(self.layer_split) != self.stages:
            raise ValueError("layer_split needs an entry for each stage")

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def healthy(self):
        """The same job with the same noise, less its faults."""
        return self.but(fault=None)

    def without(self, *removed):
        """They stay in the job and never strike, so that the other faults meet the same random numbers."""
        return self.but(
            fault=tuple(each.but(when=NEVER) if each in removed else each for each in self.faults)
        )

    @property
    def faults(self):
        return self.fault if isinstance(self.fault, tuple) else (self.fault,) if self.fault else ()

    def planted(self, kind):
        return [fault for fault in self.faults if isinstance(fault, kind)]

    @property
    def step_numbers(self):
        return self.first_step + np.arange(self.steps)

    @property
    def last_step(self):
        return self.first_step + self.steps - 1

    @property
    def microbatches_by_step(self):
        counts = np.full(self.steps, self.microbatches)
        for step, count in self.batch_changes:
            counts[self.step_numbers >= step] = count
        return counts

    def is_detail_step(self, step):
        return bool(self.detail_every) and (step == self.first_step + 2 or step % self.detail_every == 0)

    @property
    def world_size(self):
        return self.stages * self.dp * self.tp

    @property
    def layer_count(self):
        return sum(self.layer_split or ()) or self.layers or 4 * self.stages * self.chunks

    def rank_at(self, stage, dp_rank=0, tp_rank=0):
        """In Megatron's default order."""
        return (stage % self.stages * self.dp + dp_rank) * self.tp + tp_rank

    def place_of(self, rank):
        """The rank's stage, DP rank and TP rank."""
        return rank // (self.dp * self.tp), rank // self.tp % self.dp, rank % self.tp

    def host_of(self, rank):
        host = rank // self.ranks_per_host
        return self.host_names.get(host, f"node-{host:03d}")

    def clock_error_s(self, rank, elapsed_s=0.0):
        """How far the rank's clock is ahead of the first host's, that long after the start."""
        host = rank // self.ranks_per_host
        # Sines scatter the hosts over both signs and leave the first at zero.
        return self.clock_skew_s * math.sin(2 * host) + self.drift_ppm * 1e-6 * math.sin(5 * host) * elapsed_s
