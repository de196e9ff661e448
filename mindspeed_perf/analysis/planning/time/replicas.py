"""The gradient sync, optimizer and parameter gather of any configuration. The last axis is the case."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.planning.recorded_job import RecordedJob
from mindspeed_perf.analysis.planning.time.cases import Cases, Uncertainty
from mindspeed_perf.analysis.planning.time.measured import Measured
from mindspeed_perf.analysis.planning.time.sizes import ModelSizes, by_stage
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.stacks.configuration.choices import Configuration, Overlap

# Megatron's default size of a bucket of gradients, in parameters.
_LEAST_BUCKET, _BUCKET_PER_REPLICA = 40e6, 1e6
_BISECTIONS = 30


class ReplicaCosts(NamedTuple):
    """As in `StepCosts`."""

    parameter_wait: Array
    lead_in: Array
    gradient_sync: Array
    optimizer: Array


class _Work(NamedTuple):
    #: By position: the bytes through a rank's link.
    synced: Array
    gathered: Array
    #: By stage: the parameters that a rank's optimizer updates.
    stepped: Array
    #: Of the first position's collectives, the share that has a pass beside it. Megatron gives every other
    #: position a single bucket, which is ready only when the backward ends.
    early_share: Array


class Replicas:
    def __init__(
        self, job: RecordedJob, measured: Measured, sizes: ModelSizes, cases: Cases, backward_ms: Array
    ) -> None:
        """`backward_ms` is by position of the recorded configuration."""
        self._current, self._options, self._sizes, self._cases = job.configuration, job.options, sizes, cases
        current = job.configuration
        self._mean_stage = sizes.parameters(current.placement).sum(axis=0) / current.stages
        work = self._work(current)
        self._optimizer_rate = measured.optimizer_ms / work.stepped.max(axis=0)
        #: Milliseconds for a byte of gradients. Zero if the run timed no link at all.
        self.sync_rate: Array
        if work.synced.any():
            self.sync_rate, self._local_ms = (
                self._fitted_rate(work, measured.gradient_sync_ms, backward_ms),
                0.0,
            )
        else:
            # Without other replicas, the sync is only work on the rank's own gradients.
            self._local_ms = float(np.median(measured.gradient_sync_ms))
            message_ms = 0.0 if measured.transfer_ms is None else np.median(measured.transfer_ms)
            self.sync_rate = np.full(cases.count, message_ms / sizes.message_bytes)
        self._gather_rate = self.sync_rate
        if work.gathered.any() and measured.gather_ms.any() and Overlap.PARAMETERS not in current.overlaps:
            self._gather_rate = measured.gather_ms.sum() / work.gathered.sum(axis=0)

    def costs(self, configuration: Configuration, forward_ms: Array, backward_ms: Array) -> ReplicaCosts:
        current, stages, work = self._current, configuration.stages, self._work(configuration)
        has_same_collectives = (
            configuration.dp_size == current.dp_size
            and configuration.distributed_optimizer == current.distributed_optimizer
        )
        link = 1.0 if has_same_collectives else self._cases[Uncertainty.REPLICA_LINK]
        sync_ms, gather_ms = work.synced * self.sync_rate * link, work.gathered * self._gather_rate * link
        stage_sync_ms, stage_gather_ms = by_stage(sync_ms, stages), by_stage(gather_ms, stages)
        wait_ms, lead_in_ms = np.zeros(gather_ms.shape), np.zeros(stage_gather_ms.shape)
        if Overlap.GRADIENTS in configuration.overlaps:
            exposed_ms = _exposed_sync_ms(configuration, sync_ms, backward_ms, work.early_share)
            stage_sync_ms -= self._working(Overlap.GRADIENTS) * (stage_sync_ms - exposed_ms)
        if Overlap.PARAMETERS in configuration.overlaps:
            working = self._working(Overlap.PARAMETERS)
            wait_ms = working * _exposed_gather_ms(configuration, gather_ms, forward_ms, work.early_share)
            wait_ms *= self._cases[Uncertainty.GATHER_WAIT]
            stage_gather_ms *= 1 - working
            if configuration.chunks > 1:
                # The schedule starts these with the step. Otherwise each stage starts its own only with its
                # first forward, so that they add up along the pipeline.
                lead_in_ms, wait_ms[:stages] = wait_ms[:stages].copy(), 0
        optimizer_ms = (self._optimizer_rate * work.stepped + stage_gather_ms).max(axis=0, keepdims=True)
        return ReplicaCosts(wait_ms, lead_in_ms, stage_sync_ms + self._local_ms, optimizer_ms)

    def _working(self, overlap: Overlap) -> Array | float:
        """Only an overlap that the run lacks is uncertain."""
        return 1.0 if overlap in self._current.overlaps else self._cases[Uncertainty.OVERLAP]

    def _work(self, configuration: Configuration) -> _Work:
        sizes, fixed, ring = self._sizes, self._cases[Uncertainty.FIXED_SYNC], self._cases[Uncertainty.RING]
        parameters, copies = sizes.parameters(configuration.placement), sizes.copies(configuration.dp_size)
        is_sharded = configuration.distributed_optimizer
        # The fixed share stays as on the recorded mean stage.
        sent = parameters[..., None] * (1 - fixed) + self._mean_stage[:, None] / configuration.chunks * fixed
        # A ring passes on all but a rank's own part: once to scatter or gather, and twice to all-reduce.
        once = (sent * ((copies > 1)[:, None] * (1 - 1 / copies[:, None]) ** ring)).sum(axis=1)
        stepped = by_stage((parameters / self._shards(configuration)).sum(axis=1), configuration.stages)
        return _Work(
            synced=sizes.gradient_bytes * once * (1 if is_sharded else 2**ring),
            gathered=sizes.parameter_bytes * once * is_sharded,
            stepped=np.outer(stepped, 1 - fixed)
            + (self._mean_stage / self._shards(self._current)).sum() * fixed,
            early_share=self._early_share(configuration, parameters),
        )

    def _shards(self, configuration: Configuration) -> Array | int:
        return self._sizes.copies(configuration.dp_size) if configuration.distributed_optimizer else 1

    def _early_share(self, configuration: Configuration, parameters: Array) -> Array:
        default = max(_LEAST_BUCKET, _BUCKET_PER_REPLICA * configuration.dp_size)
        bucket = self._options.count("ddp_bucket_size") or default
        if buckets := self._options.count("ddp_num_buckets"):
            bucket = parameters[:: configuration.stages].sum() / buckets
        total, embedding = parameters[0].sum(), self._sizes.embedding
        # The embedding's gradient comes last, and joins a bucket that is partly full.
        last = embedding + bucket * self._cases[Uncertainty.LAST_BUCKET]
        return np.asarray(np.maximum(1 - last / total, 0) * (total - embedding > bucket))

    def _fitted_rate(self, work: _Work, measured_ms: Array, backward_ms: Array) -> Array:
        current = self._current
        if Overlap.GRADIENTS not in current.overlaps:
            # The middle stage's, so that one slow link does not count.
            rates = np.sort(
                measured_ms[:, None] / np.maximum(by_stage(work.synced, current.stages), 1), axis=0
            )
            return np.asarray(rates[(len(rates) - 1) // 2])
        # The rate that leaves as much exposed as the run did. No more than all backwards can be hidden.
        high = (measured_ms.sum() + current.microbatches * backward_ms.sum(axis=0)) / work.synced.sum(axis=0)
        low = np.zeros(len(high))
        for _ in range(_BISECTIONS):
            rate = (low + high) / 2
            exposed_ms = _exposed_sync_ms(current, work.synced * rate, backward_ms, work.early_share)
            is_slow = exposed_ms.sum(axis=0) > measured_ms.sum()
            low, high = np.where(is_slow, low, rate), np.where(is_slow, rate, high)
        return np.asarray(low)


def _exposed_sync_ms(
    configuration: Configuration, sync_ms: Array, backward_ms: Array, early_share: Array
) -> Array:
    """By stage. A chunk's sync starts with its last backward, and the chunks before it run on beside it."""
    shape = (configuration.chunks, configuration.stages, -1)
    sync_ms, backward_ms = sync_ms.reshape(shape), backward_ms.reshape(shape)
    exposed_ms = sync_ms.cumsum(axis=0) - configuration.group_size * (
        backward_ms.cumsum(axis=0) - backward_ms
    )
    exposed_ms[0, 0] -= np.minimum(sync_ms[0, 0], backward_ms[0, 0]) * early_share
    return np.asarray(exposed_ms.max(axis=0))


def _exposed_gather_ms(
    configuration: Configuration, gather_ms: Array, forward_ms: Array, early_share: Array
) -> Array:
    """By position. A later chunk's gather runs beside the forwards of the chunk before it."""
    stages, exposed_ms = configuration.stages, gather_ms.copy()
    exposed_ms[0] -= np.minimum(gather_ms[0], forward_ms[0]) * early_share
    exposed_ms[stages:] = np.maximum(gather_ms[stages:] - configuration.group_size * forward_ms[:-stages], 0)
    return exposed_ms
