"""The time in which a rank's device had nothing to do, because its host was busy outside every span."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.job_facts import schedule_of
from mindspeed_perf.analysis.sources.figures import COMMUNICATION
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable


def between_steps_ms(run: StepTable, rows: Array) -> Array:
    """By step and column: from the end of `train_step` to the next step."""
    return np.asarray(np.maximum(run.table["step_ms"][rows] - run.table["train_ms"][rows], 0))


def host_work_ms(run: StepTable, rows: Array) -> Array:
    """By step and column, without collections and cleanings. NaN where it cannot be told from waiting.

    A rank that waits for another does so inside a transfer or a sync, so that time is not in here.
    """
    table = run.table
    compute_ms = table["forward_ms"][rows] + table["backward_ms"][rows]
    if run.trace is not None:
        return np.full(compute_ms.shape, np.nan)
    optimizer_ms, data_ms = table["optimizer_ms"][rows], np.nan_to_num(table["data_ms"][rows])
    spans_ms = compute_ms + optimizer_ms + data_ms + sum(table[name][rows] for name in COMMUNICATION)
    idle_ms = np.where(compute_ms > 0, table["step_ms"][rows] - spans_ms, np.nan)
    # A CUDA graph hides its spans. Its host waits for the device in the optimizer, but not for all of that.
    after_ms = between_steps_ms(run, rows) - optimizer_ms
    idle_ms = np.where((table["graph"][rows] > 0) & (optimizer_ms > 0), after_ms, idle_ms)
    if schedule_of(run) is None:  # It may wait for its peers where no timer sees that.
        idle_ms = np.minimum(idle_ms, between_steps_ms(run, rows))
    return np.asarray(np.maximum(idle_ms - host_pauses_ms(run, rows), 0))


def host_pauses_ms(run: StepTable, rows: Array) -> Array:
    """By step and column: garbage collections and memory cleanings."""
    return np.asarray(np.nan_to_num(run.table["host_gc_ms"][rows] + run.table["host_cleaning_ms"][rows]))
