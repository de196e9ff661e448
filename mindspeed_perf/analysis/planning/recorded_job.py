"""What the planner's models are calibrated from."""

from __future__ import annotations

from dataclasses import dataclass

from mindspeed_perf.analysis.details.breakdown import Breakdown
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.stacks.configuration.choices import Configuration
from mindspeed_perf.stacks.launch_options import LaunchOptions


@dataclass(frozen=True)
class RecordedJob:
    run: StepTable
    #: Steps of one configuration and one batch size.
    rows: Array
    #: Of some of those steps. None if they cannot be replayed.
    graph: StepGraph | None
    #: None without detail steps.
    breakdown: Breakdown | None
    options: LaunchOptions
    configuration: Configuration
