"""Evaluation is work that the user asked for, so a costly one gets a note and is no fault."""

from __future__ import annotations

from dataclasses import dataclass

from mindspeed_perf.analysis.accounting.job_time import JobTime
from mindspeed_perf.analysis.accounting.parts import Part
from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.numbers import ratio
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable

_LEAST_SHARE = 0.1


@dataclass(frozen=True)
class CostlyEvaluation(Note):
    #: Of the time in which the job was up.
    share: float


def costly_evaluation(run: StepTable, rows: Array, job: JobTime) -> list[Note]:
    """Nothing for a job that evaluates only at its end."""
    outside_s = {part: seconds or 0.0 for part, seconds in job.outside_steps_s.items()}
    up_s = job.total_s - outside_s.get(Part.STARTUP, 0.0) - outside_s.get(Part.RESTARTS, 0.0)
    share = ratio(outside_s.get(Part.EVALUATION, 0.0), up_s)
    is_sample = run.coverage.totals is not None
    recurs = is_sample or (run.table["evaluate_ms"][rows[:-1]] > 0).any()
    return [CostlyEvaluation(share)] if recurs and share >= _LEAST_SHARE else []
