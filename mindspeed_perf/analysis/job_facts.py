"""A job's layout and options, in the forms that the step graph and the causes need."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.groups import group_ids
from mindspeed_perf.analysis.simulation.schedules import Schedule, schedule_named
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.stacks.launch_options import LaunchOptions


def schedule_of(run: StepTable) -> Schedule | None:
    """None for a schedule that the analysis does not know."""
    return schedule_named(run.schedule, run.ranks[0].stages, run.chunks)


def launch_options(run: StepTable) -> LaunchOptions:
    header = run.header
    return LaunchOptions(
        header.arguments, header.accepts or (), header.versions, run.layout.stages, run.chunks
    )


def rank_attribute(run: StepTable, name: str) -> Array:
    """By column."""
    return np.array([getattr(place, name) for place in run.ranks])


def compute_groups(run: StepTable) -> Array:
    """By column: a number, from 0, that is the same for the ranks of one TP, CP and EP group.

    Such ranks wait for each other inside their forwards and backwards, so those cannot tell them apart.
    """
    first = run.ranks[0]
    expert_shards = launch_options(run).expert_tensor_shards or first.tp_size
    # An expert group spreads over neighbouring replicas once it outgrows one.
    replicas = max(1, first.ep_size * expert_shards // (first.tp_size * first.cp_size))
    return group_ids(rank_attribute(run, "stage"), rank_attribute(run, "dp_rank") // replicas)
