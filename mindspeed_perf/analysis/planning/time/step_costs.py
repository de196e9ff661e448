"""Puts a configuration's passes, transfers and syncs together. The last axis is the case."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.planning.recorded_job import RecordedJob
from mindspeed_perf.analysis.planning.time.cases import Cases, Uncertainty
from mindspeed_perf.analysis.planning.time.measured import Measured
from mindspeed_perf.analysis.planning.time.passes import Passes
from mindspeed_perf.analysis.planning.time.replicas import Replicas
from mindspeed_perf.analysis.planning.time.sizes import ModelSizes
from mindspeed_perf.analysis.simulation.generated import StepCosts
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.stacks.configuration.choices import Configuration, Overlap, Refusal


class StepCostModel:
    def __init__(
        self, job: RecordedJob, measured: Measured, sizes: ModelSizes, cases: Cases, passes: Passes
    ) -> None:
        self._current, self._measured, self._sizes = job.configuration, measured, sizes
        self._cases, self._passes = cases, passes
        self._replicas = Replicas(job, measured, sizes, cases, passes.by_position(job.configuration)[:, 1])
        if measured.transfer_ms is None:
            # The link between replicas stands in for those between stages.
            healthy_ms = slowest_ms = self._replicas.sync_rate[:1] * sizes.message_bytes
        else:
            healthy_ms, slowest_ms = measured.transfer_ms.T
        by_case_ms = healthy_ms[:, None] + np.outer(
            slowest_ms - healthy_ms, cases[Uncertainty.SLOWEST_REPLICA]
        )
        #: By link of the recorded pipeline.
        self._transfer_ms = by_case_ms * cases[Uncertainty.TRANSFERS]

    def of(self, configuration: Configuration) -> StepCosts:
        """Raises `Refusal` if it needs more of a link between devices, and the run timed none."""
        current, cases = self._current, self._cases
        if not self._transfer_ms.any() and (
            configuration.stages > current.stages or configuration.dp_size > current.dp_size
        ):
            raise Refusal(
                "the run timed no transfer between stages or replicas, so it cannot tell what more would take"
            )
        links = np.arange(configuration.stages) % len(self._transfer_ms)
        transfer_ms = self._transfer_ms[links] * self._passes.micro_batch_factor(configuration)
        is_same_kind = _kind_of_schedule(configuration) == _kind_of_schedule(current)
        passes_ms = self._passes.by_position(configuration)
        passes_ms += self._measured.gap_ms * (1.0 if is_same_kind else cases[Uncertainty.GAPS])
        if overlaps_transfers(configuration) and not overlaps_transfers(current):
            # Where the overlap fails, a forward and a backward share one exchange.
            lost_ms = transfer_ms / 2 * (1 - cases[Uncertainty.OVERLAP])
            passes_ms += np.tile(lost_ms, (configuration.chunks, 1))[:, None]
        forward_ms, backward_ms = passes_ms[:, 0], passes_ms[:, 1]
        return StepCosts(
            forward_ms,
            backward_ms,
            transfer=transfer_ms,
            embedding_sync=self._embedding_sync_ms(configuration)[None],
            **self._replicas.costs(configuration, forward_ms, backward_ms)._asdict(),
        )

    def _embedding_sync_ms(self, configuration: Configuration) -> Array:
        sizes, has_two_ends = self._sizes, configuration.stages > 1
        if has_two_ends == (self._current.stages > 1) or not (sizes.is_tied or sizes.mtp_count):
            return np.full(self._cases.count, self._measured.embedding_sync_ms)
        messages = sizes.embedding * sizes.gradient_bytes / sizes.message_bytes
        return np.asarray(self._transfer_ms[-1] * messages * has_two_ends)


def overlaps_transfers(configuration: Configuration) -> bool:
    return configuration.chunks > 1 and Overlap.TRANSFERS in configuration.overlaps


def _kind_of_schedule(configuration: Configuration) -> tuple[bool, bool, bool]:
    return configuration.stages > 1, configuration.chunks > 1, overlaps_transfers(configuration)
