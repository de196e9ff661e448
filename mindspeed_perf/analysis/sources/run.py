"""A run: the launches of one job, from one folder or several. Opening it reads indexes, and few steps."""

from __future__ import annotations

import functools
import math
import os
from typing import Callable, Iterator, NamedTuple, Sequence, TypeVar

import numpy as np

from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.parallel import in_processes
from mindspeed_perf.analysis.progress import Work, tracked
from mindspeed_perf.analysis.sources import run_notes
from mindspeed_perf.analysis.sources.figures import COLUMNS, TIMER_FIGURES, Figures
from mindspeed_perf.analysis.sources.folders import FoundStepFile, find_step_files
from mindspeed_perf.analysis.sources.job_steps import (
    EVERY_STEP,
    JobSteps,
    Window,
    is_inside,
    latest_attempts,
    steps_to_analyse,
)
from mindspeed_perf.analysis.sources.launches import (
    RecordedLaunch,
    drop_files_of_unknown_rank,
    group_into_launches,
    launches_of_one_model,
)
from mindspeed_perf.analysis.sources.overview_plan import FEWEST_STEPS, OverviewPlan, plan_overview
from mindspeed_perf.analysis.sources.rank_log import (
    Array,
    RankLog,
    UnreadableLog,
    ask_for_rank_log,
    read_rank_log,
)
from mindspeed_perf.analysis.sources.step_file import StaleIndex, StepFile
from mindspeed_perf.analysis.sources.step_table import Coverage, StepTable
from mindspeed_perf.schema.errors import UserError

#: Up to this many lines, ranks times steps, are read completely. A sample has half as many.
MOST_LINES = 300_000
_MOST_FILE_NOTES = 6
_MOST_TIMERS = 64
#: With fewer, starting other processes would gain little.
_MANY_FILES, _MANY_LINES = 128, 20_000
Result = TypeVar("Result")


class Run:
    """`launch` picks a model, if there are several."""

    def __init__(self, folders: Sequence[str | os.PathLike[str]], launch: str | None = None) -> None:
        self._folders, self._launch = folders, launch
        self.title = ", ".join(os.fspath(folder) for folder in folders)
        self._check_every_block = False
        self.checked(self._open, reopen=False)

    def window(self, first: float, last: float) -> StepTable:
        """Every step from `first` to `last`. Where one was done twice, the later attempt."""

        def read() -> StepTable:
            job = latest_attempts(self.launches, (first, last))
            return self._table(job, job.steps[is_inside(job.steps, (first, last))])

        return self.checked(read)

    def latest(self, count: int, window: Window = EVERY_STEP) -> StepTable:
        """The steps of the window that were done last."""

        def read() -> StepTable:
            job = latest_attempts(self.launches, window)
            return self._table(job, np.sort(job.as_done(is_inside(job.steps, window))[-count:]))

        return self.checked(read)

    def overview(self, window: Window = EVERY_STEP) -> StepTable:
        """A table of bounded size to analyse: a small run whole, or the window, or a sample of it."""
        return self.checked(lambda: self._overview(window))

    @property
    def most_steps(self) -> int:
        return _most_steps(self._job)

    def checked(self, read: Callable[[], Result], reopen: bool = True) -> Result:
        """If an index turns out to be wrong, all are checked against their files and the work is redone."""
        try:
            try:
                return read()
            except StaleIndex:
                self._check_every_block = True
                if reopen:
                    self._open()
                return read()
        except (StaleIndex, OSError) as error:
            raise UserError(f"the files of {self.title} changed while they were read; try again") from error
        finally:
            self._check_every_block = False

    def _open(self) -> None:
        logs = self._read_logs()
        self.launches, model_notes = launches_of_one_model(group_into_launches(logs), self._launch)
        self._notes += model_notes + _deletions([log for each in self.launches for log in each.logs.values()])
        self._job = latest_attempts(self.launches, EVERY_STEP)
        self.header, self.ranks, self.steps = self._job.header, self._job.ranks, self._job.steps

    def _read_logs(self) -> list[RankLog]:
        files, self._notes = find_step_files(self._folders)
        return self._usable(self._read_files(files))

    def _read_files(self, files: list[FoundStepFile]) -> list[RankLog | run_notes.FileLeftOut]:
        read = functools.partial(_read_ranks, check_every_block=self._check_every_block)
        results = []
        reads = in_processes(read, files, is_much=len(files) >= _MANY_FILES)
        for result, file in zip(reads, tracked(files, Work.OPENING_RANKS)):
            if isinstance(result, RankLog):
                result.homes = [file]
            results.append(result)
        return results

    def _usable(self, results: list[RankLog | run_notes.FileLeftOut]) -> list[RankLog]:
        logs = [result for result in results if isinstance(result, RankLog)]
        self._left_out = [result for result in results if not isinstance(result, RankLog)]
        if not logs:
            raise UserError(f"{self._left_out[0].path} cannot be read: {self._left_out[0].cause}")
        self._notes += drop_files_of_unknown_rank(logs)
        return logs

    def notes(self, damaged_steps: dict[tuple[int, int], int] | None = None) -> list[Note]:
        """`damaged_steps` are step lines that could not be read, by launch and rank."""
        files: list[Note] = [*self._left_out]
        for index, launch in enumerate(self.launches):
            for rank, log in sorted(launch.logs.items()):
                files += log.notes
                if damaged := log.damaged_lines + (damaged_steps or {}).get((index, rank), 0):
                    files.append(run_notes.DamagedRecords(log.path, damaged))
        if len(files) > _MOST_FILE_NOTES:
            files[_MOST_FILE_NOTES:] = [run_notes.MoreDamagedFiles(len(files) - _MOST_FILE_NOTES)]
        return files + self._notes

    def _overview(self, window: Window) -> StepTable:
        job = steps_to_analyse(self.launches, window)
        return self._planned_table(job, plan_overview(self.launches, job, window, _most_steps(job)), window)

    def _planned_table(self, job: JobSteps, plan: OverviewPlan, window: Window) -> StepTable:
        table = self._table(job, plan.representative, plan.extra)
        table.window = window
        table.notes += plan.notes
        coverage = table.coverage
        coverage.warm_up_steps = int((is_inside(job.steps, window) & job.warm_up).sum())
        coverage.outlier_rows = np.flatnonzero(np.isin(table.steps, plan.outliers))
        coverage.totals_by_configuration = plan.totals
        coverage.totals = plan.totals.get(table.configuration_of[table.launch_of.max(initial=0)])
        return table

    def _table(self, job: JobSteps, chosen: Array, extra: Sequence[int] = ()) -> StepTable:
        table, damaged = read_table(self.title, self.launches, job, chosen, extra)
        table.notes[:0] = self.notes(damaged)
        return table


