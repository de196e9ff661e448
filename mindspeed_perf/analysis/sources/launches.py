"""Sorts ranks' logs into launches, and picks the launches of one job."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Sequence

import numpy as np

from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.sources.rank_log import Array, RankLog, latest_heartbeat
from mindspeed_perf.analysis.sources.run_notes import OtherModels, RanksInOneFolder
from mindspeed_perf.schema.errors import UserError
from mindspeed_perf.schema.model_shape import ModelShape
from mindspeed_perf.schema.profiles import MOST_STEPS

# How far apart the ranks of one launch may start, where they could not agree on its name.
_SAME_LAUNCH_S = 600


@dataclass
class RecordedLaunch:
    name: str
    logs: dict[int, RankLog] = field(default_factory=dict)

    @property
    def first(self) -> RankLog:
        return self.logs[min(self.logs)]

    @cached_property
    def steps(self) -> Array:
        """Those that any rank recorded, sorted."""
        steps = latest = np.empty(0, dtype=np.int64)
        different = {(log.file and log.file.numbering) or rank: log for rank, log in self.logs.items()}
        for log in different.values():
            own = log.step_numbers()
            if not np.array_equal(own, latest):
                steps, latest = np.union1d(steps, own), own
        return steps

    @cached_property
    def typical_log(self) -> RankLog:
        """The lowest rank that recorded as many steps as most did, and at least one."""
        counts = {rank: log.step_count for rank, log in sorted(self.logs.items())}
        usual = max(1.0, statistics.median(counts.values()))
        return next(self.logs[rank] for rank, count in counts.items() if count >= usual)

    @property
    def profiled_steps(self) -> Array:
        """Those that any rank traced, and the one after each trace. Sorted."""
        steps = [
            event.step + offset
            for log in self.logs.values()
            for event in log.events
            if event.type == "profile" and event.step is not None
            for offset in range(min(event.steps or 0, MOST_STEPS + 1))
        ]
        return np.unique(np.array(steps, dtype=np.int64))

    @property
    def parallel_sizes(self) -> tuple[int, int, int, int]:
        place = self.first.place
        return place.world_size, place.stages, place.tp_size, place.cp_size

    @property
    def model(self) -> ModelShape:
        return self.first.header.model


def drop_files_of_unknown_rank(logs: list[RankLog]) -> list[Note]:
    """Only its folder ties a segment or a heartbeat to a rank. Downloading ranks into one undoes that."""
    neighbours: dict[tuple[Path, str], list[RankLog]] = {}
    for log in logs:
        neighbours.setdefault((log.path.parent, log.homes[0].launch), []).append(log)
    notes: list[Note] = []
    for (folder, _), together in neighbours.items():
        if len({log.place.rank for log in together}) > 1:
            notes = [RanksInOneFolder(folder)]
            for log in together:
                log.homes, log.heartbeat = [], None
    return notes


def group_into_launches(logs: list[RankLog]) -> list[RecordedLaunch]:
    """The oldest first."""
    launches: dict[str, RecordedLaunch] = {}
    # Ranks that agreed on a name first, so that the others can find them.
    for log in sorted(logs, key=lambda log: (not log.header.agreed, log.header.start_s)):
        name = log.header.launch
        if not log.header.agreed and name not in launches:
            name = _nearest_launch(log, list(launches.values())) or name
        siblings = launches.setdefault(name, RecordedLaunch(name)).logs
        rank = log.place.rank
        siblings[rank] = _merge_copies(siblings[rank], log) if rank in siblings else log
    return sorted(launches.values(), key=lambda launch: launch.first.header.start_s)


def _nearest_launch(log: RankLog, launches: list[RecordedLaunch]) -> str | None:
    nearest, least_gap_s = None, math.inf
    for launch in launches:
        if log.place.rank in launch.logs:
            if launch.logs[log.place.rank].header.launch == log.header.launch:
                return launch.name  # A copy of a file that has joined already.
            continue
        first = launch.first.header
        gap_s = abs(first.start_s - log.header.start_s)
        same_job = first.place.world_size == log.place.world_size
        if same_job and gap_s < least_gap_s and not first.model.is_another_model_than(log.header.model):
            nearest, least_gap_s = launch.name, gap_s
    return nearest if least_gap_s <= _SAME_LAUNCH_S else None


def _merge_copies(one: RankLog, other: RankLog) -> RankLog:
    """The same file may have been copied twice, at different times, and not always with its neighbours."""
    fuller = max(one, other, key=lambda log: (log.step_count, len(log.events)))
    fuller.homes = one.homes + other.homes
    fuller.heartbeat = latest_heartbeat([one.heartbeat, other.heartbeat])
    return fuller


def latest_that_trained(launches: Sequence[RecordedLaunch]) -> RecordedLaunch:
    return next((launch for launch in reversed(launches) if len(launch.steps)), launches[-1])


def launches_of_one_model(
    launches: list[RecordedLaunch], name: str | None
) -> tuple[list[RecordedLaunch], list[Note]]:
    """Those of the model that the named launch trained, or else the latest launch."""
    named = [launch for launch in launches if name in (None, launch.name)]
    if not named:
        raise UserError(f"no launch is named {name}; the latest is {launches[-1].name}")
    # A launch that failed early may not have recorded its model.
    chosen = next((launch for launch in reversed(named) if launch.model != ModelShape()), named[-1])
    own: list[RecordedLaunch] = []
    others: list[RecordedLaunch] = []
    for launch in reversed(launches):
        if not launch.model.is_another_model_than(chosen.model):
            own.append(launch)
        elif all(launch.model.is_another_model_than(other.model) for other in others):
            others.append(launch)
    if not others:
        return launches, []
    shown, hidden = chosen.model.to_json(), others[0].model.to_json()
    differences = {
        key: (value, hidden[key]) for key, value in shown.items() if hidden.get(key, value) != value
    }
    return own[::-1], [OtherModels(own[0].name, [launch.name for launch in others], differences)]
