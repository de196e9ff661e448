"""A run: the launches of one job, from one folder or several, as one table of steps by ranks."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Sequence

import numpy as np

from mindspeed_perf.analysis.progress import Work, tracked
from mindspeed_perf.analysis.sources.rank_log import (
    COLUMNS,
    RankLog,
    UnreadableLog,
    read_rank_log,
)
from mindspeed_perf.analysis.sources.step_table import RecordedLaunch, StepTable
from mindspeed_perf.schema.errors import UserError
from mindspeed_perf.schema.files import HEARTBEAT_SUFFIX, SPANS_SUFFIX, STEPS_SUFFIX

# How far apart the ranks of one launch may start, where they could not agree on its name.
_SAME_LAUNCH_S = 600
WARM_UP_STEPS = 3
_MOST_NOTES = 6
_OUR_OTHER_FILES = (
    SPANS_SUFFIX,
    HEARTBEAT_SUFFIX,
    HEARTBEAT_SUFFIX + ".tmp",
    "_metrics.csv",
    ".html",
)


def load_run(folders: Sequence[str | os.PathLike[str]]) -> StepTable:
    notes: list[str] = []
    launches = _group(_read_logs(folders, notes))
    latest = next((launch for launch in reversed(launches) if len(launch.steps)), launches[-1])
    alike = [index for index, launch in enumerate(launches) if launch.shape == latest.shape]
    if len(alike) < len(launches):
        notes.append("Launches with another parallel layout than the latest are left out of the figures.")
    places = {rank: log.place for index in alike for rank, log in launches[index].logs.items()}
    ranks = [places[rank] for rank in sorted(places)]

    owner: dict[int, tuple[int, bool]] = {}
    for index in alike:
        done = launches[index].steps.tolist()
        warm_up = WARM_UP_STEPS if len(done) >= 3 * WARM_UP_STEPS else min(1, len(done) - 1)
        owner.update({step: (index, place < warm_up) for place, step in enumerate(done)})
    steps = np.array(sorted(owner), dtype=np.int64)
    launch_of = np.array([owner[step][0] for step in steps], dtype=int)

    cube = np.full((len(COLUMNS), len(steps), len(ranks)), math.nan)
    for index in alike:
        for column, place in enumerate(ranks):
            log = launches[index].logs.get(place.rank)
            if log is not None:
                rows = np.searchsorted(steps, log.column("step").astype(np.int64))
                kept = launch_of[rows] == index
                cube[:, rows[kept], column] = log.figures[kept].T
    warm = np.array([owner[step][1] for step in steps], dtype=bool)
    title = ", ".join(os.fspath(folder) for folder in folders)
    return StepTable(
        title, launches, ranks, steps, launch_of, warm, dict(zip(COLUMNS, cube)), latest.first.header, notes
    )


def _read_logs(folders: Sequence[str | os.PathLike[str]], notes: list[str]) -> list[RankLog]:
    paths, strays = _find_files(folders, notes)
    logs, problems = [], []
    for path in tracked(paths, Work.READING_RANKS):
        label = f"{path.parent.name}/{path.name}"
        try:
            logs.append(read_rank_log(path))
        except (UnreadableLog, OSError) as error:
            problems.append(f"{label} is left out: {error}.")
        else:
            problems += [f"{label}: {problem}." for problem in logs[-1].problems]
    if not logs:
        raise UserError(problems[0] if problems else f"no run is recorded in {', '.join(map(str, folders))}")
    notes += problems[:_MOST_NOTES]
    if len(problems) > _MOST_NOTES:
        notes.append(f"{len(problems) - _MOST_NOTES} more files are damaged or left out.")
    if strays:
        notes.append(f"Ignored {len(strays)} stray file{'s' * (len(strays) > 1)}, such as {strays[0].name}.")
    return logs


def _find_files(folders: Sequence[str | os.PathLike[str]], notes: list[str]) -> tuple[list[Path], list[Path]]:
    paths: dict[Path, None] = {}
    strays = []
    for folder in map(Path, folders):
        try:
            os.scandir(folder).close()
        except OSError as error:
            cause = "it does not exist" if isinstance(error, FileNotFoundError) else error.strerror
            cause = "it is a file" if isinstance(error, NotADirectoryError) else cause
            raise UserError(f"{folder} is not a run directory: {cause}") from error
        files = sorted(Path(root, name) for root, _, names in os.walk(folder) for name in names)
        found = [path for path in files if path.name.endswith(STEPS_SUFFIX) and os.path.isfile(path)]
        strays += [path for path in files if not path.name.endswith((STEPS_SUFFIX, *_OUR_OTHER_FILES))]
        _refuse_several_runs(folder, found)
        if not found:
            notes.append(f"{folder} holds no records.")
        paths.update(dict.fromkeys(path.resolve() for path in found))
    return list(paths), strays


def _refuse_several_runs(folder: Path, found: list[Path]) -> None:
    """Copies of one run from several nodes share their launches; different jobs do not."""
    launches: dict[Path, set[str]] = {}
    for path in found:
        if path.parent.name == "rank-00000":
            launches.setdefault(path.parent.parent, set()).add(path.name)
    if len(launches) > 1 and not set.intersection(*launches.values()):
        newest = max(launches, key=lambda run: max(launches[run]))
        raise UserError(f"{folder} holds {len(launches)} runs; name one, such as the newest: {newest}")


def _group(logs: list[RankLog]) -> list[RecordedLaunch]:
    launches: dict[str, RecordedLaunch] = {}
    # Ranks that agreed on a name first, so that the others can find them.
    for log in sorted(logs, key=lambda log: (not log.header.agreed, log.header.start_s)):
        rank, name = log.place.rank, log.header.launch
        if not log.header.agreed and name not in launches:
            gaps = {
                launch.name: abs(launch.first.header.start_s - log.header.start_s)
                for launch in launches.values()
                if rank not in launch.logs and launch.first.place.world_size == log.place.world_size
            }
            nearest = min(gaps, key=gaps.__getitem__, default=name)
            name = nearest if gaps.get(nearest, math.inf) <= _SAME_LAUNCH_S else name
        siblings = launches.setdefault(name, RecordedLaunch(name)).logs
        # The same file may have been copied twice, at different times.
        if rank not in siblings or len(log.figures) > len(siblings[rank].figures):
            siblings[rank] = log
    return sorted(launches.values(), key=lambda launch: launch.first.header.start_s)
