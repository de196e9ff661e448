"""A job's history across launches: downtime, redone steps, stalls and time spent on checkpoints."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Callable

import numpy as np

from mindspeed_perf.analysis.numbers import float_or_none, largest, smallest
from mindspeed_perf.analysis.sources.figures import Figure
from mindspeed_perf.analysis.sources.job_steps import Window, is_inside
from mindspeed_perf.analysis.sources.launches import RecordedLaunch
from mindspeed_perf.analysis.sources.overview import rollups_of
from mindspeed_perf.analysis.sources.rank_log import Array, RankLog
from mindspeed_perf.analysis.sources.records import Event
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
    """Within the window."""
    launches, window = [run.launches[index] for index in run.launches_in_window], run.window
    trained = [launch for launch in launches if len(launch.steps)]
    # On one rank's clock where that is possible, since hosts disagree.
    logs = [launch.typical_log for launch in trained]
    downtime_s = sum(
        max(0.0, smallest(later.column("start_s")) - _end_s(earlier))
        for earlier, later in zip(logs, logs[1:])
    )
    attempts = [step for launch in trained for step in launch.steps[is_inside(launch.steps, window)].tolist()]
    saves = [event for launch in launches for event in _events(launch, launch.first, "checkpoint", window)]
    return JobHistory(
        launches=len(launches),
        downtime_s=float_or_none(downtime_s, 3),
        redone_steps=len(attempts) - len(set(attempts)),
        checkpoints=len(saves),
        checkpoint_s=float_or_none(sum(event.elapsed_ms or 0.0 for event in saves) / 1e3, 3),
        evaluation_s=float_or_none(sum(_evaluation_ms(launch, window) for launch in trained) / 1e3, 3),
        stalls=[stall for launch in launches for stall in _stalls(launch, window)],
    )


def _events(launch: RecordedLaunch, log: RankLog, kind: str, window: Window) -> list[Event]:
    """One from before the launch's first step, or after its last, goes with that step."""
    events = [event for event in log.events if event.type == kind]
    if not events or not len(launch.steps):
        return events
    steps = np.clip([event.step or 0 for event in events], launch.steps[0], launch.steps[-1])
    return list(itertools.compress(events, is_inside(steps, window)))


def _evaluation_ms(launch: RecordedLaunch, window: Window) -> float:
    log, inside = launch.typical_log, is_inside(launch.steps, window)
    if log.file is None or inside.all():
        return log.evaluation_ms
    return float(rollups_of(log.file, launch.steps[inside])["evaluate_ms"].sum())


def _stalls(launch: RecordedLaunch, window: Window) -> list[Stall]:
    """Ranks are joined by step, since hosts' clocks differ. Those that wait may be in the next one."""
    events = [
        (rank, event) for rank, log in launch.logs.items() for event in _events(launch, log, "stall", window)
    ]
    profiled = set(launch.profiled_steps.tolist())
    events = [(rank, event) for rank, event in events if event.step not in profiled]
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


def _end_s(log: RankLog) -> float:
    """When its last useful work ended. A hang before a restart is downtime too."""
    saved_s = [event.time_s or 0.0 for event in log.events if event.type == "checkpoint"]
    return float(largest([*step_ends_s(log.column), *saved_s]))


def step_ends_s(column: Callable[[Figure], Array]) -> Array:
    """With the evaluation and the checkpoint that follow a step."""
    lengths_ms = np.nansum([column("step_ms"), column("evaluate_ms"), column("checkpoint_ms")], axis=0)
    return np.asarray(column("start_s") + lengths_ms / 1e3)
