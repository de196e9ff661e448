"""What the planner would have predicted for a restart, from the steps before it alone."""

from __future__ import annotations

from dataclasses import replace
from typing import Dict, Optional

import numpy as np

from mindspeed_perf.analysis.changed_settings import ChangedSetting
from mindspeed_perf.analysis.configuration_changes import ConfigurationChange
from mindspeed_perf.analysis.planning.estimate import Estimate
from mindspeed_perf.analysis.planning.planner import Planner
from mindspeed_perf.analysis.planning.recorded_job import configuration_of, recorded_job
from mindspeed_perf.analysis.sources.detail_steps import some_detail_steps
from mindspeed_perf.analysis.sources.job_steps import Window, is_inside, latest_attempts
from mindspeed_perf.analysis.sources.launches import RecordedLaunch, latest_that_trained
from mindspeed_perf.analysis.sources.run import read_table
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.summary import Summary
from mindspeed_perf.stacks.configuration.choices import Refusal
from mindspeed_perf.stacks.configuration.words import belongs_to_a_configuration

#: By the name of the launch that began with the change.
KeptGains = Dict[str, Optional[Estimate]]
# Each change costs a replay, of at most so many steps summed over the ranks.
_MOST_CHANGES, _MOST_RANK_STEPS = 3, 2048
_FEWEST_STEPS, _MOST_STEPS, _MOST_DETAIL_STEPS = 3, 32, 2
_MODELLED_LAYOUT = ("ranks", "schedule", "chunks", "pp", "dp")
# With another of these, the earlier costs say nothing.
_OTHER_COSTS = (("layout", "tp"), ("layout", "cp"), ("layout", "ep"), ("device", "name"), ("device", "kind"))


def with_predicted_gains(summary: Summary, run: StepTable, kept: KeptGains | None = None) -> Summary:
    """For its latest changes. A reader that follows the job passes `kept`, so that each is predicted once."""
    kept = {} if kept is None else kept
    changes = list(summary.configuration_changes)
    for place, change in list(enumerate(changes))[-_MOST_CHANGES:]:
        if change.launch not in kept:
            with np.errstate(all="ignore"):
                kept[change.launch] = _predicted_gain(run, change)
        if gain := kept[change.launch]:
            changes[place] = replace(
                change,
                predicted_gain_fraction=round(gain.value, 4),
                predicted_gain_fraction_range=(round(gain.low, 4), round(gain.high, 4)),
            )
    return replace(summary, configuration_changes=changes)


def is_modelled(setting: ChangedSetting) -> bool:
    if setting.group == "arguments":
        return belongs_to_a_configuration(setting.name)
    return setting.group == "layout" and setting.name in _MODELLED_LAYOUT


def _predicted_gain(run: StepTable, change: ConfigurationChange) -> Estimate | None:
    has_other_costs = any((setting.group, setting.name) in _OTHER_COSTS for setting in change.settings)
    if has_other_costs or change.steps_before is None or not any(map(is_modelled, change.settings)):
        return None
    index = [launch.name for launch in run.launches].index(change.launch)
    try:
        target = configuration_of(run.launches[index])
        earlier = _latest_steps(run.title, run.launches[:index], change.steps_before)
        planner = Planner(recorded_job(earlier, earlier.rows()), at_full_batch=False)
        if target == planner.configuration:
            return None
        return planner.predict([target])[0].gain
    except Refusal:
        return None


def _latest_steps(title: str, launches: list[RecordedLaunch], window: Window) -> StepTable:
    """The run's own table may lack them: they may be abandoned, or have other parallel sizes."""
    job = latest_attempts(launches, window)
    count = int(np.clip(_MOST_RANK_STEPS // len(job.ranks), _FEWEST_STEPS, _MOST_STEPS))
    steps = np.sort(job.as_done(is_inside(job.steps, window) & ~job.warm_up)[-count:])
    details = some_detail_steps(latest_that_trained(launches), job.steps[job.steps <= window[1]])
    return read_table(title, launches, job, steps, details[-_MOST_DETAIL_STEPS:])[0]
