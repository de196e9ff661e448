"""A job's layout and options, in the forms that the step graph and the causes need."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.groups import by_group, group_ids
from mindspeed_perf.analysis.numbers import median
from mindspeed_perf.analysis.simulation.schedules import Schedule, schedule_named
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.stacks.configuration.choices import Placement, Refusal
from mindspeed_perf.stacks.configuration.placing import place, recorded_placing
from mindspeed_perf.stacks.launch_options import LaunchOptions

_LONG_PAUSE_SHARE = 0.1


def schedule_of(run: StepTable) -> Schedule | None:
    """None for a schedule that the analysis does not know."""
    return schedule_named(run.schedule, run.ranks[0].stages, run.chunks)


_SIZE_ARGUMENTS = {
    "tp": "tensor_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
}


def launch_options(run: StepTable) -> LaunchOptions:
    header = run.header
    return LaunchOptions(
        header.arguments, header.accepts or (), header.versions, run.layout.stages, run.chunks
    )


def recorded_placement(options: LaunchOptions) -> Placement | None:
    try:
        return place(options, recorded_placing(options), options.stages, options.chunks)
    except Refusal:
        return None


def rank_attribute(run: StepTable, name: str) -> Array:
    """By column."""
    return np.array([getattr(place, name) for place in run.ranks])


def host_numbers(run: StepTable) -> Array:
    """By column: a number, from 0, for its host."""
    return np.asarray(np.unique(rank_attribute(run, "host"), return_inverse=True)[1])


def microbatch_counts(run: StepTable, rows: Array) -> Array:
    """By step; 1 where that is not recorded."""
    return np.asarray(np.nan_to_num(median(run.table["microbatches"][rows], axis=1), nan=1))


def compute_groups(run: StepTable) -> Array:
    """By column: a number, from 0, that is the same for the ranks of one TP, CP and EP group.

    Such ranks wait for each other inside their forwards and backwards, so those cannot tell them apart.
    """
    return group_ids(
        rank_attribute(run, "stage"), rank_attribute(run, "dp_rank") // _replicas_in_a_group(run)
    )


def group_compute_ms(run: StepTable, rows: Array) -> Array:
    """By step and group, without pauses and the loss function, where replicas may wait for each other.

    A group's ranks sit out each other's pauses. If several pause for long, the compute is unknown.
    """
    table, group_of = run.table, compute_groups(run)
    own_ms = table["forward_ms"][rows] + table["backward_ms"][rows]
    own_ms = np.where(own_ms > 0, own_ms, np.nan)
    pause_ms = np.nan_to_num(table["host_gc_ms"][rows])
    own_ms = np.maximum(own_ms - np.nan_to_num(table["loss_function_ms"][rows]), 0.05 * own_ms)
    # A pause that the device's backlog hid took nothing from the span, so it cannot make a step quick.
    microbatches = np.maximum(microbatch_counts(run, rows), 1)[:, None]
    is_calm = pause_ms < _LONG_PAUSE_SHARE * own_ms
    usual_ms = median(np.where(is_calm, own_ms / microbatches, np.nan), axis=0) * microbatches
    floor_ms = np.where(is_calm | np.isnan(usual_ms), 0.05 * own_ms, np.minimum(own_ms, usual_ms))
    net_ms = np.maximum(own_ms - pause_ms, floor_ms)
    least_ms = by_group(np.fmin, group_of, net_ms.T)
    other_pauses_ms = by_group(np.add, group_of, pause_ms.T) - by_group(np.maximum, group_of, pause_ms.T)
    return np.where(other_pauses_ms > _LONG_PAUSE_SHARE * least_ms, np.nan, least_ms).T


def compute_group_size(run: StepTable) -> int:
    return run.ranks[0].tp_size * run.ranks[0].cp_size * _replicas_in_a_group(run)


def axes_inside_compute(run: StepTable) -> list[str]:
    """Those of TP, CP and EP that the job has. The rows of an export with one group do not show its size."""
    options, sizes = launch_options(run), run.layout.parallel_sizes
    return [
        axis
        for axis, argument in _SIZE_ARGUMENTS.items()
        if max(sizes[axis], options.count(argument) or 1) > 1
    ]


def _replicas_in_a_group(run: StepTable) -> int:
    first = run.ranks[0]
    expert_shards = launch_options(run).expert_tensor_shards or first.tp_size
    # An expert group spreads over neighbouring replicas once it outgrows one.
    return max(1, first.ep_size * expert_shards // (first.tp_size * first.cp_size))
