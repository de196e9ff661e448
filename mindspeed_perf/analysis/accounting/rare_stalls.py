"""A long run's sample holds too many stalls or too few. The slowest steps say of which kind they are."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.accounting.parts import Part, Parts
from mindspeed_perf.analysis.host_time import host_work_ms
from mindspeed_perf.analysis.numbers import largest, mean, median
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.summary import step_times_ms

_FEWEST_STALLS, _LEAST_OF_THE_SLOWEST = 3, 0.8


def recount_rare_stalls(run: StepTable, rows: Array, parts: Parts) -> None:
    """If one part explains nearly all of the slowest steps, the totals give it what those really cost."""
    totals, outliers = run.coverage.totals, run.coverage.outlier_rows
    if totals is None or len(rows) < len(run.rows(run.window)):
        return
    step_ms = step_times_ms(run, rows)
    usual_ms = median(step_ms)
    excess_ms = step_times_ms(run, outliers) - usual_ms
    is_slow = excess_ms > usual_ms
    every_row = np.arange(len(run.steps))
    follows = np.diff(run.steps, prepend=-1) == 1
    for part, by_rank_ms in (
        (Part.HOST_WORK, host_work_ms(run, every_row)),
        (Part.DATA_WAIT, run.table["data_ms"]),
    ):
        stall_ms = np.nan_to_num(largest(by_rank_ms, axis=1))
        # After one rank's stall the others may wait in the next step.
        stall_ms = np.maximum(stall_ms, np.roll(stall_ms, 1) * follows)
        stalls, is_calm = (is_slow & (stall_ms[outliers] > excess_ms / 2)).sum(), stall_ms[rows] <= usual_ms
        if stalls >= max(_FEWEST_STALLS, _LEAST_OF_THE_SLOWEST * is_slow.sum()) and is_calm.mean() > 0.5:
            parts[part] = max(0.0, (parts.get(part) or 0.0) + totals.mean_step_ms - float(mean(step_ms)))
            return
