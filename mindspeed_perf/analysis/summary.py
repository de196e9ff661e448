"""The figures of a run's report, from its step files alone."""

from __future__ import annotations

import math

import numpy as np

from mindspeed_perf.analysis import liveness, restarts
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
from mindspeed_perf.analysis.sources.rank_log import Array, Json
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.schema.spans import COMMUNICATION_KEYS

SCHEDULES_WITH_A_FORMULA = ("none", "1f1b", "interleaved")


def phases(run: StepTable, rows: Array) -> dict[str, Array]:
    """Milliseconds by step and rank. No moment counts in two of them."""
    table = {name: column[rows] for name, column in run.table.items() if name.endswith("_ms")}
    ran = table["forward_ms"] + table["backward_ms"]
    return {
        # A loop that calls no timers has a step time and nothing more.
        "compute": np.where(ran > 0, ran, math.nan),
        "data": table["data_ms"],
        "communication": np.sum([table[f"{kind}_ms"] for kind in COMMUNICATION_KEYS], axis=0),
        "optimizer": table["optimizer_ms"],
    }


def step_times_ms(run: StepTable, rows: Array) -> Array:
    return np.asarray(median(run.table["step_ms"][rows], axis=1))


def bubble_fraction(stages: int, microbatches: float, chunks: int) -> float:
    """The share of a 1F1B schedule in which a stage is idle, with equal stages and free transfers."""
    return ratio(stages - 1, chunks * microbatches + stages - 1)


def summarize(run: StepTable, rows: Array) -> Json:
    step_ms = step_times_ms(run, rows)
    by_phase = phases(run, rows)
    first = run.ranks[0]
    counts = median(run.table["microbatches"][rows], axis=1)
    formula = [bubble_fraction(first.stages, count, run.chunks) for count in counts]
    in_schedule = by_phase["compute"] + np.nan_to_num(by_phase["data"] + run.table["param_wait_ms"][rows])
    schedule_ms = largest(run.table["pipeline_ms"][rows], axis=1)
    measured = 1 - ratio(mean(in_schedule), mean(schedule_ms)) if first.stages > 1 else 0.0
    missing = run.missing_ranks
    lacks_a_stage = len({place.stage for place in run.ranks}) < first.stages
    return {
        "ranks": len(run.ranks),
        "steps": len(run.steps),
        "missing_ranks": missing,
        "analysed_steps": {
            "count": len(rows),
            "first": int(run.steps[rows[0]]) if len(rows) else None,
            "last": int(run.steps[rows[-1]]) if len(rows) else None,
            "warm_up_left_out": int(run.warm_up.sum() - run.warm_up[rows].sum()),
        },
        "device": run.header.device_kind,
        "schedule": run.schedule,
        "layout": {
            **{"tp": first.tp_size, "pp": first.stages, "dp": first.dp_size, "cp": first.cp_size},
            **{"ep": first.ep_size, "chunks": run.chunks, "microbatches": int_or_none(median(counts))},
        },
        "step_ms": {
            "median": float_or_none(median(step_ms)),
            "p95": float_or_none(percentile(step_ms, q=95)),
        },
        "samples_per_second": _rate(median(run.table["batch_size"][rows], axis=1), step_ms),
        "tokens_per_second": _rate(step_tokens(run, rows), step_ms),
        "theoretical_bubble_fraction": float_or_none(mean(formula))
        if run.schedule in SCHEDULES_WITH_A_FORMULA
        else None,
        "measured_bubble_fraction": None if lacks_a_stage else float_or_none(measured),
        "overhead_fraction": float_or_none(
            ratio(largest(mean(run.table["overhead_ms"][rows], axis=0)), mean(step_ms))
        ),
        "stages": _stages(run, rows, by_phase),
        "job": restarts.history(run),
        "health": liveness.health(run),
        "notes": [*run.notes, *_gaps(run, missing), *_unmeasured(run, rows)],
    }


