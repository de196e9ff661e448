"""The figures of a run's report, from its step files alone."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis import gaps
from mindspeed_perf.analysis.accounting.efficiency import Efficiency, efficiency
from mindspeed_perf.analysis.accounting.evaluation import costly_evaluation
from mindspeed_perf.analysis.accounting.job_time import JobTime, job_time
from mindspeed_perf.analysis.accounting.user_timers import UserTimer, user_timers
from mindspeed_perf.analysis.configuration_changes import ConfigurationChange, configuration_changes
from mindspeed_perf.analysis.health import Health, check_health
from mindspeed_perf.analysis.notes import Note, PlainNote
from mindspeed_perf.analysis.numbers import (
    float_or_none,
    int_or_none,
    largest,
    mean,
    median,
    percentile,
    ratio,
    smallest,
)
from mindspeed_perf.analysis.restarts import JobHistory, job_history
from mindspeed_perf.analysis.simulation.schedules import schedule_named
from mindspeed_perf.analysis.sources.figures import COMMUNICATION, Figure
from mindspeed_perf.analysis.sources.job_steps import is_inside
from mindspeed_perf.analysis.sources.overview import Totals
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.schema.layout import Layout

PHASES = ("compute", "data", "communication", "optimizer")


@dataclass(frozen=True)
class AnalysedSteps:
    count: int
    first: int | None
    last: int | None
    warm_up_left_out: int


@dataclass(frozen=True)
class StageSummary:
    """Times are means per step and rank."""

    stage: int
    ranks: int
    #: For each of PHASES.
    phase_ms: dict[str, float | None]
    #: The part of the optimizer's time in which it waits for another stage.
    optimizer_wait_ms: float | None
    gc_ms: float | None
    idle_fraction: float | None
    peak_memory_bytes: int | None
    peak_reserved_bytes: int | None
    total_memory_bytes: int | None


@dataclass(frozen=True)
class Summary:
    """docs/report.md defines the figures. One that was not measured is None."""

    title: str
    ranks: int
    steps: int
    missing_ranks: list[int]
    analysed_steps: AnalysedSteps
    device: str | None
    layout: Layout
    microbatches: int | None
    median_step_ms: float | None
    p95_step_ms: float | None
    samples_per_second: float | None
    tokens_per_second: float | None
    theoretical_bubble_fraction: float | None
    measured_bubble_fraction: float | None
    overhead_fraction: float | None
    stages: list[StageSummary]
    job: JobHistory
    configuration_changes: list[ConfigurationChange]
    job_time: JobTime
    efficiency: Efficiency
    timers: list[UserTimer]
    health: Health
    #: False if `--steps` ends before the job's latest step.
    reaches_the_end: bool
    cannot_tell: gaps.CannotTell | None
    notes: list[Note]


def summarize(
    job: StepTable, job_rows: Array, peak_tflops: float | None = None, health: Health | None = None
) -> Summary:
    """The figures of steps describe the latest configuration, since a mix of several describes none."""
    run, rows = job.latest_configuration(job_rows)
    step_ms = step_times_ms(run, rows)
    usual_ms = step_times_ms(run, without_detail_steps(run, rows))
    by_phase = phases(run, rows)
    microbatches = median(run.table["microbatches"][rows], axis=1)
    overhead_ms = largest(mean(run.table["overhead_ms"][rows], axis=0))
    totals = run.coverage.totals or Totals(
        len(rows),
        mean(step_ms),
        per_second(step_samples(run, rows), step_ms),
        per_second(step_tokens(run, rows), step_ms),
    )
    spent = job_time(job, job_rows)
    health = health or check_health(run.launches)
    return Summary(
        title=run.title,
        ranks=len(run.ranks),
        steps=len(run.coverage.job_steps),
        missing_ranks=run.missing_ranks,
        analysed_steps=_analysed_steps(run, rows),
        device=run.header.device_kind,
        layout=run.layout,
        microbatches=int_or_none(median(microbatches)),
        median_step_ms=float_or_none(median(usual_ms)),
        p95_step_ms=float_or_none(percentile(usual_ms, q=95)),
        samples_per_second=totals.samples_per_second,
        tokens_per_second=totals.tokens_per_second,
        theoretical_bubble_fraction=_theoretical_bubble(run.layout, microbatches),
        measured_bubble_fraction=_measured_bubble(run, rows, by_phase),
        overhead_fraction=float_or_none(ratio(overhead_ms, mean(step_ms))),
        stages=_stages(run, rows, by_phase),
        job=job_history(job),
        configuration_changes=configuration_changes(job),
        job_time=spent,
        efficiency=efficiency(run, totals.samples_per_second, peak_tflops),
        timers=user_timers(run, rows),
        health=health,
        reaches_the_end=job.reaches_the_end,
        cannot_tell=gaps.why_steps_are_outdated(job, health.state) or gaps.why_cannot_tell(run, rows),
        notes=[
            *run.notes,
            *([PlainNote.LATEST_CONFIGURATION] if len(rows) < len(job_rows) else []),
            *gaps.missing_records(run),
            *gaps.missing_measurements(run, rows),
            *costly_evaluation(job, job_rows, spent),
        ],
    )


def phases(run: StepTable, rows: Array) -> dict[str, Array]:
    """For each of PHASES, milliseconds by step and rank. No moment counts in two of them."""
    table = run.table
    compute_ms = table["forward_ms"][rows] + table["backward_ms"][rows]
    return {
        # A loop that calls no timers has a step time and nothing more.
        "compute": np.where(compute_ms > 0, compute_ms, math.nan),
        "data": table["data_ms"][rows],
        "communication": np.asarray(sum(table[name][rows] for name in COMMUNICATION)),
        "optimizer": table["optimizer_ms"][rows],
    }


def step_times_ms(run: StepTable, rows: Array) -> Array:
    return np.asarray(median(run.table["step_ms"][rows], axis=1))


def without_detail_steps(run: StepTable, rows: Array) -> Array:
    """Their hooks make them longer. They stay if there are no others."""
    plain = rows[~(run.table["detail_step"][rows] > 0).any(axis=1)]
    return np.asarray(plain if len(plain) else rows)


def step_samples(run: StepTable, rows: Array) -> Array:
    return np.asarray(median(run.table["batch_size"][rows], axis=1))


def step_tokens(run: StepTable, rows: Array) -> Array:
    """Every rank of a replica that reads data reads the same batch."""
    replica_of = np.array([place.dp_rank for place in run.ranks])
    replicas = np.unique(replica_of)
    if len(replicas) < run.layout.dp_size:
        return np.full(len(rows), math.nan)
    tokens = run.table["tokens"][rows]
    return np.asarray(sum(largest(tokens[:, replica_of == replica], axis=1) for replica in replicas))


def _analysed_steps(run: StepTable, rows: Array) -> AnalysedSteps:
    warm_up_left_out = int(run.coverage.warm_up_steps - run.warm_up[rows].sum())
    if not len(rows):
        return AnalysedSteps(0, None, None, warm_up_left_out)
    return AnalysedSteps(len(rows), int(run.steps[rows[0]]), int(run.steps[rows[-1]]), warm_up_left_out)


def per_second(amounts: Array, step_ms: Array) -> float | None:
    both = np.isfinite(amounts) & np.isfinite(step_ms)
    return float_or_none(ratio(amounts[both].sum() * 1e3, step_ms[both].sum()))


def _theoretical_bubble(layout: Layout, microbatches: Array) -> float | None:
    schedule = schedule_named(layout.schedule, layout.stages, layout.chunks)
    if schedule is None:
        return None
    by_step = [schedule.bubble_fraction(count) for count in microbatches]
    return float_or_none(mean(by_step))


def _measured_bubble(run: StepTable, rows: Array, by_phase: dict[str, Array]) -> float | None:
    if run.layout.stages == 1:
        return 0.0
    if len({place.stage for place in run.ranks}) < run.layout.stages:
        return None
    busy_ms = by_phase["compute"] + np.nan_to_num(by_phase["data"] + run.table["param_wait_ms"][rows])
    schedule_ms = largest(run.table["pipeline_ms"][rows], axis=1)
    return float_or_none(1 - ratio(mean(busy_ms), mean(schedule_ms)))


def _peaks(run: StepTable, rows: Array, of_process: Figure, of_step: Figure) -> Array:
    """By step and rank, warm-up included. The process's peak stands in for a step's own that is not known."""
    if not len(rows):
        return np.asarray(run.table[of_process][rows])
    counted = run.configurations(np.flatnonzero(is_inside(run.steps[: rows[-1] + 1], run.window)))[-1]
    peaks, own = run.table[of_process][counted], run.table[of_step][counted]
    if run.window[0] <= run.launches[run.launch_of[counted[0]]].steps[0]:
        return np.asarray(peaks)
    return np.where(np.isnan(own), peaks, own)


def _stages(run: StepTable, rows: Array, by_phase: dict[str, Array]) -> list[StageSummary]:
    stage_of = np.array([place.stage for place in run.ranks])
    members = {int(stage): stage_of == stage for stage in np.unique(stage_of)}
    # An early stage waits inside the optimizer, for the gradient norm. The last to come does not.
    optimizer_work_ms = smallest([mean(by_phase["optimizer"][:, own]) for own in members.values()])
    step_ms, gc_ms = run.table["step_ms"][rows], run.table["host_gc_ms"][rows]
    allocated = _peaks(run, rows, "peak_allocated_bytes", "step_peak_allocated_bytes")
    reserved = _peaks(run, rows, "peak_reserved_bytes", "step_peak_reserved_bytes")
    stages = []
    for stage, own in members.items():
        phase_ms = {name: mean(values[:, own]) for name, values in by_phase.items()}
        busy_ms = phase_ms["compute"] + np.nan_to_num(phase_ms["data"]) + optimizer_work_ms
        idle_fraction = np.clip(1 - ratio(busy_ms, mean(step_ms[:, own])), 0, 1)
        totals = [place.total_bytes or math.nan for place in run.ranks if place.stage == stage]
        stages.append(
            StageSummary(
                stage=stage,
                ranks=int(own.sum()),
                phase_ms={name: float_or_none(value) for name, value in phase_ms.items()},
                optimizer_wait_ms=float_or_none(phase_ms["optimizer"] - optimizer_work_ms),
                gc_ms=float_or_none(mean(gc_ms[:, own])),
                idle_fraction=float_or_none(idle_fraction),
                peak_memory_bytes=int_or_none(largest(allocated[:, own])),
                peak_reserved_bytes=int_or_none(largest(reserved[:, own])),
                total_memory_bytes=int_or_none(smallest(totals)),
            )
        )
    return stages
