"""Transfers, gradient syncs and the optimizer of any configuration. The last axis is the case."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.planning.recorded_job import RecordedJob
from mindspeed_perf.analysis.planning.time.cases import Cases, Doubt
from mindspeed_perf.analysis.planning.time.measured import Measured
from mindspeed_perf.analysis.planning.time.sizes import Sizes, by_stage
from mindspeed_perf.analysis.simulation.generated import StepCosts
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.stacks.configuration.choices import Configuration, Overlap

# Megatron's default size of a bucket of gradients, in parameters.
_LEAST_BUCKET, _BUCKET_PER_REPLICA = 40e6, 1e6


class Links:
    def __init__(
        self, job: RecordedJob, measured: Measured, sizes: Sizes, cases: Cases, passes: Array
    ) -> None:
        """`passes` are those of the recorded configuration."""
        self._current, self._measured, self._sizes, self._cases = job.configuration, measured, sizes, cases
        self._bucket = job.options.count("ddp_bucket_size")
        current, transfer_ms = job.configuration, measured.transfer_ms
        self._mean_parameters = sizes.parameters(current.placement).sum(axis=0) / current.stages
        message_bytes = sizes.message_bytes * current.micro_batch_size
        stage_rate = 0.0 if transfer_ms is None else float(np.median(transfer_ms)) / message_bytes
        #: Milliseconds for a byte: of the gradients and of the parameters between replicas; between stages.
        self._sync_rate = self._gather_rate = stage_rate * np.ones(cases.count)
        # Without other replicas, the sync is only work on the rank's own gradients.
        self._local_sync_ms = float(np.median(measured.gradient_sync_ms))
        if sizes.copies(current.dp_size)[0] > 1:
            self._sync_rate = self._gather_rate = self._rate_of_sync(passes)
            self._local_sync_ms = 0.0
            if (
                current.distributed_optimizer
                and Overlap.PARAMETERS not in current.overlaps
                and measured.gather_ms.any()
            ):
                self._gather_rate = measured.gather_ms.sum() / self._gather_bytes(current).sum(axis=0)
        self._stage_rate = stage_rate or float(self._sync_rate[0])
        self._optimizer_rate = measured.optimizer_ms / self._stepped(current).max(axis=0)

    def step_costs(self, configuration: Configuration, passes: Array) -> StepCosts:
        stages, cases, overlaps = configuration.stages, self._cases, configuration.overlaps
        # Only an overlap that the run lacks is in doubt.
        works = {each: 1.0 if each in self._current.overlaps else cases[Doubt.OVERLAP] for each in overlaps}
        forward, backward, transfer = passes[:, 0], passes[:, 1], self._transfer_ms(configuration)
        if Overlap.TRANSFERS in overlaps and configuration.chunks > 1:
            # Without the overlap, a forward and a backward share one exchange.
            lost_ms = np.tile(transfer, (configuration.chunks, 1)) / 2 * (1 - works[Overlap.TRANSFERS])
            forward, backward = forward + lost_ms, backward + lost_ms

        link = cases[Doubt.REPLICA_LINK] if self._changes_replicas(configuration) else 1.0
        sync = self._sync_bytes(configuration) * self._sync_rate * link
        sync_ms = by_stage(sync, stages)
        if Overlap.GRADIENTS in overlaps:
            sync_ms -= works[Overlap.GRADIENTS] * (
                sync_ms - self._exposed_sync_ms(configuration, sync, backward)
            )

        gather = self._gather_bytes(configuration) * self._gather_rate * link
        gather_ms, wait_ms, lead_in_ms = (
            by_stage(gather, stages),
            np.zeros(gather.shape),
            np.zeros(sync_ms.shape),
        )
        if Overlap.PARAMETERS in overlaps:
            wait_ms, lead_in_ms = self._gather_waits_ms(configuration, gather, forward)
            wait_ms, lead_in_ms = (each * works[Overlap.PARAMETERS] for each in (wait_ms, lead_in_ms))
            gather_ms *= 1 - works[Overlap.PARAMETERS]
        optimizer_ms = (self._optimizer_rate * self._stepped(configuration) + gather_ms).max(axis=0)
        return StepCosts(
            forward,
            backward,
            wait_ms,
            transfer,
            lead_in_ms,
            sync_ms + self._local_sync_ms,
            self._embedding_sync_ms(configuration)[None],
            optimizer_ms[None],
        )

    def can_tell(self, configuration: Configuration) -> bool:
        """Not if it needs a link, and the run used none."""
        return self._stage_rate > 0 or (
            configuration.stages <= self._current.stages and not self._changes_replicas(configuration)
        )

    def _changes_replicas(self, configuration: Configuration) -> bool:
        return configuration.dp_size != self._current.dp_size

    def _transfer_ms(self, configuration: Configuration) -> Array:
        current, measured_ms = self._current, self._measured.transfer_ms
        if measured_ms is None:
            by_link_ms = np.full(
                configuration.stages, self._stage_rate * self._sizes.message_bytes * current.micro_batch_size
            )
        elif configuration.stages == current.stages:
            by_link_ms = measured_ms
        else:
            by_link_ms = np.resize(measured_ms, configuration.stages)
        growth = configuration.micro_batch_size / current.micro_batch_size
        fixed = self._cases[Doubt.FIXED_IN_MICROBATCH]
        return np.asarray(by_link_ms[:, None] * self._cases[Doubt.TRANSFERS] * (fixed + (1 - fixed) * growth))

    def _embedding_sync_ms(self, configuration: Configuration) -> Array:
        sizes, sync_ms = self._sizes, np.full(self._cases.count, self._measured.embedding_sync_ms)
        if (sizes.is_tied or sizes.mtp_count) and (configuration.stages > 1) != (self._current.stages > 1):
            moved_ms = (
                sizes.embedding * sizes.gradient_bytes * self._stage_rate * self._cases[Doubt.TRANSFERS]
            )
            return np.asarray(moved_ms * (configuration.stages > 1))
        return sync_ms

    def _parameters(self, configuration: Configuration) -> Array:
        """By position, kind and case. The fixed share stays as in the recorded mean stage."""
        fixed = self._cases[Doubt.FIXED_SYNC]
        own = self._sizes.parameters(configuration.placement)[..., None]
        return np.asarray(own * (1 - fixed) + self._mean_parameters[:, None] / configuration.chunks * fixed)

    def _moved(self, configuration: Configuration, rounds: int) -> Array:
        """By position: parameters through a rank's link, in a collective of so many rounds of a ring."""
        copies, ring = self._sizes.copies(configuration.dp_size)[:, None], self._cases[Doubt.RING]
        factor = (copies > 1) * (rounds * (copies - 1) / copies) ** ring
        return np.asarray((self._parameters(configuration) * factor).sum(axis=1))

    def _sync_bytes(self, configuration: Configuration) -> Array:
        """A reduce-scatter is half of an all-reduce."""
        return self._sizes.gradient_bytes * self._moved(
            configuration, 1 if configuration.distributed_optimizer else 2
        )

    def _gather_bytes(self, configuration: Configuration) -> Array:
        return (
            self._sizes.parameter_bytes * configuration.distributed_optimizer * self._moved(configuration, 1)
        )

    def _stepped(self, configuration: Configuration) -> Array:
        """By stage: the parameters that a rank's optimizer updates."""
        shards = self._sizes.copies(configuration.dp_size) if configuration.distributed_optimizer else 1
        own = by_stage(
            (self._sizes.parameters(configuration.placement) / shards).sum(axis=1), configuration.stages
        )
        current = self._sizes.copies(self._current.dp_size) if self._current.distributed_optimizer else 1
        fixed = self._cases[Doubt.FIXED_SYNC]
        return np.asarray(own[:, None] * (1 - fixed) + (self._mean_parameters / current).sum() * fixed)

    def _rate_of_sync(self, passes: Array) -> Array:
        current, measured_ms = self._current, self._measured.gradient_sync_ms
        sizes = self._sync_bytes(current)
        if Overlap.GRADIENTS not in current.overlaps:
            # The middle stage's, so that one slow link does not count.
            rates = np.sort(measured_ms[:, None] / np.maximum(by_stage(sizes, current.stages), 1), axis=0)
            return np.asarray(rates[(len(rates) - 1) // 2])
        # The rate that leaves as much exposed as the run did.
        low, high = (
            np.zeros(self._cases.count),
            (measured_ms.sum() + passes.sum(axis=(0, 1)) * current.microbatches) / sizes.sum(axis=0),
        )
        for _ in range(30):
            rate = (low + high) / 2
            is_slow = (
                self._exposed_sync_ms(current, sizes * rate, passes[:, 1]).sum(axis=0) > measured_ms.sum()
            )
            low, high = np.where(is_slow, low, rate), np.where(is_slow, rate, high)
        return high

    def _first_buckets(self, configuration: Configuration) -> float:
        """How many the first position has. Megatron gives every other position a single one."""
        size = self._bucket or max(_LEAST_BUCKET, _BUCKET_PER_REPLICA * configuration.dp_size)
        parameters = self._sizes.parameters(configuration.placement)[0].sum()
        # A parameter is never split, and the embedding's gradient comes last.
        return float(max(1.0, parameters / max(size, self._sizes.embedding)))

    def _exposed_sync_ms(self, configuration: Configuration, sync: Array, backward: Array) -> Array:
        """By stage. A chunk's sync starts with its last backward, and the chunks before it run on."""
        stages, group = configuration.stages, configuration.microbatch_group or configuration.stages
        sync, backward = (each.reshape(configuration.chunks, stages, -1) for each in (sync, backward))
        beside_ms = group * (backward.cumsum(axis=0) - backward)
        exposed_ms = sync.cumsum(axis=0) - beside_ms
        last_bucket = 1 / self._first_buckets(configuration)
        exposed_ms[0, 0] -= np.minimum(sync[0, 0], backward[0, 0]) * (1 - last_bucket)
        return np.asarray(exposed_ms.max(axis=0))

    def _gather_waits_ms(
        self, configuration: Configuration, gather: Array, forward: Array
    ) -> tuple[Array, Array]:
        """By position, in the first forward; and by stage, from the step's start."""
        stages, group = configuration.stages, configuration.microbatch_group or configuration.stages
        wait_ms, lead_in_ms = gather.copy(), np.zeros((stages, self._cases.count))
        wait_ms[0] -= np.minimum(gather[0], forward[0]) * (1 - 1 / self._first_buckets(configuration))
        if configuration.chunks > 1:
            # Only then does the schedule start the gathers ahead of the forwards that need them.
            lead_in_ms, wait_ms[:stages] = wait_ms[:stages].copy(), 0
            wait_ms[stages:] = np.maximum(gather[stages:] - group * forward[:-stages], 0)
        return wait_ms, lead_in_ms
