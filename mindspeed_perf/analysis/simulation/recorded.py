"""Operations from the steps that we recorded, whether in a run directory or in its export."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator

import numpy as np

from mindspeed_perf.analysis.groups import group_ids, over_groups
from mindspeed_perf.analysis.host_time import between_steps_ms
from mindspeed_perf.analysis.job_facts import compute_groups, rank_attribute, schedule_of
from mindspeed_perf.analysis.numbers import median, sample_evenly, side_by_side
from mindspeed_perf.analysis.parallel import in_threads
from mindspeed_perf.analysis.progress import Work, tracked
from mindspeed_perf.analysis.recorded_step import PAUSES, Pause, RecordedStep, recorded_step
from mindspeed_perf.analysis.simulation.engine import Obstacle, Unreplayable
from mindspeed_perf.analysis.simulation.operations import SLACK_MS, Collectives, LeadIn, Operations, Order
from mindspeed_perf.analysis.sources.export_columns import exported_step
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.timeline import (
    build_timeline,
    match_messages,
    ordinals,
    rows_with_spans,
    span_records,
)
from mindspeed_perf.schema.spans import FUSED, SpanKind, Trait

_SPAN_BUDGET = 4_000_000
#: In a smaller step, threads would mostly wait for each other.
_MANY_SPANS = 50_000
_FEWEST_STEPS, MOST_STEPS = 4, 64
_MOST_EARLY_ENDS = 0.03
_MOST_UNWAITED_LEAD = 0.1
# The ranks that a collective spans, by the attributes in which they agree.
_WHOLE_JOB = ()
_REPLICAS = ("stage", "tp_rank")
_MODEL_COPY = ("dp_rank", "cp_rank")
_PIPELINE = ("dp_rank", "tp_rank", "cp_rank")


def recorded_operations(run: StepTable, by_row: dict[int, RecordedStep | None]) -> Operations:
    sample = _of_one_shape(by_row)
    rows, steps = np.array(list(sample)), list(sample.values())
    spans, column = steps[0].spans, steps[0].column
    if (spans["flags"] & FUSED).any():
        raise Unreplayable(Obstacle.FUSED)
    kind = spans["kind"].astype(int)
    is_compute = np.isin(kind, SpanKind.having(Trait.COMPUTE))
    start_ms = side_by_side([step.start_ms for step in steps])
    end_ms = side_by_side([step.end_ms for step in steps])

    is_first = np.diff(column, prepend=-1) != 0
    followers, is_last = np.flatnonzero(~is_first), np.roll(is_first, -1)
    step_ms = run.table["step_ms"][rows]
    outside_ms = step_ms[:, column[is_first]].T - (end_ms[is_last] - start_ms[is_first])
    # A rank's syncs of shared gradients each sum something else, so each is a type of its own.
    shared = np.flatnonzero(kind == SpanKind.SHARED_GRAD_SYNC)
    nth_shared = np.zeros(len(kind), dtype=int)
    nth_shared[shared] = ordinals(column[shared])
    operations = Operations(
        rows,
        measured_ms=_measured_ms(run, rows),
        kind=kind,
        type=group_ids(kind, nth_shared),
        is_transfer=~is_compute,
        column=column,
        chunk=spans["chunk"],
        microbatch=spans["microbatch"],
        start_ms=start_ms,
        end_ms=end_ms,
        pauses=_stacked_pauses(steps),
        order=Order(followers, followers - 1),
        collectives=[],
        # A wait for a message whose sender has no record keeps its measured length.
        messages=match_messages(run.ranks, spans, column),
        lead_in=LeadIn(np.flatnonzero(is_first), np.maximum(np.nan_to_num(outside_ms), 0)),
    )
    operations.collectives += _syncs(run, operations, steps[0].is_embedding_sync)
    _couple_computes(run, operations, np.flatnonzero(is_compute))
    return _with_loss_all_reduce(run, operations, side_by_side([step.loss_start_ms for step in steps]))


def _measured_ms(run: StepTable, rows: Array) -> Array:
    """If one rank works on after a step, the others wait in the next. The replay has that in the first."""
    before = np.where(run.steps[rows - 1] == run.steps[rows] - 1, rows - 1, rows)
    after_ms, carried_ms = (np.nan_to_num(between_steps_ms(run, each)) for each in (rows, before))
    since_the_last_end_ms = median(run.table["step_ms"][rows] - after_ms + carried_ms, axis=1)
    return np.asarray(since_the_last_end_ms - carried_ms.max(axis=1) + after_ms.max(axis=1))


def sampled_steps(run: StepTable, rows: Array) -> dict[int, RecordedStep | None]:
    """By row."""
    rows = replayable_rows(run, rows)
    count = np.clip(_SPAN_BUDGET / spans_in_step(run, rows[-1]), _FEWEST_STEPS, MOST_STEPS)
    return load_steps(run, sample_evenly(rows, int(count)).tolist())


def replayable_rows(run: StepTable, rows: Array) -> Array:
    """At least one, or it raises `Unreplayable`."""
    if schedule_of(run) is None:
        raise Unreplayable(Obstacle.UNKNOWN_SCHEDULE, run.schedule)
    plain = rows[~((run.table["evaluate_ms"][rows] + run.table["checkpoint_ms"][rows]) > 0).any(axis=1)]
    rows = rows_with_spans(run, plain if len(plain) else rows)
    if not len(rows):
        raise Unreplayable(Obstacle.NO_SPANS)
    return rows


def spans_in_step(run: StepTable, row: int) -> float:
    return max(1.0, float(np.nansum(run.table["span_count"][row])))


def load_steps(run: StepTable, rows: list[int]) -> dict[int, RecordedStep | None]:
    steps = _steps(run, rows, is_much=spans_in_step(run, rows[-1]) >= _MANY_SPANS)
    return {row: step for step, row in zip(steps, tracked(rows, Work.LOADING_STEPS))}


def _of_one_shape(steps: dict[int, RecordedStep | None]) -> dict[int, RecordedStep]:
    """By row: steps that all have the same operations."""
    by_shape: dict[bytes, dict[int, RecordedStep]] = {}
    for row, step in steps.items():
        if step is not None:
            by_shape.setdefault(step.shape, {})[row] = step
    if not by_shape:
        raise Unreplayable(Obstacle.NO_DEVICE_TIMES)
    # During a ramp-up steps differ in shape. The commonest counts, and among equals the latest.
    return max(by_shape.values(), key=lambda steps: (len(steps), max(steps)))


def _steps(run: StepTable, rows: list[int], is_much: bool) -> Iterator[RecordedStep | None]:
    if (trace := run.trace) is not None:
        return (exported_step(trace, int(run.steps[row]), rank_attribute(run, "rank")) for row in rows)
    records = dict(zip(rows, span_records(run, rows)))

    def step_of(row: int) -> RecordedStep | None:
        timeline = build_timeline(run, row, records[row])
        return None if timeline is None else recorded_step(timeline)

    return in_threads(step_of, rows, is_much)


def _stacked_pauses(steps: list[RecordedStep]) -> dict[SpanKind, Pause]:
    pauses = {}
    for kind in PAUSES:
        by_step = [step.pauses[kind] for step in steps]
        if any(side.any() for pause in by_step for side in pause):
            pauses[kind] = Pause(*(side_by_side(side) for side in zip(*by_step)))
    return pauses


def _across(run: StepTable, operations: Operations, members: Array, shared: tuple[str, ...]) -> Collectives:
    """Groups each rank's nth member with those of the ranks that agree in the `shared` attributes."""
    column = operations.column[members]
    keys = (rank_attribute(run, name)[column] for name in shared)
    return Collectives(members, group_ids(ordinals(column), *keys))


