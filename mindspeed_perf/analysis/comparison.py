"""What changed between two runs, and whether each difference exceeds the noise."""

from __future__ import annotations

import enum
import math
import os
from dataclasses import dataclass, replace

import numpy as np

from mindspeed_perf.analysis.changed_settings import (
    ChangedSetting,
    arguments_not_compared,
    changed_settings,
    has_every_argument,
)
from mindspeed_perf.analysis.difference import BETWEEN_LAUNCHES, FEWEST_STEPS, Difference, difference
from mindspeed_perf.analysis.noise import margin
from mindspeed_perf.analysis.notes import Note, PlainNote
from mindspeed_perf.analysis.numbers import float_or_none, largest, mean, ratio
from mindspeed_perf.analysis.rate_difference import Work, rate_difference
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.summary import (
    PHASES,
    Summary,
    phases,
    step_samples,
    step_times_ms,
    step_tokens,
    summarize,
)

#: The chance that noise within the runs raises any alarm, shared among all the figures compared.
_FALSE_ALARMS = 0.05
# Short phases are bound by the host, and differ between launches by more than their share.
_LEAST_SHARE_OF_STEP = 0.005
# Of both tails, so 5% in the one that a gate looks at.
_WRONG_BOUNDS = 0.1
_SAME_WORK = 0.001


class Unit(enum.Enum):
    TOKENS = "tokens"
    SAMPLES = "samples"


@dataclass(frozen=True)
class Throughput:
    """In the unit that is fair to both runs."""

    unit: Unit
    figure: Difference
    #: What a mean step of B holds, over what one of A does.
    work_ratio: float
    #: The error of `loss` on one side, at 95%, from the noise within the runs. NaN with too few steps.
    margin: float

    @property
    def loss(self) -> float:
        return -(self.figure.change_fraction or 0.0)

    @property
    def largest_loss(self) -> float:
        return self.loss + self.margin

    @property
    def is_same_work(self) -> bool:
        return _is_same(1, self.work_ratio)


@dataclass(frozen=True)
class StageComparison:
    #: None for all stages together.
    stage: int | None
    #: For each of PHASES.
    phase_ms: dict[str, Difference]
    #: Of A and of B.
    peak_memory_bytes: tuple[float | None, float | None]


@dataclass(frozen=True)
class Comparison:
    a: Summary
    b: Summary
    settings: list[ChangedSetting]
    #: False if the jobs may differ in arguments that a run did not record.
    has_every_argument: bool
    arguments_not_compared: list[str]
    step_ms: Difference
    samples_per_second: Difference
    tokens_per_second: Difference
    #: None if the runs have no fair unit in common.
    throughput: Throughput | None
    sequence_lengths_differ: bool
    #: Only if the numbers of devices are known to differ.
    throughput_per_device: Difference | None
    latest_launch_of_b_trained: bool
    all_stages: StageComparison
    stages: list[StageComparison]
    notes: list[Note]


@dataclass(frozen=True)
class NoteOnRun(Note):
    #: "A" or "B".
    label: str
    note: Note


@dataclass(frozen=True)
class TooFewSteps(Note):
    analysed: int


@dataclass(frozen=True)
class IncompleteArguments(Note):
    is_trace: bool


@dataclass(frozen=True)
class IsDown(Note):
    state: str
    #: None before the first step.
    step: int | None


@dataclass(frozen=True)
class SharedSteps(Note):
    first: int
    last: int


class _Side:
    """One run's figures, step by step."""

    def __init__(self, run: StepTable, rows: Array) -> None:
        self.summary = summarize(run, rows)
        run, rows = run.latest_configuration(rows)
        self.run = run
        self.step_ms = step_times_ms(run, rows)
        if run.coverage.totals is not None:
            # A sample misses rare stalls. It gives the noise, and the roll-ups give the means.
            self.step_ms = self.step_ms * ratio(run.coverage.totals.mean_step_ms, mean(self.step_ms))
        self.work = {
            Unit.TOKENS: _work(step_tokens(run, rows), self.step_ms, self.summary.tokens_per_second, run),
            Unit.SAMPLES: _work(step_samples(run, rows), self.step_ms, self.summary.samples_per_second, run),
        }
        self.batch_size = mean(step_samples(run, rows))
        self._phases = phases(run, rows)
        self._stage_of = np.array([place.stage for place in run.ranks])

    def phase_ms(self, phase: str, stage: int | None) -> Array:
        values = self._phases[phase]
        return np.asarray(mean(values if stage is None else values[:, self._stage_of == stage], axis=1))

    def peak_bytes(self, stage: int | None) -> float | None:
        stages = [entry for entry in self.summary.stages if stage in (None, entry.stage)]
        return float_or_none(largest([entry.peak_memory_bytes or math.nan for entry in stages]))


def _work(amounts: Array, step_ms: Array, per_second: float | None, run: StepTable) -> Work:
    work = Work(amounts, step_ms)
    if run.coverage.totals is None:
        return work
    return Work(amounts * ratio(per_second or math.nan, mean(work.rates)), step_ms)


