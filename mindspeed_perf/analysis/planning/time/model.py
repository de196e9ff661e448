"""Runs a configuration's schedule in every case, and scales the measured step by the result."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple, Sequence

import numpy as np

from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.planning.estimate import Estimate
from mindspeed_perf.analysis.planning.recorded_job import RecordedJob
from mindspeed_perf.analysis.planning.time.cases import cases_of, estimate
from mindspeed_perf.analysis.planning.time.layers import ModelCosts, equal_layers, measured_layers
from mindspeed_perf.analysis.planning.time.measured import measure
from mindspeed_perf.analysis.planning.time.micro_batches import fixed_share
from mindspeed_perf.analysis.planning.time.passes import Passes
from mindspeed_perf.analysis.planning.time.sizes import ModelSizes
from mindspeed_perf.analysis.planning.time.step_costs import StepCostModel, overlaps_transfers
from mindspeed_perf.analysis.planning.time.uneven import uneven_ms
from mindspeed_perf.analysis.simulation.generated import StepCosts, generated_step, played_microbatches
from mindspeed_perf.analysis.simulation.schedules import Schedule, schedule_for
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.stacks.configuration.choices import Configuration

# For what no case covers: a share of the step, and a share of the change.
_LEAST_MARGIN, _MARGIN_OF_CHANGE = 0.002, 0.1
# Uneven chunks with overlapped transfers may not have reached their steady state in the played microbatches.
_UNSETTLED_MARGIN = 0.015
# A first step compiles kernels and opens connections.
_FIRST_STEP_MARGIN = 0.25
# Of the time that the model does not explain, the share that another schedule may add or remove.
_UNEXPLAINED_SHARE = 0.5
_MOST_UNEXPLAINED = 0.1
# Passes that vary by less than this count as even.
_LEAST_SPREAD = 0.04
# A loader's workers run ahead. So a steady wait of this share of the step means that they cannot keep up.
_LOADER_BOUND_SHARE = 0.1


class TimeNote(Note, enum.Enum):
    EQUAL_LAYERS = enum.auto()
    NO_TRANSFER_TIMES = enum.auto()
    UNEXPLAINED_TIME = enum.auto()
    LOADER_BOUND = enum.auto()
    ONLY_FIRST_STEP = enum.auto()


class _Shape(NamedTuple):
    """Configurations of one shape differ only in their costs."""

    schedule: Schedule
    microbatches: int
    overlaps_transfers: bool
    dp_size: int
    micro_batch_size: int


class TimeModel:
    """Raises `Refusal` for a run without the times of its passes."""

    def __init__(self, job: RecordedJob) -> None:
        self._current = current = job.configuration
        self._measured = measured = measure(job)
        self.measured_ms = measured.step_ms
        sizes, share = ModelSizes(job), fixed_share(job)
        self.knows_micro_batch_sizes = share is not None
        parts = measured_layers(job, measured, sizes)
        cases = cases_of(job, measured, sizes, parts is not None, share)
        self._passes = Passes(job, measured, parts or equal_layers(job, measured, sizes), cases)
        self._step_costs = StepCostModel(job, measured, sizes, cases, self._passes)
        #: By case.
        self._modelled_ms = self._simulate([current])[0]
        self._outside_ms = float(np.clip(self.measured_ms - self._modelled_ms[0], 0, measured.outside_ms))
        self._unexplained = abs(1 - (self._modelled_ms[0] + self._outside_ms) / self.measured_ms)
        data_share = measured.data_ms.max() * current.microbatches / self.measured_ms
        applies = {
            TimeNote.EQUAL_LAYERS: parts is None,
            TimeNote.NO_TRANSFER_TIMES: current.stages > 1 and measured.transfer_ms is None,
            TimeNote.UNEXPLAINED_TIME: self._unexplained > _MOST_UNEXPLAINED,
            TimeNote.LOADER_BOUND: job.options.loader_workers and data_share > _LOADER_BOUND_SHARE,
            TimeNote.ONLY_FIRST_STEP: job.run.steps[job.rows[-1]] == job.run.latest_launch(job.rows).steps[0],
        }
        self.notes: list[Note] = [note for note, holds in applies.items() if holds]

    def costs(self, configuration: Configuration) -> ModelCosts:
        return self._passes.costs(configuration)

    def position_ms(self, configuration: Configuration) -> tuple[Array, Array]:
        """One microbatch's forward and backward, by position."""
        passes_ms = self._passes.by_position(configuration)[..., 0]
        return passes_ms[:, 0], passes_ms[:, 1]

    def step_ms(self, configurations: Sequence[Configuration]) -> list[Estimate]:
        """Raises `Refusal` if one needs more of a link between devices, and the run timed none."""
        return list(map(self._estimate, configurations, self._simulate(configurations)))

    def _simulate(self, configurations: Sequence[Configuration]) -> list[Array]:
        """For each configuration, its step in every case."""
        by_shape: dict[_Shape, list[int]] = {}
        for index, configuration in enumerate(configurations):
            by_shape.setdefault(_shape(configuration), []).append(index)
        steps_ms: dict[int, Array] = {}
        for shape, indices in by_shape.items():
            costs = [self._step_costs.of(configurations[index]) for index in indices]
            steps_ms.update(zip(indices, self._run(shape, costs)))
        return [steps_ms[index] for index in range(len(configurations))]

    def _run(self, shape: _Shape, costs: list[StepCosts]) -> Array:
        step = generated_step(shape.schedule, shape.microbatches, shape.overlaps_transfers)
        # By row, configuration and case.
        fields = [np.stack(each, axis=1) for each in zip(*costs)]
        # Most uncertainties do not bear on a given configuration, and their cases need no run.
        is_run = np.any([(field != field[..., :1]).any(axis=0) for field in fields], axis=0)
        is_run[:, 0] = True
        steps_ms = np.zeros(is_run.shape)
        steps_ms[is_run] = step.step_ms(
            StepCosts(*(field[:, is_run] for field in fields)), shape.microbatches
        )
        steps_ms = np.where(is_run, steps_ms, steps_ms[:, :1])
        spread = self._measured.spread
        if math.hypot(*spread) > _LEAST_SPREAD:
            # A larger microbatch evens out its samples.
            evening = math.sqrt(self._current.micro_batch_size / shape.micro_batch_size)
            spread = spread._replace(between_microbatches=spread.between_microbatches * evening)
            likeliest = StepCosts(*(field[..., 0] for field in fields))
            drawn_ms = uneven_ms(step, likeliest, shape.microbatches, shape.dp_size, spread)
            steps_ms *= (drawn_ms / steps_ms[:, 0])[:, None]
        return steps_ms

    def _estimate(self, configuration: Configuration, modelled_ms: Array) -> Estimate:
        current = self._current
        if configuration == current:
            return Estimate(self.measured_ms, self.measured_ms, self.measured_ms)
        by_case_ms = (
            self._outside_ms + (self.measured_ms - self._outside_ms) * modelled_ms / self._modelled_ms
        )
        predicted = estimate(by_case_ms, self._margin(configuration, by_case_ms[0]), _LEAST_MARGIN)
        if TimeNote.LOADER_BOUND in self.notes:
            loading_ms = (
                self.measured_ms * _samples_per_replica(configuration) / _samples_per_replica(current)
            )
            return predicted._replace(high=max(predicted.high, loading_ms))
        return predicted

    def _margin(self, configuration: Configuration, predicted_ms: float) -> float:
        """As a share of the step: what the cases do not cover."""
        current, shape = self._current, _shape(configuration)
        # That a device's work grows with its samples is no uncertain change.
        work = (
            _samples_per_replica(configuration)
            / _samples_per_replica(current)
            * current.stages
            / configuration.stages
        )
        change = min(abs(1 - predicted_ms / (self.measured_ms * each)) for each in (1, work))
        of_unexplained = change + _UNEXPLAINED_SHARE * (shape != _shape(current))
        if TimeNote.NO_TRANSFER_TIMES in self.notes:
            of_unexplained += abs(configuration.chunks / current.chunks - 1)
        may_be_unsettled = shape.overlaps_transfers and len(set(configuration.placement.layers[1:-1])) > 1
        unplayed = 1 - played_microbatches(shape.schedule, shape.microbatches, True) / shape.microbatches
        return math.hypot(
            2 * self._measured.step_error,
            _FIRST_STEP_MARGIN * (TimeNote.ONLY_FIRST_STEP in self.notes),
            _MARGIN_OF_CHANGE * change,
            self._unexplained * of_unexplained,
            _UNSETTLED_MARGIN * unplayed * may_be_unsettled,
        )


def _samples_per_replica(configuration: Configuration) -> float:
    return configuration.global_batch_size / configuration.dp_size


def _shape(configuration: Configuration) -> _Shape:
    return _Shape(
        schedule_for(configuration.stages, configuration.chunks, configuration.microbatch_group),
        configuration.microbatches,
        overlaps_transfers(configuration),
        configuration.dp_size,
        configuration.micro_batch_size,
    )
