"""Matches each collective across its members, to tell its transfer from the wait for the last member."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.details.records import Records
from mindspeed_perf.analysis.groups import by_group, group_ids
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.timeline import look_up
from mindspeed_perf.schema.details import DetailKind, Group
from mindspeed_perf.schema.spans import LAUNCH_ONLY

# A shorter wait found its collective finished, and says nothing about when that was.
_LEAST_WAIT_MS, _LEAST_WAIT_SHARE = 0.02, 0.02
# As in nccl-tests: how often the buffer crosses a link, less the rank's own share. Others cross it once.
_CROSSINGS = {
    "all_reduce": 2,
    "all_gather": 1,
    "reduce_scatter": 1,
    "all_to_all": 1,
    "gather": 1,
    "scatter": 1,
}


@dataclass
class Calls:
    """An entry for each collective of a process group."""

    step: Array
    group: Array
    operation: Array
    weight: Array
    bytes: Array
    bus_bytes: Array
    #: From the last member's arrival to its end. NaN if that was not seen.
    transfer_ms: Array


@dataclass
class Collectives:
    """An entry for each time that a rank stood still for a collective."""

    groups: list[Group]
    calls: Calls
    #: Its place among the detail records, and in `calls`.
    record: Array
    call: Array
    rank_step: Array
    weight: Array
    #: Its place in `Passes`, or -1.
    in_pass: Array
    exposed_ms: Array
    #: The part of `exposed_ms` after the last member had arrived. NaN if a member's record is missing.
    transfer_ms: Array
    #: It ran beside the step's stream, so what it cost the step is not known.
    on_another_stream: Array

    @property
    def group(self) -> Array:
        return np.asarray(self.calls.group[self.call])

    def on_axis(self, axis: str) -> Array:
        return np.array([group.axis == axis for group in self.groups], dtype=bool)[self.group]


def match_collectives(records: Records) -> Collectives:
    details, rank_steps = records.details, records.rank_steps
    sizes = np.array([*(group.size for group in records.groups), 0])
    chosen = np.flatnonzero(
        np.isin(details["kind"], (DetailKind.COLLECTIVE, DetailKind.COLLECTIVE_WAIT))
        & (sizes[details["group"]] > 1)
    )
    # A wait for a collective of the step before has no number, and so no partners.
    sequence = np.where(details["sequence"][chosen] < 0, -1 - chosen, details["sequence"][chosen])
    call = group_ids(rank_steps.step[records.rank_step[chosen]], details["group"][chosen], sequence)
    is_call = details["kind"][chosen] == DetailKind.COLLECTIVE
    is_launch = is_call & (details["flags"][chosen] & LAUNCH_ONLY > 0)
    member = call * len(rank_steps.step) + records.rank_step[chosen]
    ends, is_end = chosen[~is_launch], ~is_launch
    launches = look_up(member[is_launch], chosen[is_launch], member[is_end])
    exposed_ms = details["device_ms"][ends].astype(float)
    longest_ms, is_exact = _durations_from_arrival(records, ends, launches)

    ended = group_ids(call[is_end])
    example = by_group(np.minimum, ended, ends)
    group, operation = details["group"][example], details["name"][example]
    # The member that comes last waits for nobody. Replicas are too many to read them all.
    is_replicas = np.array([one.axis == "dp" for one in records.groups], dtype=bool)[group]
    is_complete = np.bincount(ended) >= np.where(is_replicas, 2, sizes[group])
    shortest_ms = np.where(is_complete, by_group(np.minimum, ended, longest_ms), np.nan)
    was_seen = by_group(np.logical_or, ended, is_exact & (longest_ms == shortest_ms[ended]))
    size_bytes = np.maximum(details["bytes"][ends], np.where(launches < 0, 0, details["bytes"][launches]))
    size_bytes = by_group(np.maximum, ended, size_bytes).astype(float)
    crossings = np.array([_CROSSINGS.get(name, 0) for name in records.names])[operation]
    calls = Calls(
        rank_steps.step[records.rank_step[example]],
        group,
        operation,
        records.weight[example],
        size_bytes,
        bus_bytes=size_bytes * np.where(crossings, crossings * (1 - 1 / sizes[group]), 1),
        transfer_ms=np.where(was_seen, shortest_ms, np.nan),
    )
    return Collectives(
        records.groups,
        calls,
        record=ends,
        call=ended,
        rank_step=records.rank_step[ends],
        weight=records.weight[ends],
        in_pass=details["span"][ends],
        exposed_ms=exposed_ms,
        transfer_ms=np.minimum(exposed_ms, shortest_ms[ended]),
        on_another_stream=np.isnan(details["device_start_ms"][ends]) & np.isfinite(exposed_ms),
    )


def _durations_from_arrival(records: Records, ends: Array, launches: Array) -> tuple[Array, Array]:
    """The most that each collective can have taken from this rank's arrival, and whether it took that."""
    start_ms, length_ms = records.details["device_start_ms"], records.details["device_ms"]
    waited_ms = length_ms[ends].astype(float)
    end_ms = start_ms[ends] + waited_ms
    is_blocking = records.details["kind"][ends] == DetailKind.COLLECTIVE
    launch_ms = np.where(launches < 0, np.nan, start_ms[launches])
    was_exposed = waited_ms > np.maximum(_LEAST_WAIT_MS, _LEAST_WAIT_SHARE * (end_ms - launch_ms))

    # A group's collectives run in order, so one may have queued behind the one before it.
    queue = group_ids(records.rank_step[ends], records.details["group"][ends])
    sequence = records.details["sequence"][ends]
    order = np.lexsort((sequence, queue))
    before = np.empty_like(order)
    before[order] = np.roll(order, 1)
    follows = (queue[before] == queue) & (sequence[before] < sequence)
    may_have_queued = follows & (end_ms[before] > launch_ms)
    start_is_known = ~may_have_queued | (was_exposed[before] & (end_ms[before] <= end_ms))
    began_ms = np.where(may_have_queued & start_is_known, end_ms[before], launch_ms)
    is_timed = ~is_blocking & np.isfinite(end_ms - began_ms)
    longest_ms = np.where(is_timed, np.maximum(end_ms - began_ms, waited_ms), waited_ms)
    return longest_ms, is_blocking | (is_timed & was_exposed & start_is_known)