def compare(run_a: StepTable, rows_a: Array, run_b: StepTable, rows_b: Array) -> Comparison:
    a, b = _Side(run_a, rows_a), _Side(run_b, rows_b)
    run_a, run_b = a.run, b.run
    stages = []
    if run_a.layout.stages == run_b.layout.stages:
        stages = sorted({place.stage for place in run_a.ranks + run_b.ranks})
    # Half for the step, whose three figures move together, and half for its phases.
    step_chance = _FALSE_ALARMS / 2
    phase_chance = _FALSE_ALARMS / 2 / (len(PHASES) * (len(stages) + 1))
    microbatches = a.summary.microbatches, b.summary.microbatches
    rates = {unit: rate_difference(a.work[unit], b.work[unit], step_chance) for unit in Unit}
    throughput = _throughput(a, b, rates)
    step_ms = difference(a.step_ms, b.step_ms, step_chance)
    if _is_same(a.batch_size, b.batch_size):
        step_ms = _in_agreement(step_ms, rates[Unit.SAMPLES])
    elif throughput is not None and throughput.is_same_work:
        step_ms = _in_agreement(step_ms, throughput.figure)
    return Comparison(
        a=a.summary,
        b=b.summary,
        settings=changed_settings(run_a.header, run_b.header, microbatches),
        has_every_argument=has_every_argument(run_a.header) and has_every_argument(run_b.header),
        arguments_not_compared=arguments_not_compared(run_a.header, run_b.header),
        step_ms=step_ms,
        samples_per_second=rates[Unit.SAMPLES],
        tokens_per_second=rates[Unit.TOKENS],
        throughput=throughput,
        sequence_lengths_differ=_sequence_lengths_differ(a, b),
        throughput_per_device=None if throughput is None else _per_device(a, b, throughput.unit, step_chance),
        latest_launch_of_b_trained=len(run_b.launches[-1].steps) > 0,
        all_stages=_compare_stage(a, b, None, phase_chance),
        stages=[_compare_stage(a, b, stage, phase_chance) for stage in stages],
        notes=_notes(a, b),
    )


def _sequence_lengths_differ(a: _Side, b: _Side) -> bool:
    before, after = (side.run.header.arguments.get("seq_length") for side in (a, b))
    return None not in (before, after) and before != after


def _throughput(a: _Side, b: _Side, rates: dict[Unit, Difference]) -> Throughput | None:
    """Tokens where they were counted, since samples can differ in length."""
    fair = [Unit.TOKENS] if _sequence_lengths_differ(a, b) else [Unit.TOKENS, Unit.SAMPLES]
    measured = [unit for unit in fair if rates[unit].a and rates[unit].b]
    if not measured:
        return None
    unit = next((unit for unit in measured if rates[unit].noise is not None), measured[0])
    before, after = a.work[unit].rates, b.work[unit].rates
    error = math.nan if rates[unit].noise is None else margin(before, after, _WRONG_BOUNDS)
    work_ratio = ratio(mean(after) * mean(b.step_ms), mean(before) * mean(a.step_ms))
    return Throughput(unit, rates[unit], work_ratio, ratio(error, mean(before)))


def _per_device(a: _Side, b: _Side, unit: Unit, alarm_chance: float) -> Difference | None:
    devices = a.run.layout.world_size, b.run.layout.world_size
    # A trace may leave ranks out.
    if devices[0] == devices[1] or a.run.trace is not None or b.run.trace is not None:
        return None
    before, after = (
        Work(side.work[unit].amounts / count, side.step_ms) for side, count in zip((a, b), devices)
    )
    return rate_difference(before, after, alarm_chance)


def _in_agreement(step_ms: Difference, per_second: Difference) -> Difference:
    """With the same work in a step, the two are one measurement. Two tests of it could disagree."""
    if per_second.noise is None or not per_second.a or step_ms.b is None:
        return step_ms
    noise = float_or_none(per_second.noise / per_second.a * step_ms.b)
    return replace(step_ms, noise=noise, exceeds_noise=per_second.exceeds_noise)


def _is_same(a: float, b: float) -> bool:
    return abs(ratio(b, a) - 1) < _SAME_WORK


def _compare_stage(a: _Side, b: _Side, stage: int | None, alarm_chance: float) -> StageComparison:
    step_ms = largest([mean(a.step_ms), mean(b.step_ms)])
    phase_ms = {}
    for phase in PHASES:
        # Communication holds the waiting, so it takes up whatever any other rank gains or loses.
        share = BETWEEN_LAUNCHES if phase == "communication" else _LEAST_SHARE_OF_STEP
        before, after = a.phase_ms(phase, stage), b.phase_ms(phase, stage)
        phase_ms[phase] = difference(before, after, alarm_chance, least_noise=share * step_ms)
    return StageComparison(stage, phase_ms, (a.peak_bytes(stage), b.peak_bytes(stage)))


def _notes(a: _Side, b: _Side) -> list[Note]:
    notes: list[Note] = []
    for label, side in (("A", a), ("B", b)):
        own = list(side.summary.notes)
        if groups := side.summary.health.groups:
            own.append(IsDown(side.summary.health.state, groups[0].position.step))
        if side.summary.analysed_steps.count < FEWEST_STEPS:
            own.append(TooFewSteps(side.summary.analysed_steps.count))
        if not has_every_argument(side.run.header):
            own.append(IncompleteArguments(is_trace=not side.run.header.format))
        notes += [NoteOnRun(label, note) for note in own]
    if a.run.layout.stages != b.run.layout.stages:
        notes.append(PlainNote.STAGE_COUNTS_DIFFER)
    if abs(ratio(b.batch_size, a.batch_size) - 1) >= _SAME_WORK:
        notes.append(PlainNote.BATCH_SIZES_DIFFER)
    return notes + _shared_steps(a.summary, b.summary)


def _shared_steps(a: Summary, b: Summary) -> list[Note]:
    if os.path.realpath(a.title) != os.path.realpath(b.title):
        return []
    first = max(side.analysed_steps.first or 0 for side in (a, b))
    last = min(side.analysed_steps.last or 0 for side in (a, b))
    return [SharedSteps(first, last)] if first < last else []
