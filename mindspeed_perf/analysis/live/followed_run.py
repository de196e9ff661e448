"""A run that is looked at again and again. A look reads each rank's heartbeat and its new lines."""

from __future__ import annotations

import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

import numpy as np

from mindspeed_perf.analysis.live.followed_file import FollowedFile, MustReopen
from mindspeed_perf.analysis.live.sample import file_of, plan_sample, with_tokens
from mindspeed_perf.analysis.sources.folders import FoundStepFile, KnownFolders, find_step_files
from mindspeed_perf.analysis.sources.job_steps import EVERY_STEP, JobSteps, steps_to_analyse
from mindspeed_perf.analysis.sources.launches import RecordedLaunch
from mindspeed_perf.analysis.sources.rank_log import Array, RankLog, read_heartbeat
from mindspeed_perf.analysis.sources.run import Run, figures_of_ranks
from mindspeed_perf.analysis.sources.run_notes import FileLeftOut
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.schema.errors import UserError
from mindspeed_perf.schema.files import HEARTBEAT_SUFFIX

# A heartbeat is overwritten in place, so now and then a read finds none.
_MOST_TORN_READS = 3


@dataclass
class _LastSeen:
    """What earlier looks saw of a rank."""

    #: It rises with every beat, and with every line.
    beat: tuple[float, float]
    size: int
    silent_s: float = 0.0
    torn_reads: int = 0


class FollowedRun(Run):
    def __init__(self, folders: Sequence[str | os.PathLike[str]], launch: str | None = None) -> None:
        self._known_folders = KnownFolders()
        self._logs: dict[Path, RankLog] = {}
        self._last_seen: dict[tuple[str, int], _LastSeen] = {}
        #: None after a look that failed: a rank that could not be heard was not silent.
        self._looked_s: float | None = None
        self._paths: list[Path] = []
        #: All but the last two launches. Their files are looked at only if their folder changes.
        self._ended_launches: set[str] = set()
        #: Whether the step files have changed since the last table.
        self.has_news = True
        super().__init__(folders, launch)
        self._looked_s = time.monotonic()

    def look(self) -> None:
        before_s, self._looked_s = self._looked_s, None
        latest = self.launches[-1]
        self._ended_launches = {launch.name for launch in self.launches[:-2]}
        self.checked(self._open, reopen=False)
        is_gone = latest.name not in [launch.name for launch in self.launches]
        if is_gone and latest.first.path in [file.path for file in self._left_out]:
            self.launches = [latest]  # Or the death of the launch before it would pass for the job's.
            raise UserError(f"{self._left_out[0].path} cannot be read: {self._left_out[0].cause}")
        self._looked_s = time.monotonic()
        self._read_heartbeats(self.launches[-1], 0.0 if before_s is None else self._looked_s - before_s)

    def begin_timing_silence(self, stopped_ranks: set[int]) -> None:
        """After the first look, which had to wait to tell which ranks still beat."""
        launch = self.launches[-1]
        for rank, log in launch.logs.items():
            silent_s = math.inf if rank in stopped_ranks else 0.0
            self._last_seen[launch.name, rank] = _LastSeen(_beat_of(log), file_of(log).size, silent_s)
        self._looked_s = time.monotonic()

    def _read_heartbeats(self, launch: RecordedLaunch, elapsed_s: float) -> None:
        last_seen = {}
        for rank, log in launch.logs.items():
            beat, size = read_heartbeat(log, reads=1), file_of(log).size
            before = self._last_seen.get((launch.name, rank))
            is_torn = beat is None and bool(log.files_named(HEARTBEAT_SUFFIX))
            torn_reads = (before.torn_reads if before else 0) + 1 if is_torn else 0
            if not 0 < torn_reads <= _MOST_TORN_READS:
                log.heartbeat = beat
            if before is None or _beat_of(log) > before.beat or size > before.size:
                log.silent_s = 0.0
            else:
                log.silent_s = before.silent_s + elapsed_s
            last_seen[launch.name, rank] = _LastSeen(_beat_of(log), size, log.silent_s, torn_reads)
        self._last_seen = last_seen

    def _read_logs(self) -> list[RankLog]:
        files, self._notes = find_step_files(self._folders, self._known_folders)
        if self._check_every_block:
            self._logs = {}
        results = {file.path: self._follow(file) for file in files}
        self._logs = {path: log for path, log in self._logs.items() if path in results}
        unopened = [file for file in files if results[file.path] is None]
        for file, result in zip(unopened, self._read_files(unopened)):
            if isinstance(result, RankLog) and result.file is not None:
                result.file = FollowedFile(result, result.file, self._check_every_block)
                self._logs[file.path], self.has_news = result, True
            results[file.path] = result
        paths = [path for path, result in results.items() if isinstance(result, RankLog)]
        self.has_news |= paths != self._paths
        self._paths = paths
        return self._usable([result for result in results.values() if result is not None])

    def _follow(self, found: FoundStepFile) -> RankLog | FileLeftOut | None:
        """None if the file has to be opened anew."""
        log = self._logs.get(found.path)
        if log is None:
            return None
        is_listed_anew = not log.homes or log.homes[0] is not found
        log.homes = [found]
        if log.header.launch in self._ended_launches and not is_listed_anew:
            return log
        try:
            self.has_news |= file_of(log).follow(log)
        except MustReopen:
            del self._logs[found.path]
            return None
        except OSError as error:
            return FileLeftOut(found.path, str(error))
        return log

    def table(self) -> StepTable:
        """A bounded sample of the whole job, with its latest steps. The other steps are forgotten."""
        job = steps_to_analyse(self.launches, EVERY_STEP)
        plan = plan_sample(self.launches, job)
        self._load_opened_files(job, np.union1d(plan.representative, np.array(plan.extra, dtype=np.int64)))
        table = with_tokens(self._planned_table(job, plan, EVERY_STEP))
        kept: dict[Path, set[int]] = {}
        for index, launch in enumerate(self.launches):
            steps = set(table.steps[table.launch_of == index].tolist())
            kept.update((log.path, steps) for log in launch.logs.values())
        for path, log in self._logs.items():
            file_of(log).keep(kept.get(path, set()))
        self.has_news = False
        return table

    def _load_opened_files(self, job: JobSteps, steps: Array) -> None:
        """Files that have just been opened hold nothing yet."""
        launch_of = job.launch_of[np.searchsorted(job.steps, steps)]
        files, reads = [], []
        for index in np.unique(launch_of):
            own_steps = steps[launch_of == index]
            for file in map(file_of, self.launches[index].logs.values()):
                if file.opened is not None:
                    files.append(file)
                    reads.append((file.opened, own_steps))
        for file, figures in zip(files, figures_of_ranks(reads)):
            file.hold(figures)


def _beat_of(log: RankLog) -> tuple[float, float]:
    beat = log.heartbeat
    return (beat.number or 0, beat.time_s or 0.0) if beat else (-1, 0.0)
