"""What a restart with other settings or hosts changed, and what the job gained by it."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.changed_settings import ChangedSetting
from mindspeed_perf.analysis.difference import FEWEST_STEPS, Difference, difference, rate
from mindspeed_perf.analysis.sources.configurations import moved_ranks, speed_changes
from mindspeed_perf.analysis.sources.job_steps import is_inside, surviving_steps, warm_up_steps
from mindspeed_perf.analysis.sources.launches import RecordedLaunch
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable

#: On each side. Steps further away would count other events towards the change.
_MOST_STEPS = 100
_FALSE_ALARMS = 0.025


@dataclass(frozen=True)
class ConfigurationChange:
    #: The first of the new configuration.
    launch: str
    step: int
    settings: list[ChangedSetting]
    #: Those that run on another host or device.
    moved_ranks: list[int]
    hosts_removed: list[str]
    hosts_added: list[str]
    #: The first and last of the steps that are compared. None if there is none.
    steps_before: tuple[int, int] | None
    steps_after: tuple[int, int] | None
    step_ms: Difference
    samples_per_second: Difference
    #: The share of the time per sample that was saved.
    gain_fraction: float | None
    #: From the earlier steps alone. `predicted_gains.py` fills these in.
    predicted_gain_fraction: float | None = None
    predicted_gain_fraction_range: tuple[float, float] | None = None


class _Steps(NamedTuple):
    numbers: Array
    step_ms: Array
    samples: Array

    @property
    def ends(self) -> tuple[int, int] | None:
        return (int(self.numbers[0]), int(self.numbers[-1])) if len(self.numbers) else None


def configuration_changes(run: StepTable) -> list[ConfigurationChange]:
    """Those within the window, the oldest first. It includes launches with other parallel sizes."""
    trained = [index for index in run.launches_in_window if len(run.launches[index].steps)]
    configurations = [list(own) for _, own in groupby(trained, run.configuration_of.__getitem__)]
    surviving = surviving_steps(run.launches)
    return [_change(run, old, new, surviving) for old, new in zip(configurations, configurations[1:])]


def _change(run: StepTable, old: list[int], new: list[int], surviving: list[Array]) -> ConfigurationChange:
    earlier, later = run.launches[old[-1]], run.launches[new[0]]
    before = _read(run, _steady_steps(run, old, surviving)[-_MOST_STEPS:])
    after = _read(run, _steady_steps(run, new, surviving)[:_MOST_STEPS])
    moved = moved_ranks(earlier, later)
    # The host of a rank that only left no record has not come or gone.
    resized = earlier.first.place.world_size != later.first.place.world_size
    old_hosts, new_hosts = (
        _hosts(launch, [*launch.logs] if resized else moved) for launch in (earlier, later)
    )
    throughput = difference(
        rate(before.samples, before.step_ms), rate(after.samples, after.step_ms), _FALSE_ALARMS
    )
    return ConfigurationChange(
        launch=later.name,
        step=int(later.steps[0]),
        settings=speed_changes(earlier, later),
        moved_ranks=moved,
        hosts_removed=sorted(old_hosts - _hosts(later, [*later.logs])),
        hosts_added=sorted(new_hosts - _hosts(earlier, [*earlier.logs])),
        steps_before=before.ends,
        steps_after=after.ends,
        step_ms=difference(before.step_ms, after.step_ms, _FALSE_ALARMS),
        samples_per_second=throughput,
        gain_fraction=round(1 - throughput.a / throughput.b, 4) if throughput.a and throughput.b else None,
    )


def _hosts(launch: RecordedLaunch, ranks: list[int]) -> set[str]:
    return {launch.logs[rank].place.host for rank in ranks}


def _steady_steps(run: StepTable, launches: list[int], surviving: list[Array]) -> Array:
    """Pairs of a launch and a step. Abandoned steps serve if too few survived, as in a trial of new flags."""
    pairs, survived = [], []
    for index in launches:
        steps = run.launches[index].steps
        steps = steps[warm_up_steps(len(steps)) :]
        steps = steps[is_inside(steps, run.window)]
        pairs.append(np.column_stack((np.full(len(steps), index), steps)))
        survived.append(np.isin(steps, surviving[index]))
    every, kept = np.concatenate(pairs), np.concatenate(survived)
    return np.asarray(every[kept] if kept.sum() >= FEWEST_STEPS else every)


def _read(run: StepTable, pairs: Array) -> _Steps:
    """On one rank's clock, since ranks end every step together."""
    columns = [np.empty((3, 0))]
    for index in np.unique(pairs[:, 0]):
        file = run.launches[index].typical_log.file
        assert file is not None
        figures = file.figures(pairs[pairs[:, 0] == index, 1])
        own = np.array([figures.column(name) for name in ("step", "step_ms", "batch_size")])
        columns.append(own[:, ~(figures.column("failed") > 0)])
    return _Steps(*np.concatenate(columns, axis=1))
