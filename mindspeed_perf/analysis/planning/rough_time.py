"""The compute of a pipeline schedule by a formula, for many placements at once. It only ranks them."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.planning.time import ModelCosts
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.stacks.configuration.choices import Configuration, RecomputeMethod

#: The share of the chunks' imbalance that delays the step.
_UNEVEN_CHUNKS = 0.3
#: A small weight that favours even chunks in a tie.
_TIE_BREAK = 0.01


class RoughTime:
    """For a configuration whose layers are yet to be placed. `layers` is by placement and position."""

    def __init__(self, configuration: Configuration, costs: ModelCosts) -> None:
        self._stages, self._chunks = configuration.stages, configuration.chunks
        self._microbatches, self._recomputation = configuration.microbatches, configuration.recomputation
        self._forward_sums, self._backward_sums, self._recompute_sums = (
            np.append(0.0, np.cumsum(ms)) for ms in (costs.forward_ms, costs.backward_ms, costs.recompute_ms)
        )
        other_ms = np.tile(costs.pass_ms + np.asarray(costs.stage_extra_ms) / self._chunks, self._chunks)
        self._other_forward_ms, self._other_backward_ms = other_ms / 3, other_ms * 2 / 3
        for position, part in ((0, costs.embedding), (-1, costs.mtp), (-1, costs.output)):
            self._other_forward_ms[position] += part.forward_ms
            self._other_backward_ms[position] += part.backward_ms

    def least_ms(self) -> float:
        """No placement is quicker: it has the fewest recomputed layers, and perfectly equal stages."""
        method, layers = self._recomputation.method, len(self._forward_sums) - 1
        recomputed = layers if method is RecomputeMethod.SELECTIVE else 0
        if method in (RecomputeMethod.BLOCK, RecomputeMethod.UNIFORM):
            # Gathering layers where they are not recomputed would cost more in balance than it saves.
            positions = self._stages * self._chunks
            recomputed = self._recomputation.whole_layers(layers // positions) * max(positions - 2, 1)
            recomputed = layers if method is RecomputeMethod.UNIFORM else recomputed
        total_ms = self._forward_sums[-1] + self._backward_sums[-1]
        total_ms += np.sort(np.diff(self._recompute_sums))[:recomputed].sum()
        total_ms += (self._other_forward_ms + self._other_backward_ms).sum()
        return float(total_ms / self._stages * (self._microbatches + (self._stages - 1) / self._chunks))

    def balanced(self, multiple: int, fewest_at_ends: int) -> Array:
        """The placement that cuts the model nearest to equal times."""
        sums = (self._forward_sums + self._backward_sums)[::multiple]
        other_ms = np.cumsum(self._other_forward_ms + self._other_backward_ms)
        positions, units = len(other_ms), len(sums) - 1
        goals = (sums[-1] + other_ms[-1]) * np.arange(1, positions) / positions - other_ms[:-1]
        fewest = np.ones(positions, dtype=int)
        fewest[[0, -1]] = fewest_at_ends // multiple
        # Counted without each position's fewest, the cuts need only be in order.
        cuts = np.abs(sums - goals[:, None]).argmin(axis=1) - np.cumsum(fewest)[:-1]
        spare = units - fewest.sum()
        cuts = np.maximum.accumulate(np.clip(cuts, 0, spare))
        return np.asarray((np.diff(np.r_[0, cuts, spare]) + fewest) * multiple)

    def pass_ms(self, layers: Array) -> tuple[Array, Array]:
        """The forward and the backward of one microbatch, by placement, chunk and stage."""
        ends = layers.cumsum(axis=1)
        starts = ends - layers
        forward_ms = self._forward_sums[ends] - self._forward_sums[starts] + self._other_forward_ms
        backward_ms = self._backward_sums[ends] - self._backward_sums[starts] + self._other_backward_ms
        if self._recomputation.method is RecomputeMethod.BLOCK:
            ends = np.minimum(ends, starts + self._recomputation.layers)
        if self._recomputation.method is not RecomputeMethod.NONE:
            backward_ms += self._recompute_sums[ends] - self._recompute_sums[starts]
        shape = (len(layers), self._chunks, self._stages)
        return forward_ms.reshape(shape), backward_ms.reshape(shape)

    def step_ms(self, layers: Array) -> Array:
        forward_ms, backward_ms = self.pass_ms(layers)
        chunk_ms = forward_ms + backward_ms
        stage_ms = chunk_ms.sum(axis=1)
        if self._chunks == 1:
            by_stage = self._without_interleaving(forward_ms[:, 0], backward_ms[:, 0])
        else:
            others_ms = stage_ms.sum(axis=1, keepdims=True) - stage_ms
            by_stage = self._microbatches * stage_ms + others_ms / self._chunks
            # Stages work on the same chunk at about the same time, so unequal chunks hold each other up.
            uneven_ms = chunk_ms.max(axis=2).sum(axis=1) - stage_ms.max(axis=1)
            by_stage += _UNEVEN_CHUNKS * self._microbatches * uneven_ms[:, None]
        # Where several stages are the slowest, relieving one of them must count as progress.
        return np.asarray(by_stage.max(axis=1) + _TIE_BREAK * np.sqrt((chunk_ms**2).sum(axis=(1, 2))))

    def _without_interleaving(self, forward_ms: Array, backward_ms: Array) -> Array:
        """A stage waits for the earlier ones, works, and at each end of the step for the later ones."""
        own_ms = forward_ms + backward_ms
        earlier_ms = own_ms.cumsum(axis=1) - own_ms
        later_ms = own_ms.sum(axis=1, keepdims=True) - earlier_ms - own_ms
        later_stages = np.arange(self._stages)[::-1]
        ahead = np.minimum(later_stages, self._microbatches - 1)
        first_ms, last_ms = (np.maximum(later_ms - ahead * ms, 0) for ms in (forward_ms, backward_ms))
        is_one_wait = self._microbatches <= later_stages + 1
        waits_ms = np.where(is_one_wait, np.maximum(first_ms, last_ms), first_ms + last_ms)
        return np.asarray(earlier_ms + self._microbatches * own_ms + waits_ms)
