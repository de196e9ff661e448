"""The time breakdowns of two runs, made so that each part means the same in both."""

from __future__ import annotations

from typing import NamedTuple

from mindspeed_perf.analysis.accounting import time_fractions
from mindspeed_perf.analysis.accounting.parts import OUTSIDE_STEPS, Part, Parts
from mindspeed_perf.analysis.comparison import Comparison
from mindspeed_perf.analysis.diagnosis import diagnose
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.summary import Summary

#: Where these are not measured, their time is in compute. That of any other part is unexplained.
_INSIDE_COMPUTE = (
    Part.COMMUNICATION_TP,
    Part.COMMUNICATION_CP,
    Part.COMMUNICATION_EP,
    Part.RECOMPUTE,
    Part.DATA_WAIT,
)
_OF_A_STEP = tuple(part for part in Part if part not in OUTSIDE_STEPS)


class ComparedParts(NamedTuple):
    """Each of A and of B."""

    #: They add up to the comparison's mean step.
    step_ms: tuple[Parts, Parts]
    #: Of the job's whole time, as its report has them.
    fractions: tuple[Parts, Parts]


def compare_parts(
    comparison: Comparison, run_a: StepTable, rows_a: Array, run_b: StepTable, rows_b: Array
) -> ComparedParts:
    """Apart from `compare`, since it costs a replay of each run."""
    a_ms, a_fractions = _break_down(run_a, rows_a, comparison.a, comparison.step_ms.a)
    b_ms, b_fractions = _break_down(run_b, rows_b, comparison.b, comparison.step_ms.b)
    if comparison.step_ms.difference is not None:
        _merge_one_sided(a_ms, b_ms)
    return ComparedParts((a_ms, b_ms), (a_fractions, b_fractions))


def _break_down(run: StepTable, rows: Array, summary: Summary, step_ms: float | None) -> tuple[Parts, Parts]:
    parts_ms = diagnose(run, rows).step_parts_ms
    fractions = time_fractions(summary.job_time, parts_ms) or dict.fromkeys(Part)
    if step_ms is None:
        return dict.fromkeys(_OF_A_STEP), fractions
    _, latest_rows = run.latest_configuration(rows)
    if len(latest_rows) < len(rows):
        parts_ms = diagnose(run, latest_rows).step_parts_ms
    return _adding_up_to(step_ms, parts_ms), fractions


def _adding_up_to(step_ms: float, parts_ms: Parts) -> Parts:
    """A replay is a little off, and a sample misses rare stalls."""
    measured = {part: ms for part, ms in parts_ms.items() if ms is not None and ms >= 0}
    total_ms = sum(measured.values())
    scale = step_ms / total_ms if total_ms > step_ms else 1.0
    fitted: Parts = {part: measured[part] * scale if part in measured else None for part in _OF_A_STEP}
    fitted[Part.UNEXPLAINED] = (fitted[Part.UNEXPLAINED] or 0.0) + max(0.0, step_ms - total_ms)
    return fitted


def _merge_one_sided(a: Parts, b: Parts) -> None:
    """A part that only one run measured goes where the other has it. Otherwise both would seem to change."""
    for part in (*_INSIDE_COMPUTE, *_OF_A_STEP):
        if (a[part] is None) != (b[part] is None):
            own = b if a[part] is None else a
            is_compute = part in _INSIDE_COMPUTE and own[Part.COMPUTE] is not None
            into = Part.COMPUTE if is_compute else Part.UNEXPLAINED
            own[into], own[part] = (own[into] or 0.0) + (own[part] or 0.0), None
