"""The device waits while a needless attention mask is copied to it and broadcast.

That time lies inside the forwards, after the loader's `next()`, so no other cause measures it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.group_view import InsideCompute
from mindspeed_perf.analysis.finding import Finding, Remedy
from mindspeed_perf.analysis.job_facts import microbatch_counts
from mindspeed_perf.analysis.numbers import mean, percentile, sample_evenly
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.timeline import rows_with_spans, spans_of
from mindspeed_perf.schema.spans import SpanKind
from mindspeed_perf.stacks.launch_options import FlagChange
from mindspeed_perf.stacks.slow_defaults import NO_MASK_FLAG, LoaderMask, needless_mask

_MOST_STEPS, _MOST_RANKS_OF_A_STAGE = 6, 4
# In CPU mode a broadcast goes through sockets, on cores that the ranks share.
_SLOWER_ON_CPU = 20


@dataclass(frozen=True)
class BatchPreparation(InsideCompute):
    cause = "batch_preparation"
    #: For a microbatch, on the stage that waits longest.
    wait_ms: float
    mask: LoaderMask
    compute_share: Array | float = 0.0


def find(context: Context) -> list[Finding[BatchPreparation]]:
    mask = needless_mask(context.options)
    if mask is None or context.run.trace is not None:
        return []
    most_ms = mask.most_copying_ms * (_SLOWER_ON_CPU if context.on_cpu else 1)
    waits_ms = {place: ms for place, ms in _usual_waits_ms(context).items() if 0 < ms <= most_ms}
    if not waits_ms:
        return []

    def fix(graph: StepGraph) -> tuple[Array, Array]:
        events, work_ms = graph.compute
        saved_ms = np.zeros((len(events), 1), np.float32)
        stage_of, is_forward = context.stage_of[graph.column[events]], graph.kind[events] == SpanKind.FORWARD
        for (stage, chunk), ms in waits_ms.items():
            saved_ms[is_forward & (stage_of == stage) & (graph.chunk[events] == chunk)] = ms
        return events, np.minimum(saved_ms, work_ms)

    stages = [stage for stage, _ in waits_ms]
    by_stage_ms = np.bincount(stages, list(waits_ms.values()), context.stage_of.max() + 1)
    share = np.nan_to_num(by_stage_ms[context.stage_of_group] / mean(context.microbatch_ms, axis=0))
    finding = context.finding(
        BatchPreparation(max(waits_ms.values()), mask, np.clip(share, 0, 0.95)),
        context.places(np.flatnonzero(by_stage_ms[context.stage_of] >= by_stage_ms.max() / 3)),
        fix=fix,
        lost_ms=by_stage_ms.max() * microbatch_counts(context.run, context.rows),
        remedy=Remedy(FlagChange(add=(NO_MASK_FLAG,))),
    )
    return [finding] if context.matters(finding) else []


def _usual_waits_ms(context: Context) -> dict[tuple[int, int], float]:
    """By stage and chunk: what nearly every microbatch has, as a mask's cost would be."""
    run, waits_ms = context.run, {}
    rows = sample_evenly(rows_with_spans(run, context.rows), _MOST_STEPS)
    # The other ranks of a TP group also wait for the loader there, which is `data_wait`.
    reads = (context.figure("host_data_ms") > 0).any(axis=0)
    for stage in np.unique(context.stage_of[reads]).tolist():
        columns = sample_evenly(np.flatnonzero(reads & (context.stage_of == stage)), _MOST_RANKS_OF_A_STAGE)
        every_spans = (spans_of(run, row, column) for row in rows for column in columns)
        waits = np.array([wait for spans in every_spans if spans is not None for wait in _waits_ms(spans)])
        for chunk in np.unique(waits[:, 0]) if len(waits) else ():
            waits_ms[stage, int(chunk)] = float(percentile(waits[waits[:, 0] == chunk, 1], q=25))
    return waits_ms


def _waits_ms(spans: Array) -> list[tuple[int, float]]:
    """The chunk and the device's wait, for each forward of one rank's step that read a batch."""
    forwards, reads, batches = (
        spans[spans["kind"] == kind] for kind in (SpanKind.FORWARD, SpanKind.DATA, SpanKind.BATCH)
    )
    waits = []
    for batch in batches:
        start_ms, end_ms = batch["host_start_ms"], batch["host_start_ms"] + batch["host_ms"]
        own = reads[(reads["host_start_ms"] >= start_ms) & (reads["host_start_ms"] <= end_ms)]
        begun = forwards[forwards["host_start_ms"] <= start_ms]
        if len(own) and len(begun) and begun[-1]["host_start_ms"] + begun[-1]["host_ms"] > start_ms:
            # Until the device reaches this forward it is busy with earlier work, however long the host takes.
            idle_ms = end_ms - begun[-1]["device_start_ms"] - own["device_ms"].sum()
            wait_ms = np.minimum(idle_ms, batch["host_ms"] - own["host_ms"].sum())
            waits.append((int(begun[-1]["chunk"]), float(wait_ms)))
    return waits
