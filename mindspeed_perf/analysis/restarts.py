"""A job's history across launches: downtime, redone steps and time spent on checkpoints."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.numbers import float_or_none, largest, median, smallest
from mindspeed_perf.analysis.sources.rank_log import Json, RankLog
from mindspeed_perf.analysis.sources.step_table import RecordedLaunch, StepTable


def history(run: StepTable) -> Json:
    trained = [launch for launch in run.launches if len(launch.steps)]
    # On one rank's clock where that is possible, since hosts disagree.
    logs = [_fullest(launch) for launch in trained]
    downtime_s = sum(
        max(0.0, smallest(later.column("start_s")) - _end_s(earlier))
        for earlier, later in zip(logs, logs[1:])
    )
    attempts = np.concatenate([launch.steps for launch in trained] or [np.empty(0)])
    checkpoints = [_checkpoints_ms(launch.first) for launch in run.launches]
    return {
        "launches": len(run.launches),
        "downtime_s": float_or_none(downtime_s, 3),
        "redone_steps": len(attempts) - len(np.unique(attempts)),
        "checkpoints": sum(map(len, checkpoints)),
        "checkpoint_s": float_or_none(sum(map(sum, checkpoints)) / 1e3, 3),
        "evaluation_s": float_or_none(sum(np.nansum(log.column("evaluate_ms")) for log in logs) / 1e3, 3),
    }


def _fullest(launch: RecordedLaunch) -> RankLog:
    most = median([len(log.figures) for log in launch.logs.values()])
    return next(log for _, log in sorted(launch.logs.items()) if len(log.figures) >= max(most, 1) or most < 1)


def _end_s(log: RankLog) -> float:
    """When its last useful work ended. A hang before a restart is downtime too."""
    lengths_ms = np.nansum([log.column(name) for name in ("step_ms", "evaluate_ms", "checkpoint_ms")], axis=0)
    saved_s = [event.time_s or 0.0 for event in log.events if event.type == "checkpoint"]
    return float(largest([*(log.column("start_s") + lengths_ms / 1e3), *saved_s]))


def _checkpoints_ms(log: RankLog) -> list[float]:
    return [event.elapsed_ms or 0.0 for event in log.events if event.type == "checkpoint"]