def read_table(
    title: str, launches: list[RecordedLaunch], job: JobSteps, chosen: Array, extra: Sequence[int] = ()
) -> tuple[StepTable, dict[tuple[int, int], int]]:
    """With the number of step lines that could not be read, by launch and rank."""
    steps = np.union1d(chosen, np.array(extra, dtype=np.int64))
    places = np.searchsorted(job.steps, steps)
    launch_of = job.launch_of[places]
    cube = np.full((len(COLUMNS), len(steps), len(job.ranks)), math.nan)
    timers: dict[str, Array] = {}
    damaged = {}
    own_steps = {index: steps[launch_of == index] for index in np.unique(launch_of).tolist()}
    reads = [
        _Read(column, index, log.file, own)
        for column, place in enumerate(job.ranks)
        for index, own in own_steps.items()
        if (log := launches[index].logs.get(place.rank)) is not None and log.file is not None
    ]
    results = figures_of_ranks([(read.file, read.steps) for read in reads])
    for figures, read in zip(results, tracked(reads, Work.READING_RANKS)):
        rows = np.searchsorted(steps, figures.column("step").astype(np.int64))
        rows = np.minimum(rows, len(steps) - 1)
        cube[:, rows, read.column] = figures.rows.T
        _add_timers(timers, figures, rows, read.column, cube.shape[1:])
        damaged[read.launch, job.ranks[read.column].rank] = figures.damaged
    table = StepTable(
        title=title,
        launches=launches,
        ranks=job.ranks,
        steps=steps,
        launch_of=launch_of,
        warm_up=job.warm_up[places],
        table=dict(zip(COLUMNS, cube)),
        header=job.header,
        notes=list(job.notes),
    )
    table.coverage = Coverage(job.recorded, int(job.warm_up.sum()), np.isin(steps, chosen))
    table.timers = {name: dict(zip(TIMER_FIGURES, values)) for name, values in timers.items()}
    return table, damaged


def _most_steps(job: JobSteps) -> int:
    return max(FEWEST_STEPS, MOST_LINES // len(job.ranks))


class _Read(NamedTuple):
    column: int
    launch: int
    file: StepFile
    steps: Array


def figures_of_ranks(reads: Sequence[tuple[StepFile, Array]]) -> Iterator[Figures]:
    """Of each file's steps."""
    lines = sum(len(steps) for file, steps in reads if not file.holds_figures)
    return in_processes(_read_figures, reads, is_much=lines >= _MANY_LINES)


def _read_figures(reads: Sequence[tuple[StepFile, Array]]) -> list[Figures]:
    return [file.figures(steps) for file, steps in reads]


def _read_ranks(
    files: Sequence[FoundStepFile], check_every_block: bool
) -> list[RankLog | run_notes.FileLeftOut]:
    """The logs lack their `homes`, since a listing can be too long to send back from another process."""
    for file in files:
        ask_for_rank_log(file)
    results: list[RankLog | run_notes.FileLeftOut] = []
    neighbour = None
    for file in files:
        try:
            log = read_rank_log(file, check_every_block, neighbour)
        except (UnreadableLog, OSError) as error:
            results.append(run_notes.FileLeftOut(file.path, str(error)))
        else:
            log.homes, neighbour = [], log.header
            results.append(log)
    return results


def _add_timers(
    timers: dict[str, Array], figures: Figures, rows: Array, column: int, shape: tuple[int, ...]
) -> None:
    for row, by_name in figures.timers.items():
        for name, values in by_name.items():
            if name not in timers and len(timers) < _MOST_TIMERS:
                timers[name] = np.full((len(TIMER_FIGURES), *shape), math.nan, dtype=np.float32)
            if name in timers:
                timers[name][:, rows[row], column] = values


def _deletions(logs: list[RankLog]) -> list[Note]:
    lost: dict[int, int] = {}
    for log in logs:
        for event in log.events:
            if event.type == "lost":
                lost[log.place.rank] = lost.get(log.place.rank, 0) + (event.steps or 0)
    return [run_notes.DeletedRecords(sorted(lost), max(lost.values()))] if lost else []