def _end_together(collectives: Collectives, start_ms: Array, end_ms: Array) -> bool:
    """Whether these behave as collectives. That depends on flags and scripts, so it is read off the times."""
    members, groups = collectives
    has_peers = np.bincount(groups)[groups] > 1
    if not has_peers.any():
        return False
    start_ms, end_ms = start_ms.take(members, axis=0), end_ms.take(members, axis=0)
    last_start_ms = over_groups(np.maximum, groups, start_ms)
    early_ms = np.maximum(last_start_ms - end_ms, 0)[has_peers]
    lead_ms = (last_start_ms - start_ms)[has_peers]
    # An overlapped sync is launched before its span, so it can end a little before the last rank's begins.
    sat_out_their_lead = early_ms.sum() < _MOST_UNWAITED_LEAD * lead_ms.sum()
    return bool((early_ms > SLACK_MS).mean() < _MOST_EARLY_ENDS or sat_out_their_lead)


def _syncs(run: StepTable, operations: Operations, is_embedding_sync: Array) -> Iterator[Collectives]:
    kind = operations.kind
    at_an_end = np.isin(rank_attribute(run, "stage"), (0, run.layout.stages - 1))[operations.column]
    # For each, the groups that it may span, the widest first.
    candidates = (
        (kind == SpanKind.GRAD_SYNC, [_REPLICAS]),
        (kind == SpanKind.PARAM_GATHER, [_REPLICAS]),
        (is_embedding_sync & at_an_end, [_PIPELINE]),
        (kind == SpanKind.OPTIMIZER, [_WHOLE_JOB, _MODEL_COPY, _REPLICAS]),
    )
    for chosen, choices in candidates:
        for shared in choices:
            collectives = _across(run, operations, np.flatnonzero(chosen), shared)
            if _end_together(collectives, operations.start_ms, operations.end_ms):
                yield collectives
                break


