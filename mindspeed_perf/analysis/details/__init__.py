"""What happened inside the microbatches of a run's detail steps."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from mindspeed_perf.analysis.details.collectives import Collectives, match_collectives
from mindspeed_perf.analysis.details.limits import Limits, limits_by_stage
from mindspeed_perf.analysis.details.passes import Parts, Passes, split_passes
from mindspeed_perf.analysis.details.records import RankSteps, load_records
from mindspeed_perf.analysis.details.selection import Selection, select
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable


@dataclass
class Details:
    rank_steps: RankSteps
    passes: Passes
    parts: Parts
    collectives: Collectives
    #: For each stage that was read.
    limits: dict[int, Limits]


def read_details(run: StepTable, rows: Array) -> Details | None:
    """Of the latest launch among the rows. None if it has no detail step on disk."""
    selection = select(run, rows)
    if selection is None:
        return None
    if run.kept_details is None:
        return _read(run, selection)
    launch, counts = run.latest_launch(selection.rows).name, run.table["detail_count"]
    key = (run.steps[selection.rows].tolist(), len(run.ranks), np.nansum(counts[selection.rows]))
    if run.kept_details.get(launch, (None,))[0] != key:
        run.kept_details[launch] = key, _read(run, selection)
    details: Details | None = run.kept_details[launch][1]
    if details is None:
        return None
    rows = np.searchsorted(run.steps, details.rank_steps.steps)
    return replace(details, rank_steps=replace(details.rank_steps, rows=rows))


def _read(run: StepTable, selection: Selection) -> Details | None:
    records = load_records(run, selection)
    if records is None:
        return None
    collectives = match_collectives(records)
    passes, parts = split_passes(records, collectives)
    limits = limits_by_stage(run, records.rank_steps, passes, parts, collectives)
    return Details(records.rank_steps, passes, parts, collectives, limits)
