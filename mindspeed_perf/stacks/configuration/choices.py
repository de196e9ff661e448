"""A configuration, apart from the flags that spell it on one stack or another."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from mindspeed_perf.schema.errors import UserError


class Refusal(UserError):
    """A flag that cannot be modelled, or a combination that the stack would refuse. The text names it."""


@dataclass(frozen=True)
class Placement:
    """Where the layers lie. The embedding is in the first position, and the output layer in the last."""

    stages: int
    #: By position, in the model's order: position `p` is chunk `p // stages` of stage `p % stages`.
    layers: tuple[int, ...]
    #: By position: the empty layers of `--noop-layers`, which are not in `layers`. Empty if there is none.
    empty_layers: tuple[int, ...] = ()
    #: The position of the multi-token prediction layers, if the model has any.
    mtp_position: int = -1

    @property
    def chunks(self) -> int:
        return len(self.layers) // self.stages

    @property
    def layers_by_stage(self) -> tuple[int, ...]:
        return tuple(sum(self.layers[stage :: self.stages]) for stage in range(self.stages))


class RecomputeMethod(enum.Enum):
    NONE = "none"
    #: Parts of every layer, by default the core of its attention.
    SELECTIVE = "selective"
    #: Every layer, in groups of `layers`.
    UNIFORM = "uniform"
    #: The first `layers` layers of each chunk.
    BLOCK = "block"


@dataclass(frozen=True)
class Recomputation:
    method: RecomputeMethod = RecomputeMethod.NONE
    layers: int = 0

    def whole_layers(self, layers_in_chunk: int) -> int:
        """How many of a chunk's layers, from its first, run their whole forward twice."""
        if self.method is RecomputeMethod.UNIFORM:
            return layers_in_chunk
        return min(self.layers, layers_in_chunk) if self.method is RecomputeMethod.BLOCK else 0


class Overlap(enum.Enum):
    """Communication that runs beside compute."""

    GRADIENTS = enum.auto()
    PARAMETERS = enum.auto()
    #: Between pipeline stages. Only an interleaved schedule can.
    TRANSFERS = enum.auto()
    TENSOR = enum.auto()
    EXPERT = enum.auto()


@dataclass(frozen=True)
class Configuration:
    """TP, CP and EP are not here: they stay as recorded."""

    placement: Placement
    dp_size: int
    micro_batch_size: int
    global_batch_size: int
    recomputation: Recomputation = Recomputation()
    distributed_optimizer: bool = False
    overlaps: frozenset[Overlap] = frozenset()
    #: How many microbatches pass one chunk before the next chunk has its turn. None: as many as stages.
    microbatch_group: int | None = None

    @property
    def stages(self) -> int:
        return self.placement.stages

    @property
    def chunks(self) -> int:
        return self.placement.chunks

    @property
    def group_size(self) -> int:
        return self.microbatch_group or self.stages

    @property
    def microbatches(self) -> int:
        return self.global_batch_size // (self.dp_size * self.micro_batch_size)
