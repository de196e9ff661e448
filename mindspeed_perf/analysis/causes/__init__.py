"""A module or a folder for each cause of lost time. Its sentences are in `report/causes/`."""

from __future__ import annotations

from typing import Callable, Sequence

from mindspeed_perf.analysis.causes import (
    bubble,
    checkpoint,
    expert_imbalance,
    jitter,
    job_slowdown,
    sequence_imbalance,
    slow_end_stage,
    slow_rank,
    stage_imbalance,
)
from mindspeed_perf.analysis.causes.communication import exposed_communication, slow_group_link, slow_link
from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.memory import leak, pressure
from mindspeed_perf.analysis.causes.pauses import batch_preparation, data_wait, gc_pause, host_work
from mindspeed_perf.analysis.finding import Evidence, Finding

#: They run in this order, and each sees the earlier findings. Most leave out what those explain.
FAULTS: tuple[Callable[[Context], Sequence[Finding[Evidence]]], ...] = (
    slow_rank.find,
    slow_group_link.find,
    expert_imbalance.find,
    batch_preparation.find,
    slow_end_stage.find,
    sequence_imbalance.find,
    stage_imbalance.find,
    data_wait.find,
    gc_pause.find,
    host_work.find,
    checkpoint.find,
    leak.find,
    pressure.find,
    slow_link.find,
    jitter.find,
    job_slowdown.find,
    exposed_communication.find,
)
CAUSES = (*FAULTS, bubble.find)
