"""What happened inside the microbatches of a run's detail steps."""

from __future__ import annotations

from dataclasses import dataclass

from mindspeed_perf.analysis.details.collectives import Collectives, match_collectives
from mindspeed_perf.analysis.details.limits import Limits, limits_by_stage
from mindspeed_perf.analysis.details.passes import Parts, Passes, split_passes
from mindspeed_perf.analysis.details.records import RankSteps, load_records
from mindspeed_perf.analysis.details.selection import select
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
    records = None if selection is None else load_records(run, selection)
    if records is None:
        return None
    collectives = match_collectives(records)
    passes, parts = split_passes(records, collectives)
    limits = limits_by_stage(run, records.rank_steps, passes, parts, collectives)
    return Details(records.rank_steps, passes, parts, collectives, limits)
