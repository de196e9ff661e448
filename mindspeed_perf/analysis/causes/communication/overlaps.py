"""What the planner predicts for running one kind of communication beside compute."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from mindspeed_perf.analysis.planning.planner import Planner, Prediction
from mindspeed_perf.stacks.communication_overlap import overlap_flags


class PlannedOverlap(NamedTuple):
    prediction: Prediction
    fits: bool


def planned_overlap(planner: Planner, axis: str) -> PlannedOverlap:
    flags = overlap_flags(planner.job.options, axis)
    prediction = planner.what_if(flags.add, without=flags.remove)
    return PlannedOverlap(replace(prediction, flags=flags), planner.is_safe(prediction))
