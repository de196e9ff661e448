"""What a simulated job is, and the faults that can be planted in it."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field


@dataclass(frozen=True)
class SlowRank:
    cause = "slow_rank"
    rank: int = 0
    factor: float = 1.5
    from_step: int = 1
    last_step: float = math.inf
    only_experts: bool = False


@dataclass(frozen=True)
class ExpertImbalance:
    """That rank of each EP group gets `load` times the mean of tokens; if it grows, only in the last step."""

    cause = "expert_imbalance"
    ep_rank: int = 0
    load: float = 1.6
    layers: tuple[int, ...] | None = None
    grows: bool = False


@dataclass(frozen=True)
class StageImbalance:
    """The stage has work that is not in its layers, as the output layer is, and so cannot be moved."""

    cause = "stage_imbalance"
    stage: int = -1
    factor: float = 1.5


@dataclass(frozen=True)
class SequenceImbalance:
    """Microbatches hold as many tokens and cost the same on average, but vary by this log-normal sigma."""

    cause = "sequence_imbalance"
    spread: float = 0.4


@dataclass(frozen=True)
class DataWait:
    """At each read. Only TP rank 0 of the first and last stage reads; None means all that do."""

    cause = "data_wait"
    ranks: tuple[int, ...] | None = None
    wait_ms: float = 20.0


@dataclass(frozen=True)
class GcPause:
    """Each rank pauses at random moments, on average once in `every_steps`."""

    cause = "gc_pause"
    pause_ms: float = 150.0
    every_steps: float = 8.0


@dataclass(frozen=True)
class SlowLink:
    """Between the rank and its next stage, both ways; or in the rank's "dp", "tp" or "ep" group."""

    cause = "slow_link"
    rank: int = 0
    factor: float = 20.0
    group: str = "pp"
    #: For a TP or EP group.
    from_step: int = 1


@dataclass(frozen=True)
class MemoryPressure:
    """The stage is nearly full. In that `share` of its forwards the allocator retries and we clean."""

    cause = "memory_pressure"
    stage: int = 0
    cleaning_ms: float = 30.0
    share: float = 0.5


@dataclass(frozen=True)
class Job:
    stages: int = 2
    dp: int = 1
    tp: int = 1
    #: It divides `dp`. More than 1 makes every layer a MoE layer, and needs `detail_every`.
    ep: int = 1
    chunks: int = 1
    microbatches: int = 8
    steps: int = 20
    #: In the whole model; by default four in each chunk of each stage.
    layers: int | None = None
    #: Layers on each stage, where they are not spread evenly.
    layer_split: tuple[int, ...] | None = None
    overlap_p2p: bool = False
    loss_all_reduce: bool = False
    tied_embeddings: bool = True

    #: One microbatch through all chunks of a stage with an even share of the layers.
    forward_ms: float = 20.0
    backward_ratio: float = 2.0
    transfer_ms: float = 0.5
    data_ms: float = 0.1
    loss_ms: float = 0.1
    grad_sync_ms: float = 8.0
    embedding_sync_ms: float = 1.0
    optimizer_ms: float = 6.0
    #: The host's time between spans, and what a launch or a tiny collective takes.
    gap_ms: float = 0.02
    #: What the launch's first step spends on compiling and connecting.
    warm_up_ms: float = 0.0

    #: Each operation's relative deviation. Ranks differ steadily by a quarter of it. Zero also ends
    #: the hiccups and small collections.
    noise: float = 0.02
    #: The relative deviation of the whole job's speed, which changes slowly from step to step.
    wander: float = 0.0
    seed: int = 0
    #: One, or a tuple with one of each kind.
    fault: object = None

    #: If set, passes run layer by layer, and the third step and every such one are detail steps.
    detail_every: int | None = None
    sampled_microbatches: int = 4
    collective_ms: float = 0.1
    #: By axis: what hides its collectives from a detail step.
    not_measured: dict = field(default_factory=dict)

    ranks_per_host: int = 8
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
        """The same job with the same noise, less the fault."""
        return self.but(fault=None)

    def planted(self, kind):
        faults = self.fault if isinstance(self.fault, tuple) else (self.fault,)
        return next((fault for fault in faults if isinstance(fault, kind)), None)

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
        return f"node-{rank // self.ranks_per_host:03d}"

    def clock_error_s(self, rank, elapsed_s=0.0):
        """How far the rank's clock is ahead of the first host's, that long after the start."""
        host = rank // self.ranks_per_host
        # Sines scatter the hosts over both signs and leave the first at zero.
        return self.clock_skew_s * math.sin(2 * host) + self.drift_ppm * 1e-6 * math.sin(5 * host) * elapsed_s
