"""What a run did not record or could not measure."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.notes import Note, PlainNote
from mindspeed_perf.analysis.numbers import median
from mindspeed_perf.analysis.sources.rank_log import Array, RankLog
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.schema.files import HEARTBEAT_SUFFIX

FEWEST_STEPS_FOR_A_VERDICT = 5
_MOST_STEPS_BEHIND, _MOST_MS_BEHIND = 5, 10_000


@dataclass(frozen=True)
class MissingRanks(Note):
    ranks: list[int]


@dataclass(frozen=True)
class DroppedSteps(Note):
    ranks: list[int]
    most_on_a_rank: int


@dataclass(frozen=True)
class SilentRanks(Note):
    """The others went on for many steps after these ranks' last record."""

    ranks: list[int]
    last_step: int


class CannotTell(enum.Enum):
    """Why finding no fault would prove nothing."""

    NO_STEPS = enum.auto()
    FEW_STEPS = enum.auto()
    CUDA_GRAPH = enum.auto()
    NO_DEVICE_TIMES = enum.auto()
    NO_TIMERS = enum.auto()
    MISSING_RANKS = enum.auto()
    INSIDE_GROUPS = enum.auto()
    LONG_TRANSFERS = enum.auto()
    LONG_WAITS = enum.auto()
    UNEXPLAINED_SLOWDOWN = enum.auto()
    LARGE_PART = enum.auto()
    TOO_RECENT = enum.auto()
    SILENT_RANKS = enum.auto()
    RESTARTING = enum.auto()
    NOT_RECORDING = enum.auto()


def missing_records(run: StepTable) -> list[Note]:
    notes: list[Note] = []
    if run.missing_ranks:
        notes.append(MissingRanks(run.missing_ranks))
    if not len(run.coverage.job_steps):
        notes.append(PlainNote.NO_STEPS)
    lossy = [log for launch in run.launches for log in launch.logs.values() if _dropped_steps(log)]
    if lossy:
        notes.append(DroppedSteps([log.place.rank for log in lossy], max(map(_dropped_steps, lossy))))
    return notes


def _dropped_steps(log: RankLog) -> int:
    counts = log.column("dropped_steps").tolist()
    recorded = int(max((count for count in counts if not math.isnan(count)), default=0))
    return max(recorded, log.heartbeat.dropped_steps if log.heartbeat else 0)


def missing_measurements(run: StepTable, rows: Array) -> list[Note]:
    if run.trace is not None or not len(rows):
        return []
    notes: list[Note] = []
    recorded, graphed, compute_ms = _coverage(run, rows)
    if silent := _silent_ranks(run, rows):
        notes.append(silent)
    if graphed.any():
        notes.append(PlainNote.GRAPHED_STEPS)
    untimed = recorded & ~graphed & np.isnan(compute_ms)
    # The last step may have ended before its device did.
    if untimed[:-1].any():
        notes.append(PlainNote.MISSING_DEVICE_TIMES)
    if np.isnan(run.table["data_ms"][rows]).all() and not untimed.all():
        notes.append(PlainNote.MISSING_DATA_WAIT)
    return notes


def why_steps_are_outdated(job: StepTable, state: str) -> CannotTell | None:
    """None if the latest recorded steps show how the job is doing now, or did at its end."""
    if job.trace is not None or not job.reaches_the_end:
        return None
    launch = job.launches[-1]
    if state == "running" and not len(launch.steps):
        return CannotTell.RESTARTING
    # A copy that holds no heartbeats at all is judged by its steps, as a trace is.
    if state == "unknown" and any(log.files_named(HEARTBEAT_SUFFIX) for log in launch.logs.values()):
        return CannotTell.NOT_RECORDING
    return None


def why_cannot_tell(run: StepTable, rows: Array) -> CannotTell | None:
    """None if every rank's compute was measured in most of its steps."""
    if len(rows) < 2:  # The last step may lack its device times in any job.
        return CannotTell.FEW_STEPS
    if run.missing_ranks:
        return CannotTell.MISSING_RANKS
    if _silent_ranks(run, rows):
        return CannotTell.SILENT_RANKS
    recorded, graphed, compute_ms = _coverage(run, rows)
    unmeasured = recorded & (graphed | ~(compute_ms > 0))
    hidden_ranks = unmeasured.any(axis=0) & (2 * unmeasured.sum(axis=0) >= recorded.sum(axis=0))
    if not hidden_ranks.any():
        return CannotTell.FEW_STEPS if len(rows) < FEWEST_STEPS_FOR_A_VERDICT else None
    unmeasured &= hidden_ranks
    steps_lost_to = {
        CannotTell.CUDA_GRAPH: (unmeasured & graphed).sum(),
        CannotTell.NO_DEVICE_TIMES: (unmeasured & ~graphed & np.isnan(compute_ms)).sum(),
        CannotTell.NO_TIMERS: (unmeasured & ~graphed & (compute_ms == 0)).sum(),
    }
    return max(steps_lost_to, key=steps_lost_to.__getitem__)


def _silent_ranks(run: StepTable, rows: Array) -> SilentRanks | None:
    """In a running job, ranks are a little behind each other in writing."""
    step_ms = run.table["step_ms"][rows]
    last = np.where(np.isfinite(step_ms), np.arange(len(rows))[:, None], 0).max(axis=0)
    steps_behind = run.steps[rows[-1]] - run.steps[rows[last]]
    is_silent = (steps_behind > _MOST_STEPS_BEHIND) & (steps_behind * median(step_ms[-1]) > _MOST_MS_BEHIND)
    if not is_silent.any():
        return None
    ranks = [run.ranks[column].rank for column in np.flatnonzero(is_silent)]
    return SilentRanks(ranks, int(run.steps[rows[last[is_silent].min()]]))


def _coverage(run: StepTable, rows: Array) -> tuple[Array, Array, Array]:
    """By step and rank: whether it has a record, whether it ran as one graph, and its compute time."""
    table = run.table
    compute_ms = table["forward_ms"][rows] + table["backward_ms"][rows]
    return np.isfinite(table["step_ms"][rows]), table["graph"][rows] > 0, compute_ms
