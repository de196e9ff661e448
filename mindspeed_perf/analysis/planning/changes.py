"""The choices that a search can vary, and which of them tell one configuration from another."""

from __future__ import annotations

import enum

from mindspeed_perf.stacks.configuration.choices import Configuration, Overlap, Placement


class Choice(enum.Enum):
    SPLIT = enum.auto()
    INTERLEAVING = enum.auto()
    RECOMPUTATION = enum.auto()
    PIPELINE_SIZE = enum.auto()
    OVERLAP = enum.auto()
    MICRO_BATCH = enum.auto()
    OPTIMIZER_SHARDING = enum.auto()


def changes(current: Configuration, other: Configuration) -> frozenset[Choice]:
    """A change that only follows from another, such as the even split of a new PP size, does not count."""
    differs = {
        Choice.SPLIT: other.placement not in plain_placements(current, other.stages, other.chunks),
        Choice.INTERLEAVING: other.chunks != current.chunks and other.stages > 1,
        Choice.RECOMPUTATION: other.recomputation != current.recomputation,
        Choice.PIPELINE_SIZE: other.stages != current.stages,
        Choice.OVERLAP: other.overlaps != plain_overlaps(current, other.chunks),
        Choice.MICRO_BATCH: other.micro_batch_size != current.micro_batch_size,
        Choice.OPTIMIZER_SHARDING: other.distributed_optimizer != current.distributed_optimizer,
    }
    return frozenset(choice for choice, is_changed in differs.items() if is_changed)


def plain_placements(current: Configuration, stages: int, chunks: int) -> list[Placement]:
    """Those that take no decision about the split: each stage keeps its layers, or all have as many."""
    if (stages, chunks) == (current.stages, current.chunks):
        return [current.placement]
    by_stage = current.placement.layers_by_stage
    splits = dict.fromkeys((by_stage, (sum(by_stage) // stages,) * stages))
    return [
        Placement(stages, tuple(count // chunks for count in split) * chunks)
        for split in splits
        if len(split) == stages and sum(count - count % chunks for count in split) == sum(by_stage)
    ]


def plain_overlaps(current: Configuration, chunks: int) -> frozenset[Overlap]:
    """Megatron overlaps transfers by default when it interleaves, and never otherwise."""
    if chunks == 1:
        return current.overlaps - {Overlap.TRANSFERS}
    return current.overlaps | {Overlap.TRANSFERS} if current.chunks == 1 else current.overlaps
