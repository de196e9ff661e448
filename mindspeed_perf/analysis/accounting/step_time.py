"""A step's time by part, in milliseconds. Waiting counts towards what is waited for."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.accounting.parts import OUTSIDE_STEPS, Part, Parts
from mindspeed_perf.analysis.accounting.rare_stalls import recount_rare_stalls
from mindspeed_perf.analysis.details.breakdown import RECOMPUTE, Breakdown
from mindspeed_perf.analysis.groups import by_group
from mindspeed_perf.analysis.host_time import between_steps_ms, host_pauses_ms, host_work_ms
from mindspeed_perf.analysis.job_facts import (
    axes_inside_compute,
    group_compute_ms,
    launch_options,
    rank_attribute,
)
from mindspeed_perf.analysis.numbers import dense_ids, float_or_none, largest, mean, ratio, smallest
from mindspeed_perf.analysis.simulation.step_graph import GAP, StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.summary import phases, step_times_ms
from mindspeed_perf.schema.spans import SpanKind

_INSIDE_COMPUTE = {"tp": Part.COMMUNICATION_TP, "cp": Part.COMMUNICATION_CP, "ep": Part.COMMUNICATION_EP}
_WITHOUT_AN_OPTIMIZER = (Part.UNEXPLAINED, Part.HOST_WORK, Part.OPTIMIZER)
_GRADIENT_SYNCS = (SpanKind.GRAD_SYNC, SpanKind.PARAM_GATHER, SpanKind.PARAM_WAIT, SpanKind.LOSS)
_PIPELINE_TRANSFERS = (SpanKind.P2P, SpanKind.P2P_WAIT, SpanKind.SHARED_GRAD_SYNC)


def step_parts_ms(run: StepTable, rows: Array, graph: StepGraph | None, breakdown: Breakdown | None) -> Parts:
    if graph is None or run.missing_ranks:
        parts = _from_sums(run, rows)
    else:
        parts = _by_replay(run, graph)
        if len(graph.rows) < len(rows):
            _extend_to_all_steps(run, rows, np.isin(rows, graph.rows), parts)
    recount_rare_stalls(run, rows, parts)
    if np.isnan(run.table["data_ms"][rows]).all():
        parts[Part.DATA_WAIT] = None
    if not (run.table["optimizer_ms"][rows] > 0).any():
        # An optimizer that no timer covers runs in the gaps between spans, and would pass for host work.
        parts[Part.UNEXPLAINED] = sum(parts.get(part) or 0.0 for part in _WITHOUT_AN_OPTIMIZER)
        parts[Part.HOST_WORK] = parts[Part.OPTIMIZER] = None
    _split_compute(run, rows, parts, breakdown)
    return parts


def _by_replay(run: StepTable, graph: StepGraph) -> Parts:
    """Takes one part after another out of the replay. Each gets what the step then loses."""
    delays, parts = graph.delays.copy(), {part: 0.0 for part in Part if part not in OUTSIDE_STEPS}
    pauses = dict(graph.pauses)
    remaining_ms = float(graph.step_ms(delays).mean())
    parts[Part.UNEXPLAINED] = max(0.0, float(graph.measured_ms.mean()) - remaining_ms)

    def replay(part: Part) -> None:
        nonlocal remaining_ms
        saved_ms = max(0.0, remaining_ms - float(graph.step_ms(delays).mean()))
        parts[part] += saved_ms
        remaining_ms -= saved_ms

    def take_out(part: Part, *kinds: int) -> None:
        events = np.isin(graph.kind, kinds)
        paused = [pauses.pop(SpanKind(kind)) for kind in kinds if kind in pauses]
        for pause_ms in paused:
            np.maximum(delays - pause_ms, 0, out=delays)
        if paused or events.any():
            delays[events] = 0
            replay(part)

    layout = run.layout
    # Without peers, these spans hold local work on the gradients.
    syncs = Part.COMMUNICATION_DP if layout.dp_size * layout.cp_size > 1 else Part.OPTIMIZER
    take_out(Part.DATA_WAIT, SpanKind.DATA)
    take_out(syncs, SpanKind.PARAM_WAIT)
    take_out(Part.HOST_WORK, GAP, SpanKind.GC, SpanKind.CLEANING)
    computes = graph.compute[0]
    compute_ms = float(delays[computes].sum(dtype=float)) / len(graph.rows) / len(run.ranks)
    # Every step is the same from here on, so one is replayed.
    delays, pauses = delays.mean(axis=1, keepdims=True), {}
    for kind in (SpanKind.FORWARD, SpanKind.BACKWARD):
        if (events := graph.kind == kind).any():
            delays[events] = delays[events].mean(dtype=float)
    replay(Part.STRAGGLER_WAIT)
    take_out(syncs, *_GRADIENT_SYNCS)
    take_out(Part.COMMUNICATION_PP if layout.stages > 1 else Part.OPTIMIZER, *_PIPELINE_TRANSFERS)
    take_out(Part.OPTIMIZER, SpanKind.OPTIMIZER)
    take_out(Part.UNEXPLAINED, SpanKind.OTHER)
    parts[Part.COMPUTE] = min(compute_ms, remaining_ms) if layout.stages > 1 else remaining_ms
    parts[Part.BUBBLE] = remaining_ms - parts[Part.COMPUTE]
    measured: Parts = dict(parts)
    if not graph.delays[graph.kind == GAP].any():  # A public trace's gaps cannot be told from its waits.
        measured[Part.HOST_WORK] = parts[Part.HOST_WORK] or None
    return measured


def _own_work_ms(run: StepTable, rows: Array) -> dict[Part, Array]:
    """By step: what the step lines alone say of each part."""
    table, by_phase = run.table, phases(run, rows)
    stage_of = dense_ids(rank_attribute(run, "stage"))
    sync_ms = sum(table[name][rows] for name in ("grad_sync_ms", "param_gather_ms", "param_wait_ms"))
    # The last rank to come waits for no other, so the least time is the transfer's or the optimizer's own.
    return {
        Part.COMPUTE: mean(by_phase["compute"], axis=1),
        Part.DATA_WAIT: mean(by_phase["data"], axis=1),
        Part.COMMUNICATION_DP: mean(by_group(np.fmin, stage_of, np.transpose(sync_ms)), axis=0),
        Part.OPTIMIZER: smallest(by_phase["optimizer"], axis=1),
        Part.HOST_WORK: largest(host_work_ms(run, rows), axis=1),
    }


def _extend_to_all_steps(run: StepTable, rows: Array, is_sampled: Array, parts: Parts) -> None:
    """A sample has more or less than its share of stalls and slow steps. The step lines say of which kind."""
    by_step = _own_work_ms(run, rows)
    by_step[Part.DATA_WAIT] = largest(run.table["data_ms"][rows], axis=1)
    by_step[Part.HOST_WORK] = largest(
        np.nan_to_num(host_work_ms(run, rows)) + host_pauses_ms(run, rows), axis=1
    )
    compute_ms = group_compute_ms(run, rows)
    by_step[Part.COMPUTE] = mean(compute_ms, axis=1)
    by_step[Part.STRAGGLER_WAIT] = largest(compute_ms, axis=1) - by_step[Part.COMPUTE]
    by_step[Part.BUBBLE] = by_step[Part.COMPUTE] * ratio(
        parts[Part.BUBBLE] or 0.0, parts[Part.COMPUTE] or 0.0
    )
    missed_ms = {}
    for part, series_ms in by_step.items():
        part_ms, sampled_ms, all_ms = parts[part], mean(series_ms[is_sampled]), mean(series_ms)
        if part_ms is not None and all_ms <= sampled_ms:
            parts[part] = part_ms * min(1.0, ratio(all_ms, sampled_ms))
        elif part_ms is not None and all_ms > sampled_ms:
            missed_ms[part] = float(all_ms - sampled_ms)
    # A delay can be hidden, so together they get no more than the steps have left.
    explained_ms = sum(ms or 0.0 for part, ms in parts.items() if part is not Part.UNEXPLAINED)
    left_ms = max(0.0, float(np.nan_to_num(mean(step_times_ms(run, rows)))) - explained_ms)
    given_ms = min(left_ms, sum(missed_ms.values()))
    for part, ms in missed_ms.items():
        parts[part] = (parts[part] or 0.0) + given_ms * ms / sum(missed_ms.values())
    parts[Part.UNEXPLAINED] = left_ms - given_ms


def _from_sums(run: StepTable, rows: Array) -> Parts:
    """Without a replay, only a rank's own work is known. Its waiting is unexplained."""
    layout = run.layout
    parts: Parts = {part: float_or_none(mean(ms)) for part, ms in _own_work_ms(run, rows).items()}
    parts[Part.OPTIMIZER] = parts[Part.OPTIMIZER] or None
    if parts[Part.HOST_WORK] is None:
        parts[Part.HOST_WORK] = float_or_none(mean(between_steps_ms(run, rows)))
    if parts[Part.COMPUTE] is None:
        parts[Part.COMMUNICATION_DP] = None
    if layout.stages == 1:
        parts[Part.BUBBLE] = parts[Part.COMMUNICATION_PP] = 0.0
    if layout.world_size == 1:
        parts[Part.STRAGGLER_WAIT] = 0.0
    step_ms = np.nan_to_num(mean(step_times_ms(run, rows)))
    parts[Part.UNEXPLAINED] = max(0.0, step_ms - sum(ms or 0.0 for ms in parts.values()))
    return parts


