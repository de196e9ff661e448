"""The values that a search tries for each choice, apart from the split."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Iterator

from mindspeed_perf.analysis.planning.changes import Choice, plain_overlaps, plain_placements
from mindspeed_perf.analysis.planning.memory import Fit
from mindspeed_perf.analysis.planning.placements import Placer
from mindspeed_perf.analysis.planning.planner import Planner
from mindspeed_perf.stacks.configuration.choices import (
    Configuration,
    Overlap,
    Placement,
    Recomputation,
    RecomputeMethod,
    Refusal,
)
from mindspeed_perf.stacks.configuration.splits import split_rules

#: Each number of chunks up to the first is tried, and up to the second each that divides the layers.
_FEW_CHUNKS, _MOST_CHUNKS = 8, 16
_LARGEST_UNIFORM_GROUP = 8


class Variants:
    def __init__(
        self,
        planner: Planner,
        vary: frozenset[Choice],
        devices: int | None,
        placers: dict[tuple[Configuration, bool], Placer],
    ) -> None:
        """`placers` are kept from one set of choices to the next."""
        self._planner, self.vary, self._placers = planner, vary, placers
        self._current = current = planner.configuration
        self._layers = sum(current.placement.layers)
        layout = planner.job.run.layout
        #: TP and CP groups, which are to be shared out between stages and replicas.
        self._groups = current.stages * current.dp_size
        if devices is not None:
            self._groups, left = divmod(devices, layout.tp_size * layout.cp_size)
            if left or self._groups < 1:
                raise Refusal(
                    f"{devices} devices are not a multiple of TP {layout.tp_size} times CP {layout.cp_size}."
                )
        self._keeps_devices = self._groups == current.stages * current.dp_size
        # Fewer stages and less recomputation take so much memory that they are not advised unchecked.
        self._may_take_memory = planner.current.fit is not Fit.UNKNOWN or planner.runs_on_cpu

    def pipelines(self) -> Iterator[Configuration]:
        """One for each set of sizes, with some placement. The stack may still refuse it."""
        current = self._current
        for stages in self._stage_counts():
            for size in self._micro_batch_sizes():
                if current.global_batch_size % (self._groups // stages * size):
                    continue
                for chunks in self._chunk_counts(stages):
                    if (placement := self._some_placement(stages, chunks, Recomputation())) is not None:
                        keeps_group = stages == current.stages and chunks > 1
                        yield replace(
                            current,
                            placement=placement,
                            dp_size=self._groups // stages,
                            micro_batch_size=size,
                            overlaps=plain_overlaps(current, chunks),
                            microbatch_group=current.microbatch_group if keeps_group else None,
                        )

    def placer(self, configuration: Configuration) -> Placer:
        key = (configuration, Choice.SPLIT in self.vary)
        if key not in self._placers:
            self._placers[key] = Placer(self._planner, *key)
        return self._placers[key]

    def shardings(self, pipeline: Configuration) -> list[bool]:
        now = self._current.distributed_optimizer
        has_replicas = pipeline.dp_size * self._planner.job.run.layout.cp_size > 1
        return [now, not now] if Choice.OPTIMIZER_SHARDING in self.vary and has_replicas else [now]

    def recomputations(self, pipeline: Configuration) -> list[Recomputation]:
        """From the least to the most."""
        now = self._current.recomputation
        if Choice.RECOMPUTATION not in self.vary:
            return [now]
        in_chunk = math.ceil(self._layers / len(pipeline.placement.layers))
        most = min(
            2 * in_chunk if Choice.SPLIT in self.vary else max(pipeline.placement.layers), self._layers
        )
        every = [
            Recomputation(),
            Recomputation(RecomputeMethod.SELECTIVE),
            *(Recomputation(RecomputeMethod.BLOCK, layers) for layers in range(1, most)),
            *(Recomputation(RecomputeMethod.UNIFORM, n) for n in range(1, _LARGEST_UNIFORM_GROUP + 1)),
        ]
        every += [] if now in every else [now]
        return every if self._may_take_memory else every[every.index(now) :]

    def accepted(self, configuration: Configuration) -> Configuration | None:
        """With some placement, and every overlap that may help if those vary. None if the stack has none."""
        placement = self._some_placement(
            configuration.stages, configuration.chunks, configuration.recomputation
        )
        if placement is None:
            return None
        configuration = replace(configuration, placement=placement)
        if Choice.OVERLAP not in self.vary:
            return configuration if self._planner.accepts(configuration) else None
        best = None
        for overlap in (None, *self.overlaps(configuration)):
            overlaps = best.overlaps if best else configuration.overlaps & {Overlap.TRANSFERS}
            wider = replace(configuration, overlaps=overlaps | {overlap} if overlap else overlaps)
            if self._planner.accepts(wider):
                best = wider
        return best

    def overlaps(self, configuration: Configuration) -> list[Overlap]:
        """Those that are on now, or have communication to hide."""
        layout = self._planner.job.run.layout
        sizes = {
            Overlap.TRANSFERS: configuration.chunks,
            Overlap.GRADIENTS: configuration.dp_size * layout.cp_size,
            Overlap.PARAMETERS: configuration.dp_size * layout.cp_size,
        }
        if not self._planner.runs_on_cpu:  # These need an accelerator's kernels.
            sizes.update({Overlap.TENSOR: layout.tp_size, Overlap.EXPERT: layout.ep_size})
        order = dict.fromkeys((*sizes, *Overlap))
        return [each for each in order if sizes.get(each, 1) > 1 or each in self._current.overlaps]

    def _stage_counts(self) -> list[int]:
        now = self._current.stages
        counts = range(1 if self._may_take_memory else now, self._layers + 1)
        tried = counts if Choice.PIPELINE_SIZE in self.vary else [now]
        return [stages for stages in tried if self._groups % stages == 0]

    def _chunk_counts(self, stages: int) -> list[int]:
        now = self._current.chunks
        if stages == 1 or Choice.INTERLEAVING not in self.vary:
            return [1 if stages == 1 else now]
        # More chunks keep more activations in flight.
        most = now if self._planner.memory.is_short and self._keeps_devices else max(_MOST_CHUNKS, now)
        return [
            chunks
            for chunks in range(1, most + 1)
            if chunks <= _FEW_CHUNKS or chunks == now or self._layers % (stages * chunks) == 0
        ]

    def _micro_batch_sizes(self) -> list[int]:
        now = self._current.micro_batch_size
        if Choice.MICRO_BATCH not in self.vary:
            return [now]
        return [*(size for size in range(1, now + 1) if now % size == 0), 2 * now, 4 * now]

    def _some_placement(self, stages: int, chunks: int, recomputation: Recomputation) -> Placement | None:
        rules = split_rules(self._planner.job.options, stages, chunks, recomputation)
        if rules and Choice.SPLIT in self.vary:
            return next(rules[0].placements(), None)
        plain = plain_placements(self._current, stages, chunks)
        return plain[-1] if plain else None
