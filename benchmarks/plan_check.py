"""The part of accelerator.py that sets a plan's recomputation time and memory against a rerun."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

import paired

from mindspeed_perf.schema.errors import UserError

if TYPE_CHECKING:
    from accelerator import Bench

    from mindspeed_perf.analysis.planning.estimate import Estimate
    from mindspeed_perf.analysis.planning.planner import Planner

PLAIN, RECOMPUTING = "no recomputation", "full recomputation"
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
MOST_ERROR = 0.08


def planner_of(folder: Path) -> Planner:
    # Late, since the other parts need none of the analysis's libraries.
    from mindspeed_perf.analysis.planning.planner import planner_for
    from mindspeed_perf.analysis.sources.run import Run

    run = Run([folder]).overview()
    return planner_for(run, run.rows())


def compared(predicted: Estimate, measured: float, unit: float, digits: int) -> tuple[str, bool]:
    """In words, and whether it meets the target."""
    value, low, high, true = (f"{each / unit:.{digits}f}" for each in (*predicted, measured))
    error = predicted.value / measured - 1
    words = f"predicted {value} ({low} to {high}), measured {true}, error {error:+.1%}"
    return words, abs(error) <= MOST_ERROR


def predictions(before: Planner, after: Planner, step_ratio: float) -> dict[str, tuple[str, bool]]:
    """What the first run predicts for the second, whose steps took `step_ratio` times as long."""
    (predicted,), measured = before.predict([after.job.configuration]), after.current
    now_ms = before.current.step_ms.value
    rows = {"step time over before": compared(predicted.step_ms, step_ratio * now_ms, now_ms, 3)}
    for stage, (peak, true) in enumerate(zip(predicted.peak_bytes or (), measured.peak_bytes or ())):
        rows[f"peak MiB on stage {stage}"] = compared(peak, true.value, 2**20, 1)
    return rows


def check(bench: Bench) -> None:
    if importlib.util.find_spec("msgspec") is None:
        raise UserError("this Python lacks msgspec, which reads a run")
    variants = {PLAIN: bench.variant(True), RECOMPUTING: bench.variant(True, FULL)}
    rounds, folders = bench.race(variants, min(bench.options.rounds, 7), min(bench.options.steps, 5))
    totals = [{job: sum(step.wall_ms for step in steps) for job, steps in each.items()} for each in rounds]
    planners = {name: planner_of(folder) for name, folder in folders.items()}
    for before, after in ((PLAIN, RECOMPUTING), (RECOMPUTING, PLAIN)):
        step_ratio = paired.median_range([total[after] / total[before] for total in totals]).value
        rows = predictions(planners[before], planners[after], step_ratio)
        if len(rows) == 1 and not bench.cpu:
            raise UserError("the jobs recorded no memory")
        for figure, (words, is_met) in rows.items():
            verdict = bench.judge(f"within {MOST_ERROR:.0%}", is_met)
            bench.say(f"plan, from {before} to {after}, {figure}: {words}; {verdict}")
