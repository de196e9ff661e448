"""What else happened when something changed: a restart, a checkpoint, an evaluation or a new batch size."""

from __future__ import annotations

import enum
from typing import Sequence

import numpy as np

from mindspeed_perf.analysis.numbers import median
from mindspeed_perf.analysis.sources.job_steps import WARM_UP_STEPS
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable

_NEAR_STEPS = 2
_LEAST_SHARE = 0.8
# What is near most steps is near any change.
_MOST_CHANCE = 0.35


class Occasion(str, enum.Enum):
    """The value is the name in JSON."""

    RESTART = "restart"
    CHECKPOINT = "checkpoint"
    EVALUATION = "evaluation"
    BATCH_SIZE = "batch_size"


def coinciding(run: StepTable, steps: Sequence[int]) -> tuple[Occasion, ...]:
    """Those that come at, or just before, nearly all of the steps."""
    if not len(steps):
        return ()
    found = []
    for occasion, occurred in _occasions(run).items():
        reach = _NEAR_STEPS + (WARM_UP_STEPS if occasion is Occasion.RESTART else 0)
        near = (occurred[:, None] + np.arange(reach + 1)).ravel()
        is_rare = len(occurred) == 1 or np.isin(run.steps, near).mean() <= _MOST_CHANCE
        if is_rare and np.isin(steps, near).mean() >= _LEAST_SHARE:
            found.append(occasion)
    return tuple(found)


def _occasions(run: StepTable) -> dict[Occasion, Array]:
    events = [event for launch in run.launches for event in launch.first.events]
    batch_size = median(run.table["batch_size"], axis=1)
    restarts = [launch.steps[0] for launch in run.launches if len(launch.steps)][1:]
    return {
        Occasion.RESTART: np.array(restarts, dtype=int),
        Occasion.CHECKPOINT: np.array([event.step or 0 for event in events if event.type == "checkpoint"]),
        Occasion.EVALUATION: run.steps[(run.table["evaluate_ms"] > 0).any(axis=1)],
        Occasion.BATCH_SIZE: run.steps[1:][np.abs(np.diff(batch_size)) > 0],
    }
