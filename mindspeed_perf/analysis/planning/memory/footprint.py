"""What each stage holds under a configuration, from the sizes of the model's parts."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.planning.memory.formulas import Formulas
from mindspeed_perf.analysis.planning.memory.sizes import EMBEDDING, MTP, OUTPUT, PartSizes
from mindspeed_perf.analysis.simulation.schedules import schedule_for
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.spans import SpanKind
from mindspeed_perf.stacks.configuration.choices import Configuration, Overlap, RecomputeMethod

# Unless its kernel is fused, Adam makes two fp32 copies of the weight that it updates.
_OPTIMIZER_BYTES_PER_PARAMETER = 8
# Under full recomputation an MTP layer keeps its two inputs and its output.
_TENSORS_OF_RECOMPUTED_MTP = 3


class Footprint(NamedTuple):
    """Bytes, by placement and stage."""

    #: Between steps.
    resident: Array
    #: On top of that, at the fullest moment of a forward or backward.
    passes: Array
    #: And in the optimizer step.
    optimizer: Array


class Footprints:
    def __init__(self, sizes: PartSizes, formulas: Formulas, micro_batch_size: int) -> None:
        self._sizes, self._formulas, self._micro_batch_size = sizes, formulas, micro_batch_size
        self._heaviest_bytes = _largest_by_range(sizes.whole_bytes[:EMBEDDING])

    def of(self, configuration: Configuration, layers: Array) -> Footprint:
        """Each row of `layers` stands in for the configuration's own layers by position."""
        ends = np.cumsum(layers, axis=1)
        starts, shape = ends - layers, (len(layers), configuration.chunks, configuration.stages)
        resident, optimizer = self._parameter_bytes(configuration, starts, ends)
        kept, working = self._activation_bytes(configuration, starts, ends)
        in_flight, backward_chunk = _fullest_moments(
            configuration.stages,
            configuration.chunks,
            configuration.microbatches,
            configuration.group_size,
        )
        # By stage, placement and moment.
        held = kept.reshape(shape).transpose(2, 0, 1) @ in_flight
        held += working.reshape(shape).transpose(2, 0, 1) @ backward_chunk
        passes = held.max(axis=2).T + self._buffer_bytes(configuration)
        scale = configuration.micro_batch_size / self._micro_batch_size
        resident = resident.reshape(shape).sum(axis=1) + scale * self._formulas.buffer_bytes
        return Footprint(resident, passes, optimizer.reshape(shape).max(axis=1))

    def of_placement(self, configuration: Configuration) -> Footprint:
        """By stage alone."""
        return Footprint(
            *(rows[0] for rows in self.of(configuration, np.array([configuration.placement.layers])))
        )

    def _parameter_bytes(self, configuration: Configuration, starts: Array, ends: Array) -> list[Array]:
        """By position: what is resident, and what the optimizer step adds."""
        sizes, formulas = self._sizes, self._formulas
        dense_share, expert_share = formulas.state_shares(configuration)
        part_bytes = sizes.dense_parameters * formulas.bytes_per_parameter(dense_share)
        part_bytes += sizes.expert_parameters * formulas.bytes_per_parameter(expert_share)
        resident = _sums(part_bytes, starts, ends)
        largest = sizes.largest_parameters[ends - 1] * (ends > starts)
        positions = starts.shape[1]
        parts = [(0, EMBEDDING)]
        if positions > 1 or not formulas.is_tied:
            parts.append((-1, OUTPUT))
        if formulas.mtp_layers:
            position = configuration.placement.mtp_position % positions
            parts += [(position, MTP), (position, EMBEDDING)] if position else [(0, MTP)]
        for position, part in parts:
            resident[:, position] += part_bytes[part]
            largest[:, position] = np.maximum(largest[:, position], sizes.largest_parameters[part])
        return [resident, largest * _OPTIMIZER_BYTES_PER_PARAMETER]

    def _activation_bytes(self, configuration: Configuration, starts: Array, ends: Array) -> list[Array]:
        """By position: what a forward keeps, and the most that its backward needs beyond that."""
        sizes, formulas, recomputation = self._sizes, self._formulas, configuration.recomputation
        scale = configuration.micro_batch_size / self._micro_batch_size
        is_selective = recomputation.method is RecomputeMethod.SELECTIVE
        is_uniform = recomputation.method is RecomputeMethod.UNIFORM
        part_bytes = scale * (sizes.selective_bytes if is_selective else sizes.whole_bytes)
        core = sizes.whole_bytes - sizes.selective_bytes if is_selective else 0
        gradient = sizes.largest_parameters * formulas.loose_gradient_bytes
        part_working = (
            scale * np.maximum(sizes.working_bytes, sizes.attention_working_bytes + core) + gradient
        )
        hidden, counts = scale * formulas.hidden_bytes, ends - starts

        repeated = np.minimum(counts, recomputation.whole_layers(int(counts.max())))
        group = max(1, recomputation.layers) if is_uniform else 1
        split = starts + repeated
        kept = _sums(part_bytes, split, ends)
        working = part_working[ends - 1] * (repeated < counts)
        if repeated.any():  # Their turn comes when the later layers' activations are free again.
            again = scale * self._heaviest_bytes[starts, split] * np.minimum(group, repeated)
            working = np.maximum(working, (again + part_working[split - 1] - kept) * (repeated > 0))
            kept += hidden * np.ceil(repeated / group)

        def append(position: int, kept_bytes: float, working_bytes: float) -> None:
            kept[:, position] += kept_bytes
            working[:, position] = np.maximum(working[:, position] - kept_bytes, working_bytes)

        if formulas.mtp_layers:
            whole = part_bytes[MTP]
            few = _TENSORS_OF_RECOMPUTED_MTP * formulas.mtp_layers * hidden
            again = whole / formulas.mtp_layers if is_uniform else 0
            append(
                configuration.placement.mtp_position, few if is_uniform else whole, again + part_working[MTP]
            )
        # A tied weight's first gradient waits for its second, from the embedding. Their sum is a third.
        is_alone = starts.shape[1] == 1
        has_embedding = is_alone or (formulas.mtp_layers > 0 and configuration.placement.mtp_position == -1)
        waiting = gradient[OUTPUT] * (formulas.is_tied and has_embedding)
        working[:, -1] += waiting
        # The fp32 logits are free again when the weight's gradient is made, unless they are its input.
        freed = scale * formulas.logits_bytes if formulas.half_logits_bytes else 0
        append(-1, part_bytes[OUTPUT], scale * sizes.working_bytes[OUTPUT] + max(0, gradient[OUTPUT] - freed))
        kept[:, 0] += part_bytes[EMBEDDING]
        table_gradient = formulas.table_parameters * formulas.value_bytes
        working[:, 0] = np.maximum(working[:, 0], 2 * waiting * is_alone + table_gradient - kept[:, 0])
        # A position keeps what it received, and frees what it sent.
        kept[:, 1:] += hidden
        kept[:, :-1] -= hidden
        return [np.maximum(kept, 0), working]

    def _buffer_bytes(self, configuration: Configuration) -> float:
        """Tensors on their way between stages."""
        tensors = (configuration.stages > 1) + (configuration.chunks > 1)
        tensors += Overlap.TRANSFERS in configuration.overlaps
        return tensors * self._formulas.hidden_bytes * configuration.micro_batch_size / self._micro_batch_size


