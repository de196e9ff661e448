"""Runs a configuration's schedule in every case, and scales the measured step by the result."""

from __future__ import annotations

import enum
from typing import Sequence

import numpy as np

from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.planning.estimate import Estimate
from mindspeed_perf.analysis.planning.recorded_job import RecordedJob
from mindspeed_perf.analysis.planning.time.cases import Cases, Doubt, estimate
from mindspeed_perf.analysis.planning.time.layers import ModelCosts, equal_layers, measured_layers
from mindspeed_perf.analysis.planning.time.links import Links
from mindspeed_perf.analysis.planning.time.measured import Measured, measure
from mindspeed_perf.analysis.planning.time.micro_batches import fixed_share
from mindspeed_perf.analysis.planning.time.passes import Passes
from mindspeed_perf.analysis.planning.time.sizes import Sizes
from mindspeed_perf.analysis.simulation.generated import GeneratedStep, StepCosts, generated_step
from mindspeed_perf.analysis.simulation.schedules import Schedule, schedule_for
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.stacks.configuration.choices import Configuration, Overlap, RecomputeMethod, Refusal

# For what no case covers: a share of the step, and a share of the change.
_LEAST_MARGIN, _MARGIN_OF_CHANGE = 0.004, 0.1
# Of the time that the model does not explain, the share that another schedule may add or remove.
_UNEXPLAINED_SHARE = 0.5
_MOST_UNEXPLAINED = 0.1
# Passes that vary by more than this are drawn at random, for so many steps.
_UNEVEN_SPREAD, _DRAWS = 0.04, 32


class TimeNote(Note, enum.Enum):
    EQUAL_LAYERS = enum.auto()
    NO_TRANSFER_TIMES = enum.auto()
    UNEXPLAINED_TIME = enum.auto()


class TimeModel:
    """Raises `Refusal` for a run without the times of its passes."""

    def __init__(self, job: RecordedJob) -> None:
        self._current = current = job.configuration
        self._measured = measured = measure(job)
        self.measured_ms = measured.step_ms
        sizes, share = Sizes(job), fixed_share(job)
        self.knows_micro_batch_sizes = share is not None
        parts = measured_layers(job, measured, sizes)
        self._cases = Cases(_doubts(job, measured, parts is not None, share))
        self._passes = Passes(job, measured, parts or equal_layers(job, measured, sizes), self._cases)
        self._links = Links(job, measured, sizes, self._cases, self._passes.by_position(current))
        self._modelled_ms = self._simulate([current])[0]
        self._outside_ms = float(np.clip(self.measured_ms - self._modelled_ms[0], 0, measured.outside_ms))
        self._unexplained = abs(1 - (self._modelled_ms[0] + self._outside_ms) / self.measured_ms)
        self._lacks_transfers = current.stages > 1 and measured.transfer_ms is None
        applies = {
            TimeNote.EQUAL_LAYERS: parts is None,
            TimeNote.NO_TRANSFER_TIMES: self._lacks_transfers,
            TimeNote.UNEXPLAINED_TIME: self._unexplained > _MOST_UNEXPLAINED,
        }
        self.notes: list[Note] = [note for note, holds in applies.items() if holds]

    def costs(self, configuration: Configuration) -> ModelCosts:
        return self._passes.costs(configuration)

    def position_ms(self, configuration: Configuration) -> tuple[Array, Array]:
        """One microbatch's forward and backward, by position."""
        passes = self._passes.by_position(configuration)[..., 0] - self._measured.gap_ms
        return passes[:, 0], passes[:, 1]

    def step_ms(self, configurations: Sequence[Configuration]) -> list[Estimate]:
        """Raises `Refusal` if one needs a link between devices, and the run timed none."""
        if not all(map(self._links.can_tell, configurations)):
            raise Refusal(
                "the run timed no transfer between stages or replicas, so it cannot tell what more would take"
            )
        return list(map(self._estimate, configurations, self._simulate(configurations)))

    def _estimate(self, configuration: Configuration, modelled_ms: Array) -> Estimate:
        current, inside_ms = self._current, self.measured_ms - self._outside_ms
        if configuration == current:
            return Estimate.around(self.measured_ms, 0.0)
        by_case_ms = self._outside_ms + inside_ms * modelled_ms / self._modelled_ms
        # The work of a device grows with its samples, and that much is certain.
        devices = configuration.stages * configuration.dp_size / (current.stages * current.dp_size)
        work = configuration.global_batch_size / current.global_batch_size / devices
        change = min(abs(1 - by_case_ms[0] / (self.measured_ms * each)) for each in (1, work))
        exposure = change + _UNEXPLAINED_SHARE * (_shape(configuration) != _shape(current))
        if self._lacks_transfers:
            exposure += abs(configuration.chunks / current.chunks - 1)
        shares = (
            _LEAST_MARGIN,
            2 * self._measured.step_error,
            _MARGIN_OF_CHANGE * change,
            self._unexplained * exposure,
        )
        return estimate(by_case_ms, by_case_ms[0] * float(np.linalg.norm(shares)))

    def _simulate(self, configurations: Sequence[Configuration]) -> Array:
        """By configuration and case."""
        by_shape: dict[tuple[Schedule, int, bool], list[int]] = {}
        for index, configuration in enumerate(configurations):
            by_shape.setdefault(_shape(configuration), []).append(index)
        steps_ms = np.empty((len(configurations), self._cases.count))
        for shape, indices in by_shape.items():
            step, chosen = generated_step(*shape), [configurations[index] for index in indices]
            each = [self._links.step_costs(one, self._passes.by_position(one)) for one in chosen]
            costs = StepCosts(*(np.concatenate(columns, axis=1) for columns in zip(*each)))
            steps_ms[indices] = step.step_ms(costs, shape[1]).reshape(len(indices), -1)
            if np.hypot(self._measured.microbatch_spread, self._measured.pass_spread) > _UNEVEN_SPREAD:
                for index, configuration, own in zip(indices, chosen, each):
                    steps_ms[index] *= self._uneven_ms(step, configuration, own) / steps_ms[index, 0]
        return steps_ms

    def _uneven_ms(self, step: GeneratedStep, configuration: Configuration, costs: StepCosts) -> float:
        """The likeliest case, with passes that vary as the recorded ones did."""
        measured, random = self._measured, np.random.default_rng(0)
        # A larger microbatch evens out its samples.
        spread = (
            measured.microbatch_spread
            * (self._current.micro_batch_size / configuration.micro_batch_size) ** 0.5
        )
        logs = spread * random.standard_normal((step.microbatches, _DRAWS))[step.pass_microbatch]
        factors = np.exp(logs + measured.pass_spread * random.standard_normal(logs.shape))
        likeliest = StepCosts(*(np.repeat(each[:, :1], _DRAWS, axis=1) for each in costs))
        steps_ms = step.step_ms(likeliest, configuration.microbatches, factors / factors.mean(axis=0))
        # The step waits for the replica with the most work.
        work_spread = np.sqrt(np.expm1(spread**2) / configuration.microbatches)
        slowest = np.exp(work_spread * random.standard_normal((_DRAWS * 8, configuration.dp_size))).max(
            axis=1
        )
        return float(steps_ms.mean() * slowest.mean())


