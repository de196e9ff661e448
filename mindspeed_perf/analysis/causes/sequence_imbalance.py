"""Microbatches that differ in cost, which shows in their forward and their backward alike."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.expert_imbalance import ExpertImbalance
from mindspeed_perf.analysis.causes.slow_rank import SlowRank
from mindspeed_perf.analysis.finding import Evidence, Finding
from mindspeed_perf.analysis.groups import group_ids, group_means
from mindspeed_perf.analysis.timeline import look_up
from mindspeed_perf.schema.spans import SpanKind

_LEAST_CORRELATION = 0.75
_LEAST_VARIATION = 0.04
_FEWEST_PAIRS = 16


@dataclass(frozen=True)
class SequenceImbalance(Evidence):
    cause = "sequence_imbalance"
    #: The standard deviation of a microbatch's cost, over its mean.
    variation: float
    #: Between a microbatch's forward and its backward.
    correlation: float
    has_experts: bool


def find(context: Context) -> list[Finding[SequenceImbalance]]:
    graph = context.graph
    if graph is None:
        return []
    events, work_ms = graph.compute
    kind, column, chunk = graph.kind[events], graph.column[events], graph.chunk[events]
    # Routing that changes from one microbatch to the next also lengthens a forward and its backward.
    usable = ~(context.in_named_group(SlowRank) | context.in_named_group(ExpertImbalance))[column]
    # What a microbatch would cost if all were alike: the stage's mean in that step, at this rank's pace.
    stage_ms = group_means(group_ids(context.stage_of[column], kind, chunk, usable), work_ms)
    over_stage = work_ms / np.maximum(stage_ms, 1e-9)
    pace = group_means(group_ids(column, kind, chunk), over_stage.mean(axis=1))[:, None]
    relative_cost = over_stage / np.maximum(pace, 1e-9)
    deviation = np.log(np.maximum(relative_cost, 1e-3))

    microbatch = group_ids(column, chunk, graph.microbatch[events])
    forwards = np.flatnonzero((kind == SpanKind.FORWARD) & usable)
    backwards = np.flatnonzero((kind == SpanKind.BACKWARD) & usable)
    backward_of = look_up(microbatch[backwards], backwards, microbatch[forwards])
    paired = backward_of >= 0
    in_forward, in_backward = deviation[forwards[paired]].ravel(), deviation[backward_of[paired]].ravel()
    if len(in_forward) < _FEWEST_PAIRS or min(in_forward.std(), in_backward.std()) < _LEAST_VARIATION:
        return []
    correlation = float(np.corrcoef(in_forward, in_backward)[0, 1])
    if correlation < _LEAST_CORRELATION:
        return []
    gain = graph.gain(events, work_ms - stage_ms * pace)
    if gain < context.least_gain:
        return []
    evidence = SequenceImbalance(float(relative_cost[usable].std()), correlation, context.has_experts)
    return [Finding(evidence, [], gain)]
