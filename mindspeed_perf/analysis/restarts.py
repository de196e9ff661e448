"""A job's history across launches: downtime, redone steps and time spent on checkpoints."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.numbers import float_or_none, largest, median, smallest
from mindspeed_perf.analysis.sources.launches import RecordedLaunch
from mindspeed_perf.analysis.sources.rank_log import RankLog
from mindspeed_perf.analysis.sources.step_table import StepTable


@dataclass(frozen=True)
class JobHistory:
    launches: int
    downtime_s: float | None
    redone_steps: int
    checkpoints: int
    checkpoint_s: float | None
    evaluation_s: float | None


def job_history(run: StepTable) -> JobHistory:
    trained = [launch for launch in run.launches if len(launch.steps)]
    # On one rank's clock where that is possible, since hosts disagree.
    logs = [_typical_log(launch) for launch in trained]
    downtime_s = sum(
        max(0.0, smallest(later.column("start_s")) - _end_s(earlier))
        for earlier, later in zip(logs, logs[1:])
    )
    attempts = [step for launch in trained for step in launch.steps.tolist()]
    checkpoints_ms = [ms for launch in run.launches for ms in _checkpoints_ms(launch.first)]
    evaluation_ms = sum(log.evaluation_ms for log in logs)
    return JobHistory(
        launches=len(run.launches),
        downtime_s=float_or_none(downtime_s, 3),
        redone_steps=len(attempts) - len(set(attempts)),
        checkpoints=len(checkpoints_ms),
        checkpoint_s=float_or_none(sum(checkpoints_ms) / 1e3, 3),
        evaluation_s=float_or_none(evaluation_ms / 1e3, 3),
    )


def _typical_log(launch: RecordedLaunch) -> RankLog:
    """The lowest rank that recorded as many steps as most did, and at least one."""
    usual_steps = max(1, median([log.step_count for log in launch.logs.values()]))
    return next(log for _, log in sorted(launch.logs.items()) if log.step_count >= usual_steps)


def _end_s(log: RankLog) -> float:
    """When its last useful work ended. A hang before a restart is downtime too."""
    lengths_ms = np.nansum([log.column(name) for name in ("step_ms", "evaluate_ms", "checkpoint_ms")], axis=0)
    saved_s = [event.time_s or 0.0 for event in log.events if event.type == "checkpoint"]
    return float(largest([*(log.column("start_s") + lengths_ms / 1e3), *saved_s]))


def _checkpoints_ms(log: RankLog) -> list[float]:
    return [event.elapsed_ms or 0.0 for event in log.events if event.type == "checkpoint"]
