"""A job's history across launches: downtime, redone steps, stalls and time spent on checkpoints."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.numbers import float_or_none, largest, median, smallest
from mindspeed_perf.analysis.sources.launches import RecordedLaunch
from mindspeed_perf.analysis.sources.rank_log import RankLog
from mindspeed_perf.analysis.sources.step_table import StepTable

_MOST_STALLS_IN_A_STEP = 16


@dataclass(frozen=True)
class Stall:
    """One that the job recovered from."""

    launch: str
    #: The earliest that a rank was in. None in the set-up.
    step: int | None
    ranks: list[int]
    length_s: float


@dataclass(frozen=True)
class JobHistory:
    launches: int
    downtime_s: float | None
    redone_steps: int
    checkpoints: int
    checkpoint_s: float | None
    evaluation_s: float | None
    stalls: list[Stall]


def job_history(run: StepTable) -> JobHistory:
    trained = [launch for launch in run.launches if len(launch.steps)]
    # On one rank's clock where that is possible, since hosts disagree.
    logs = [typical_log(launch) for launch in trained]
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
        stalls=[stall for launch in run.launches for stall in _stalls(launch)],
    )


def _stalls(launch: RecordedLaunch) -> list[Stall]:
    """Ranks are joined by step, since hosts' clocks differ. Those that wait may be in the next one."""
    events = [
        (rank, event) for rank, log in launch.logs.items() for event in log.events if event.type == "stall"
    ]
    # For each stall: its step, and its length by rank.
    found: list[tuple[int | None, dict[int, float]]] = []
    for rank, event in sorted(events, key=lambda pair: pair[1].step or 0):
        near = (
            lengths_s
            for step, lengths_s in found[-_MOST_STALLS_IN_A_STEP:]
            if (event.step or 0) - (step or 0) <= 1
        )
        lengths_s = next((lengths_s for lengths_s in near if rank not in lengths_s), None)
        if lengths_s is None:
            lengths_s = {}
            found.append((event.step, lengths_s))
        lengths_s[rank] = event.quiet_s or 0.0
    return [Stall(launch.name, step, sorted(lengths_s), max(lengths_s.values())) for step, lengths_s in found]


def typical_log(launch: RecordedLaunch) -> RankLog:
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