def _couple_computes(run: StepTable, operations: Operations, computes: Array) -> None:
    """The ranks of a TP, CP or EP group compute in step: one that comes early waits inside its span."""
    column = operations.column[computes]
    group_of = compute_groups(run)
    if group_of.max() + 1 == len(group_of):
        return  # Each rank is a group of its own.
    coupled = Collectives(computes, group_ids(group_of[column], ordinals(column)))
    if _end_together(coupled, operations.start_ms, operations.end_ms):
        operations.collectives.append(coupled)
    # They also sit out each other's pauses.
    for pause in operations.pauses.values():
        pause.inside_ms[computes] = over_groups(np.maximum, coupled.groups, pause.inside_ms[computes])


def _with_loss_all_reduce(run: StepTable, operations: Operations, loss_start_ms: Array) -> Operations:
    """Many scripts sum the loss over the replicas in every microbatch. That splits the forward in two."""
    forwards = np.flatnonzero(~np.isnan(loss_start_ms[:, 0]))
    summed = _across(run, operations, forwards, _REPLICAS)
    if not _end_together(summed, loss_start_ms, operations.end_ms):
        return operations
    count = len(operations.kind)
    losses = count + np.arange(len(forwards))

    def extended(values: Array, for_losses: Array | int | None = None) -> Array:
        """A loss takes its forward's value, unless another is given."""
        values = np.concatenate((values, values[forwards]))
        if for_losses is not None:
            values[count:] = for_losses
        return values

    end_ms = extended(operations.end_ms)
    end_ms[forwards] = loss_start_ms[forwards]
    # What followed such a forward now follows its loss.
    last_part = np.arange(count)
    last_part[forwards] = losses
    later, earlier = operations.order
    return replace(
        operations,
        kind=extended(operations.kind, SpanKind.LOSS),
        type=extended(operations.type, operations.type.max() + 1),
        is_transfer=extended(operations.is_transfer, True),
        column=extended(operations.column),
        chunk=extended(operations.chunk),
        microbatch=extended(operations.microbatch),
        start_ms=extended(operations.start_ms, loss_start_ms[forwards]),
        end_ms=end_ms,
        pauses={
            kind: Pause(extended(pause.inside_ms, 0), extended(pause.before_ms, 0))
            for kind, pause in operations.pauses.items()
        },
        order=Order(np.append(later, losses), np.append(last_part[earlier], forwards)),
        collectives=[*operations.collectives, Collectives(losses, summed.groups)],
    )