def _split_compute(run: StepTable, rows: Array, parts: Parts, breakdown: Breakdown | None) -> None:
    """Moves what the detail steps found inside forwards and backwards to its own parts."""
    compute_ms = parts.get(Part.COMPUTE)
    # A public trace does not say which of these its job had.
    is_described = bool(run.header.arguments)
    for axis, part in _INSIDE_COMPUTE.items():
        parts[part] = 0.0 if is_described and axis not in axes_inside_compute(run) else None
    parts[Part.RECOMPUTE] = 0.0 if is_described and not launch_options(run).recomputes else None
    if compute_ms is None:
        return
    passes_ms = mean(phases(run, rows)["compute"])
    left = min(1.0, ratio(compute_ms, passes_ms))
    shares = {} if breakdown is None else _shares_of_compute(breakdown, left)
    scale = 1 / max(1.0, sum(shares.values()))
    for part, share in shares.items():
        parts[part] = (parts.get(part) or 0.0) + compute_ms * share * scale
    parts[Part.COMPUTE] = max(0.0, compute_ms * (1 - sum(shares.values()) * scale))


def _shares_of_compute(breakdown: Breakdown, left: float) -> dict[Part, float]:
    """A part that any stage could not measure is left out, and its time stays in compute.

    `left` is the share of the passes that other parts have not taken, as a wait for a member's loader is.
    """
    stages, found_ms = list(breakdown.stages.values()), {}
    by_part = [stage.compute_ms for stage in stages]
    if all(by_part):
        found_ms[Part.RECOMPUTE] = sum((own or {}).get(RECOMPUTE) or 0.0 for own in by_part)
    for axis, part in _INSIDE_COMPUTE.items():
        exposed = [stage.communication[axis] for stage in stages if axis in stage.communication]
        measured = [each for each in exposed if each is not None and each.exposed_ms is not None]
        if measured and len(measured) == len(exposed):
            wait_ms = sum(each.wait_ms or 0.0 for each in measured)
            found_ms[part] = sum(each.exposed_ms or 0.0 for each in measured) - wait_ms
            found_ms[Part.STRAGGLER_WAIT] = found_ms.get(Part.STRAGGLER_WAIT, 0.0) + wait_ms
    usual_ms = sum(stage.usual_ms for stage in stages)
    most_wait_ms = max(0.0, sum(stage.most_wait_ms for stage in stages) - usual_ms * (1 - left))
    if found_ms.get(Part.STRAGGLER_WAIT, 0.0) > most_wait_ms:
        found_ms[Part.STRAGGLER_WAIT] = most_wait_ms
    shares = {part: ratio(ms, usual_ms * left) for part, ms in found_ms.items()}
    return {part: share for part, share in shares.items() if share >= 0}