def _stages(run: StepTable, rows: Array, by_phase: dict[str, Array]) -> list[Json]:
    stage_of = np.array([place.stage for place in run.ranks])
    # An early stage waits inside the optimizer, for the gradient norm. The last to come does not.
    optimizer_work_ms = smallest(
        [mean(by_phase["optimizer"][:, stage_of == stage]) for stage in np.unique(stage_of)]
    )
    stages = []
    for stage in np.unique(stage_of):
        own = stage_of == stage
        ms = {name: mean(values[:, own]) for name, values in by_phase.items()}
        busy_ms = ms["compute"] + np.nan_to_num(ms["data"]) + optimizer_work_ms
        busy = ratio(busy_ms, mean(run.table["step_ms"][rows][:, own]))
        totals = [place.total_bytes or math.nan for place in run.ranks if place.stage == stage]
        # Peaks never fall, and the warm-up's count too.
        until = slice(0, rows[-1] + 1 if len(rows) else 0)
        stages.append(
            {
                "stage": int(stage),
                "ranks": int(own.sum()),
                **{f"{name}_ms": float_or_none(value) for name, value in ms.items()},
                "gc_ms": float_or_none(mean(run.table["host_gc_ms"][rows][:, own])),
                "idle_fraction": float_or_none(np.clip(1 - busy, 0, 1)),
                "peak_memory_bytes": int_or_none(largest(run.table["peak_allocated_bytes"][until, own])),
                "peak_reserved_bytes": int_or_none(largest(run.table["peak_reserved_bytes"][until, own])),
                "total_memory_bytes": int_or_none(smallest(totals)),
            }
        )
    return stages


def step_tokens(run: StepTable, rows: Array) -> Array:
    """Every rank of a replica that reads data reads the same batch."""
    replica_of = np.array([place.dp_rank for place in run.ranks])
    if len(set(replica_of)) < run.ranks[0].dp_size:
        return np.full(len(rows), math.nan)
    tokens = run.table["tokens"][rows]
    return np.asarray(sum(largest(tokens[:, replica_of == replica], axis=1) for replica in set(replica_of)))


def _rate(amounts: Array, step_ms: Array) -> float | None:
    both = np.isfinite(amounts) & np.isfinite(step_ms)
    return float_or_none(ratio(amounts[both].sum() * 1e3, step_ms[both].sum()))


def _gaps(run: StepTable, missing: list[int]) -> list[str]:
    notes = []
    if missing:
        notes.append(f"No records from {liveness.ranks_text(missing)}; the figures cover the other ranks.")
    if not len(run.steps):
        notes.append("No step has finished yet.")
    logs = [log for launch in run.launches for log in launch.logs.values()]
    dropped = [log.place.rank for log in logs if liveness.dropped_steps(log)]
    if dropped:
        most = max(map(liveness.dropped_steps, logs))
        notes.append(
            f"The disk failed or lagged for {liveness.ranks_text(dropped)}: up to {most} steps were dropped."
        )
    return notes


def _unmeasured(run: StepTable, rows: Array) -> list[str]:
    notes = []
    graphs = run.table["graph"][rows] > 0
    if graphs.any():
        notes.append(
            "Steps replay as one CUDA graph, which hides their forwards, backwards and transfers. "
            "To see those, run a few steps without the graph."
        )
    untimed = np.isnan(run.table["forward_ms"][rows] + run.table["backward_ms"][rows])
    recorded = np.isfinite(run.table["step_ms"][rows]) & ~graphs
    # The last step may have ended before its device did.
    if run.trace is None and (untimed & recorded)[:-1].any():
        notes.append(
            "Some steps lack device times. If the job's log says that all device events were in use, "
            "raise MINDSPEED_PERF_EVENTS."
        )
    if len(rows) and run.trace is None and np.isnan(run.table["data_ms"][rows]).all():
        notes.append("Data wait is not measured: the loader is read where no hook sees it.")
    return notes