def _sums(values: Array, starts: Array, ends: Array) -> Array:
    so_far = np.concatenate(([0], np.cumsum(values)))
    return np.asarray(so_far[ends] - so_far[starts])


def _largest_by_range(values: Array) -> Array:
    """By first index and end. Zero for an empty range."""
    after_start = np.triu(np.broadcast_to(np.append(0, values), (len(values) + 1,) * 2), 1)
    return np.maximum.accumulate(after_start, axis=1)


@lru_cache(maxsize=256)
def _fullest_moments(stages: int, chunks: int, microbatches: int, group: int) -> tuple[Array, Array]:
    """By stage, chunk and moment: the microbatches in flight, and 1 for the chunk whose backward starts."""
    schedule = schedule_for(stages, chunks, group)
    # The schedule repeats itself with every group.
    enough = group * (3 + 2 * stages // group) + microbatches % group
    by_stage = []
    for stage in range(stages):
        counts, moments = [0] * chunks, []
        for action in schedule.actions(stage, max(1, min(microbatches, enough))):
            if action.kind is SpanKind.BACKWARD:
                moments.append((*counts, action.chunk))
            counts[action.chunk] += 1 if action.kind is SpanKind.FORWARD else -1
        # Where the counts change evenly, the fullest moment is the first or the last.
        table = np.array(moments)
        is_corner = np.ones(len(table), dtype=bool)
        is_corner[1:-1] = np.diff(table, 2, axis=0).any(axis=1)
        by_stage.append(np.array(sorted(set(map(tuple, table[is_corner].tolist())))))
    most = max(map(len, by_stage))
    table = np.array([np.resize(moments, (most, chunks + 1)) for moments in by_stage]).transpose(0, 2, 1)
    return 1.0 * table[:, :-1], 1.0 * (table[:, -1:] == np.arange(chunks)[:, None])
