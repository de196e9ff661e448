"""Chooses the steps to trace, and follows the named ranks through their heartbeats.

Steps are named by number and silence is timed here, so no two machines' clocks need to agree.
"""

from __future__ import annotations

import contextlib
import enum
import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, NamedTuple

import numpy as np

from mindspeed_perf.analysis.health.liveness import life_signs, process_exists
from mindspeed_perf.analysis.health.profile_pause import without_profile_pause
from mindspeed_perf.analysis.sources.job_steps import WARM_UP_STEPS
from mindspeed_perf.analysis.sources.rank_log import RankLog, read_heartbeat
from mindspeed_perf.analysis.sources.records import Heartbeat, integer
from mindspeed_perf.analysis.sources.run import Run
from mindspeed_perf.schema import profiles
from mindspeed_perf.schema.details import DEFAULT_DETAIL_EVERY, DETAIL_EVERY_VARIABLE
from mindspeed_perf.schema.errors import UserError
from mindspeed_perf.schema.profiles import Answer, Request

_LOOK_S = 0.2
# Beyond a rank's interval between two looks: for its writer to wake, and for the job to speed up.
_MARGIN_S = 2.5
_SILENT_S = 60.0
#: A rank that has not answered after this long, and is past the request's steps, cannot see the request.
_UNANSWERED_S = 90.0
_TIMED_STEPS = 32
#: How much later a trace may begin, to avoid an evaluation, a checkpoint or a detail step.
_LONGEST_DELAY_S = 60.0


class Obstacle(enum.Enum):
    """Why a rank leaves no trace."""

    FAILED = enum.auto()
    NOT_RECORDING = enum.auto()
    NO_HEARTBEAT = enum.auto()
    FINISHED = enum.auto()
    SILENT = enum.auto()
    STALLED = enum.auto()
    OLDER_RELEASE = enum.auto()
    REQUESTS_OFF = enum.auto()
    REFUSED = enum.auto()
    REQUEST_REMOVED = enum.auto()
    REQUEST_UNSEEN = enum.auto()
    NOTHING_WRITTEN = enum.auto()


_NOT_RUNNING = {"failed": Obstacle.FAILED, "off": Obstacle.NOT_RECORDING, None: Obstacle.NO_HEARTBEAT}


class Problem(NamedTuple):
    obstacle: Obstacle
    #: The rank's own reason, or the folder in which its trace should be.
    detail: str | None = None


class Untraceable(Exception):
    """A rank cannot take a request."""

    def __init__(self, rank: int, problem: Problem) -> None:
        super().__init__(rank, problem)
        self.rank, self.problem = rank, problem


@dataclass(frozen=True)
class Outcome:
    rank: int
    problem: Problem | None = None
    answer: Answer | None = None
    path: Path | None = None
    size_bytes: int = 0


class _FollowedRank:
    def __init__(self, log: RankLog) -> None:
        self.log, self.rank = log, log.place.rank
        self.beat = log.heartbeat or Heartbeat()
        self._heard_s = time.monotonic()

    def listen(self) -> bool:
        """Whether there is a new beat."""
        beat = read_heartbeat(self.log)
        if beat is None or (beat.number, beat.time_s) == (self.beat.number, self.beat.time_s):
            return False
        self.beat, self._heard_s = beat, time.monotonic()
        return True

    def problem(self) -> Problem | None:
        """Why waiting for this rank is of no use."""
        beat, answer, silent_s = self.beat, self.beat.profile, time.monotonic() - self._heard_s
        if beat.state != "running" or beat.ended:
            return Problem(_NOT_RUNNING.get(beat.state or None, Obstacle.FINISHED))
        if answer is None:
            return Problem(Obstacle.OLDER_RELEASE)
        if answer.state == profiles.OFF:
            return Problem(Obstacle.REQUESTS_OFF, answer.reason)
        longest_s = profiles.LONGEST_PAUSE_S if beat.profiled else _SILENT_S
        if silent_s > longest_s or (silent_s > 3 * _MARGIN_S and process_exists(self.log) is False):
            return Problem(Obstacle.SILENT)
        if beat.stack and (not beat.profiled or (beat.quiet_s or 0.0) > profiles.LONGEST_PAUSE_S):
            return Problem(Obstacle.STALLED)
        return None


