"""What changed between two runs, and whether each difference exceeds the noise."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.changed_settings import (
    ChangedSetting,
    arguments_not_compared,
    changed_settings,
    has_every_argument,
)
from mindspeed_perf.analysis.difference import BETWEEN_LAUNCHES, FEWEST_STEPS, Difference, difference, rate
from mindspeed_perf.analysis.notes import Note, PlainNote
from mindspeed_perf.analysis.numbers import float_or_none, largest, mean, median, ratio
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


class _Side:
    """One run's figures, step by step."""

    def __init__(self, run: StepTable, rows: Array) -> None:
        self.summary = summarize(run, rows)
        run, rows = run.latest_configuration(rows)
        self.run = run
        self.step_ms = step_times_ms(run, rows)
        if run.coverage.totals is not None:
            # A sample misses rare stalls. It gives the noise, and the roll-ups give the mean.
            self.step_ms = self.step_ms * ratio(run.coverage.totals.mean_step_ms, mean(self.step_ms))
        self.samples = step_samples(run, rows)
        self.tokens = step_tokens(run, rows)
        self._phases = phases(run, rows)
        self._stage_of = np.array([place.stage for place in run.ranks])

    def phase_ms(self, phase: str, stage: int | None) -> Array:
        values = self._phases[phase]
        return np.asarray(mean(values if stage is None else values[:, self._stage_of == stage], axis=1))

    def peak_bytes(self, stage: int | None) -> float | None:
        stages = [entry for entry in self.summary.stages if stage in (None, entry.stage)]
        return float_or_none(largest([entry.peak_memory_bytes or math.nan for entry in stages]))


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
    return Comparison(
        a=a.summary,
        b=b.summary,
        settings=changed_settings(run_a.header, run_b.header, microbatches),
        has_every_argument=has_every_argument(run_a.header) and has_every_argument(run_b.header),
        arguments_not_compared=arguments_not_compared(run_a.header, run_b.header),
        step_ms=difference(a.step_ms, b.step_ms, step_chance),
        samples_per_second=difference(rate(a.samples, a.step_ms), rate(b.samples, b.step_ms), step_chance),
        tokens_per_second=difference(rate(a.tokens, a.step_ms), rate(b.tokens, b.step_ms), step_chance),
        all_stages=_compare_stage(a, b, None, phase_chance),
        stages=[_compare_stage(a, b, stage, phase_chance) for stage in stages],
        notes=_notes(a, b),
    )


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
        if side.summary.analysed_steps.count < FEWEST_STEPS:
            own.append(TooFewSteps(side.summary.analysed_steps.count))
        if not has_every_argument(side.run.header):
            own.append(IncompleteArguments(is_trace=not side.run.header.format))
        notes += [NoteOnRun(label, note) for note in own]
    if a.run.layout.stages != b.run.layout.stages:
        notes.append(PlainNote.STAGE_COUNTS_DIFFER)
    if abs(median(a.samples) - median(b.samples)) > 0:
        notes.append(PlainNote.BATCH_SIZES_DIFFER)
    return notes