def _shape(configuration: Configuration) -> tuple[Schedule, int, bool]:
    schedule = schedule_for(configuration.stages, configuration.chunks, configuration.microbatch_group)
    return schedule, configuration.microbatches, Overlap.TRANSFERS in configuration.overlaps


def _doubts(
    job: RecordedJob, measured: Measured, has_layers: bool, fixed_in_microbatch: float | None
) -> dict[Doubt, Sequence[float]]:
    """Each doubt's likeliest value, and then its extremes. These are our own estimates."""
    current, method = job.configuration, job.configuration.recomputation.method
    shows_whole = has_layers and method in (RecomputeMethod.UNIFORM, RecomputeMethod.BLOCK)
    shows_selective = has_layers and method is RecomputeMethod.SELECTIVE
    shows_replicas = current.dp_size * job.run.layout.cp_size > 1
    # On CPUs, communication takes its time from the cores that compute.
    least_hidden = 0.0 if job.run.header.device_kind == "cpu" else 0.25
    if fixed_in_microbatch is None:
        fixed: Sequence[float] = (0.15, 0, 1)
    else:
        fixed = np.clip(fixed_in_microbatch + np.array([0, -0.02, 0.02]), 0, 1).tolist()
    return {
        Doubt.LAYERS: (1, 0.97, 1.03) if has_layers else (1, 0.9, 1.05),
        Doubt.OUTPUT_LAYER: (1,) if has_layers or current.stages > 1 else (1, 0.3, 3),
        Doubt.RECOMPUTATION: (1, 0.97, 1.03) if shows_whole else (1, 0.9, 1.12),
        Doubt.SELECTIVE_RECOMPUTATION: (1, 0.9, 1.1) if shows_selective else (1.5, 0.5, 4),
        Doubt.DATA_WAIT: (1, 0),
        Doubt.TRANSFERS: (1, 0.2, 5) if measured.transfer_ms is None else (1, 0.8, 1.3),
        Doubt.REPLICA_LINK: (1, 0.9, 1.25) if shows_replicas else (1, 0.1, 4),
        Doubt.PASS_COST: (0, 0.02 if has_layers else 0.06),
        # Equal layers that are slower on a stage's only replica point to its device.
        Doubt.STAGE_EXTRA: (1, 0) if has_layers and measured.replicas == 1 else (1,),
        Doubt.EXTRA_IN_LAYERS: (0, 1),
        Doubt.SLOWEST_REPLICA: (0, 1),
        Doubt.RING: (0.5, 0, 1),
        Doubt.FIXED_SYNC: (0, 0.5),
        Doubt.FIXED_IN_MICROBATCH: fixed,
        Doubt.OVERLAP: (1, least_hidden),
        Doubt.LAYER_OVERLAP: (0.5, 0, 1),
        Doubt.UNSEEN_COMMUNICATION: (0.1, 0, 0.3),
    }