class RunningJob:
    """Raises Untraceable or a UserError, here and in `plan`, unless all those ranks can take a request."""

    def __init__(self, folder: str, ranks: list[int]) -> None:
        self._folder, self._rank_numbers = folder, ranks
        self._open()
        while not self._has_started():
            time.sleep(10 * _LOOK_S)
            self._open()
        self.device_kind = self._launch.first.header.device_kind
        self.run_folders = sorted({one.log.path.resolve().parent.parent for one in self._ranks})
        self._step_s = self._quick_step_s()

    def plan(self, num_steps: int) -> Request:
        """For the first steps that every rank will hear of in time."""
        # The step in a beat that has just come is the present one.
        while not self._ranks[0].listen():
            self._check_ranks()
            time.sleep(_LOOK_S)
        self._check_ranks()
        first = self._step + 1 + math.ceil((profiles.POLL_S + _MARGIN_S) / self._step_s)
        candidates = range(first, first + max(2, int(_LONGEST_DELAY_S / self._step_s)))
        periods = self._periods()
        first = next((step for step in candidates if _is_plain(step, num_steps, periods)), first)
        last_step = integer(self._launch.first.header.arguments.get("train_iters"))
        if last_step is not None and first + num_steps - 1 > last_step:
            raise UserError(f"the job ends at step {last_step}, before its ranks could hear of a request")
        launches = sorted({self._launch.name, *(one.log.header.launch for one in self._ranks)})
        return Request(os.urandom(8).hex(), launches, self._rank_numbers, first, num_steps)

    def seconds_until(self, step: int) -> float:
        return (step - self._step) * self._step_s

    def is_over(self, request: Request) -> bool:
        """Whether it was left behind, as by a command that was killed."""
        if self._launch.name not in request.launches:
            return True
        return self._step > request.first_step + request.num_steps + 2 * _MARGIN_S / self._step_s

    def wait_for(self, request: Request, is_pending: Callable[[], bool]) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        asked_s = time.monotonic()
        while len(outcomes) < len(self._ranks):
            time.sleep(_LOOK_S)
            is_there, waited_s = is_pending(), time.monotonic() - asked_s
            for one in self._ranks:
                one.listen()
                if one.rank not in outcomes and (outcome := _outcome(one, request, is_there, waited_s)):
                    outcomes[one.rank] = outcome
        return [outcomes[rank] for rank in self._rank_numbers]

    @property
    def _step(self) -> int:
        return max(one.beat.step or 0 for one in self._ranks)

    def _open(self) -> None:
        self._launch = Run([self._folder]).launches[-1]
        logs, world_size = self._launch.logs, self._launch.first.place.world_size
        for rank in self._rank_numbers:
            if rank >= world_size:
                raise UserError(f"the job has no rank {rank}: its highest is {world_size - 1}")
            if rank not in logs:
                raise UserError(
                    f"rank {rank} has no records in {self._folder}; run this where it writes them"
                )
        signs = without_profile_pause(life_signs({rank: logs[rank] for rank in self._rank_numbers}), logs)
        self._ranks = [_FollowedRank(logs[rank]) for rank in self._rank_numbers]
        for one in self._ranks:
            one.listen()
            if one.beat.state == "running" and not signs[one.rank].alive:
                raise Untraceable(one.rank, Problem(Obstacle.SILENT))

    def _has_started(self) -> bool:
        """A launch's first step says nothing of its speed."""
        self._check_ranks()
        return self._ranks[0].log.step_count >= 2

    def _check_ranks(self) -> None:
        for one in self._ranks:
            if one is not self._ranks[0]:
                one.listen()
            if problem := one.problem():
                raise Untraceable(one.rank, problem)

    def _quick_step_s(self) -> float:
        log = self._ranks[0].log
        assert log.file is not None
        steps = np.unique(log.step_numbers())
        steps = steps[min(WARM_UP_STEPS, len(steps) - 1) :][-_TIMED_STEPS:]
        step_ms = log.file.figures(steps).column("step_ms")
        if not (step_ms > 0).any():
            raise UserError(f"rank {log.place.rank} has recorded no step times")
        return float(np.percentile(step_ms[step_ms > 0], 20)) / 1e3

    def _periods(self) -> list[int]:
        """Those of evaluations, checkpoints and detail steps."""
        header = self._launch.first.header
        periods = [integer(header.arguments.get(name)) for name in ("eval_interval", "save_interval")]
        with contextlib.suppress(ValueError):
            periods.append(int(str(header.settings.get(DETAIL_EVERY_VARIABLE, DEFAULT_DETAIL_EVERY))))
        return [period for period in periods if period is not None and period > 1]


def _is_plain(first: int, num_steps: int, periods: list[int]) -> bool:
    return all(step % period for step in range(first, first + num_steps + 1) for period in periods)


def _outcome(one: _FollowedRank, request: Request, is_pending: bool, waited_s: float) -> Outcome | None:
    """None while the rank may still leave a trace."""
    answer = one.beat.profile
    state = answer.state if answer is not None and answer.request == request.id else None
    if answer is not None and state == profiles.DONE:
        return _written_trace(one, answer)
    if answer is not None and state == profiles.REFUSED:
        return Outcome(one.rank, Problem(Obstacle.REFUSED, answer.reason))
    if problem := one.problem():
        return Outcome(one.rank, problem)
    if state != profiles.TRACING and not is_pending:
        return Outcome(one.rank, Problem(Obstacle.REQUEST_REMOVED))
    if state is None and waited_s > _UNANSWERED_S and (one.beat.step or 0) > request.first_step:
        return Outcome(one.rank, Problem(Obstacle.REQUEST_UNSEEN))
    return None


def _written_trace(one: _FollowedRank, answer: Answer) -> Outcome:
    """torch_npu's profiler only prints its errors, and torch's a failed write."""
    folder = one.log.path.parent / os.path.basename(answer.folder or "")
    with contextlib.suppress(OSError):
        if profiles.is_trace_folder(folder.name) and (size_bytes := profiles.trace_bytes(folder)):
            content = list(folder.iterdir())
            path = content[0] if len(content) == 1 else folder
            if path.suffix != ".tmp":
                return Outcome(one.rank, None, answer, path, size_bytes)
    return Outcome(one.rank, Problem(Obstacle.NOTHING_WRITTEN, str(folder)))
