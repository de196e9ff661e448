"""What the detail steps could not see. Such a figure is missing, and never zero."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Dict

import numpy as np

from mindspeed_perf.analysis.details.collectives import Collectives
from mindspeed_perf.analysis.details.passes import MODEL_PARTS, Parts, Passes
from mindspeed_perf.analysis.details.records import RankSteps
from mindspeed_perf.analysis.job_facts import compute_group_size, launch_options
from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.sources.records import section
from mindspeed_perf.analysis.sources.step_file import StaleIndex
from mindspeed_perf.analysis.sources.step_table import EVERY_STEP, StepTable
from mindspeed_perf.schema.details import AXES, EXPERTS, LAYERS, ModelPart
from mindspeed_perf.stacks.detail_limits import graph_argument

#: For an axis, LAYERS or EXPERTS: why it is not measured. A reason of the recorder's, or one of those below.
Limits = Dict[str, str]
NO_RECORDS, NO_TIMES, OTHER_STREAM = "no_records", "no_times", "other_stream"
_MOST_ON_OTHER_STREAMS = 0.1


@dataclass(frozen=True)
class NotMeasured(Note):
    limits: Limits


@dataclass(frozen=True)
class NoDetailSteps(Note):
    #: The argument that turns CUDA graphs on, if that is why.
    graph_argument: str | None
    #: The user chose the steps, and others may have one.
    in_window: bool


def notes_on_limits(run: StepTable, by_stage: dict[int, Limits] | None) -> list[Note]:
    """Older formats and traces never have details, and a job without groups misses only its layers."""
    if by_stage is not None:
        limits = {key: reason for of_stage in by_stage.values() for key, reason in of_stage.items()}
        return [NotMeasured(limits)] if limits else []
    if run.trace is not None or run.header.format < 2 or compute_group_size(run) == 1:
        return []
    return [NoDetailSteps(graph_argument(run.header.arguments), in_window=run.window != EVERY_STEP)]


def limits_by_stage(
    run: StepTable, rank_steps: RankSteps, passes: Passes, parts: Parts, collectives: Collectives
) -> dict[int, Limits]:
    on_axis = {axis: collectives.on_axis(axis) for axis in AXES}
    stage_of_part = rank_steps.stage[passes.rank_step[parts.in_pass]]
    limits = {}
    for stage in np.unique(rank_steps.stage).tolist():
        stage_parts, found = stage_of_part == stage, _recorded(run, rank_steps, stage)
        timed = stage_parts & parts.is_timed
        if not np.isfinite(parts.work_ms[timed]).any():
            found.setdefault(LAYERS, NO_TIMES if timed.any() else NO_RECORDS)
        is_dense = LAYERS not in found and MODEL_PARTS.index(ModelPart.MOE) not in parts.part[stage_parts]
        if launch_options(run).has_experts and not is_dense and not (parts.tokens[stage_parts] >= 0).any():
            found.setdefault(EXPERTS, NO_RECORDS)
        on_stage = rank_steps.stage[collectives.rank_step] == stage
        for axis in AXES:
            chosen = on_stage & on_axis[axis]
            rank_step, exposed_ms = collectives.rank_step[chosen], collectives.exposed_ms[chosen]
            beside_ms = exposed_ms[collectives.on_another_stream[chosen]]
            if not chosen.any():
                if run.layout.parallel_sizes[axis] > 1 and not (axis == "ep" and is_dense):
                    found.setdefault(axis, NO_RECORDS)
            elif np.isin(rank_step, rank_step[np.isnan(exposed_ms)]).all():
                found.setdefault(axis, NO_TIMES)
            elif np.nansum(beside_ms) > _MOST_ON_OTHER_STREAMS * np.nansum(exposed_ms):
                found.setdefault(axis, OTHER_STREAM)
        limits[stage] = found
    return limits


def _recorded(run: StepTable, rank_steps: RankSteps, stage: int) -> Limits:
    """A stage's ranks run the same code, so one speaks for all."""
    place = run.ranks[rank_steps.column[rank_steps.stage == stage][0]]
    file = run.launches[run.launch_of[rank_steps.rows[0]]].logs[place.rank].file
    found: Limits = {}
    with suppress(OSError, StaleIndex):
        for line in file.lines(rank_steps.steps) if file else ():
            reasons = section(line, "not_measured")
            found.update({key: str(reasons[key]) for key in (*AXES, LAYERS, EXPERTS) if key in reasons})
    return found
