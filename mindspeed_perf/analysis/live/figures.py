"""The figures of a snapshot that describe the latest steps."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from mindspeed_perf.analysis.accounting import time_fractions
from mindspeed_perf.analysis.accounting.efficiency import efficiency
from mindspeed_perf.analysis.accounting.job_time import JobTime
from mindspeed_perf.analysis.accounting.parts import Part
from mindspeed_perf.analysis.job_facts import launch_options, rank_attribute
from mindspeed_perf.analysis.live.snapshot import MemoryHeadroom, RankPace, Snapshot, Step
from mindspeed_perf.analysis.numbers import float_or_none, int_or_none, largest, mean, median, ratio
from mindspeed_perf.analysis.restarts import step_ends_s
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.summary import (
    per_second,
    phases,
    step_samples,
    step_times_ms,
    step_tokens,
    without_detail_steps,
)

HISTORY_STEPS = 240
_CURRENT_STEPS = 10
_SLOWEST_RANKS = 5


def with_figures(snapshot: Snapshot, peak_tflops: float | None) -> Snapshot:
    job, summary, diagnosis = snapshot.run, snapshot.summary, snapshot.diagnosis
    if job is None or snapshot.rows is None or summary is None or diagnosis is None:
        return snapshot
    run, rows = job.latest_configuration(snapshot.rows)
    planned_steps = launch_options(run).planned_steps
    snapshot = replace(
        snapshot,
        goodput_fraction=summary.job_time.goodput_fraction,
        time_fractions=time_fractions(summary.job_time, diagnosis.step_parts_ms),
        planned_steps=planned_steps,
    )
    if not len(rows):
        return snapshot
    rows = without_detail_steps(run, rows[-_CURRENT_STEPS:])
    step_ms = step_times_ms(run, rows)
    samples_per_second = per_second(step_samples(run, rows), step_ms)
    steps_left = math.nan if planned_steps is None else planned_steps - int(run.steps[-1])
    time_left_s = steps_left * mean(step_ms) / 1e3 * _with_pauses(summary.job_time)
    return replace(
        snapshot,
        samples_per_second=samples_per_second,
        tokens_per_second=per_second(step_tokens(run, rows), step_ms),
        mfu_fraction=efficiency(run, samples_per_second, peak_tflops).mfu_fraction,
        time_left_s=float_or_none(time_left_s) if steps_left >= 0 else None,
        memory=_headroom(run, rows),
        slowest_ranks=_slowest_ranks(run, rows),
    )


def extended_history(history: list[Step], run: StepTable, analysed: Array) -> list[Step]:
    """Up to the last analysed row. Steps that a restart has abandoned leave it."""
    if not len(analysed):
        return []
    gaps = np.flatnonzero(np.diff(run.steps[: analysed[-1] + 1]) > 1)
    rows = np.arange(gaps[-1] + 1 if len(gaps) else 0, analysed[-1] + 1)[-HISTORY_STEPS:]
    ends_s = median(step_ends_s(lambda name: run.table[name][rows]), axis=1)
    columns = (run.steps[rows], step_times_ms(run, rows), mean(run.table["loss"][rows], axis=1), ends_s)
    latest = [
        Step(int(step), float_or_none(step_ms), float_or_none(loss), float_or_none(end_s))
        for step, step_ms, loss, end_s in zip(*columns)
    ]
    return [*(step for step in history if step.number < latest[0].number), *latest][-HISTORY_STEPS:]


def _with_pauses(job: JobTime) -> float:
    """What checkpoints and evaluations have multiplied the time of steps by."""
    paused_s = sum(job.outside_steps_s.get(part) or 0.0 for part in (Part.CHECKPOINT, Part.EVALUATION))
    return 1 + float(np.nan_to_num(ratio(paused_s, job.productive_s or 0.0)))


def _headroom(run: StepTable, rows: Array) -> MemoryHeadroom | None:
    allocated_bytes = largest(run.table["peak_allocated_bytes"][rows], axis=0)
    if np.isnan(allocated_bytes).all():
        return None
    column = int(np.nanargmax(allocated_bytes - [place.total_bytes or 0 for place in run.ranks]))
    reserved_bytes = int_or_none(largest(run.table["peak_reserved_bytes"][rows, column]))
    return MemoryHeadroom(run.ranks[column], int(allocated_bytes[column]), reserved_bytes)


def _slowest_ranks(run: StepTable, rows: Array) -> list[RankPace]:
    # Replicas may wait for each other in the loss function.
    own_ms = phases(run, rows)["compute"] - np.nan_to_num(run.table["loss_function_ms"][rows])
    compute_ms, stage_of = median(own_ms, axis=0), rank_attribute(run, "stage")
    usual_ms = np.full(len(compute_ms), median(compute_ms))
    for stage in np.flatnonzero(np.bincount(stage_of) > 1):
        stage_ms = compute_ms[stage_of == stage]
        # The median of two would hold half of the slow one's excess.
        usual_ms[stage_of == stage] = median(stage_ms) if len(stage_ms) > 2 else stage_ms.min()
    excess = compute_ms / np.where(usual_ms > 0, usual_ms, math.nan) - 1
    return [
        RankPace(run.ranks[column], float(compute_ms[column]), float(excess[column]))
        for column in np.argsort(-excess, kind="stable")[:_SLOWEST_RANKS]
        if np.isfinite(excess[column])
    ]
