"""Microbatches that differ in cost, which shows in their forward and their backward alike."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.causes.case import Case, Finding
from mindspeed_perf.analysis.simulation.model import group_ids, group_means
from mindspeed_perf.analysis.timeline import look_up
from mindspeed_perf.schema.spans import SpanKind

_LEAST_CORRELATION = 0.75
_LEAST_VARIATION = 0.04
_FEWEST_PAIRS = 16


def find(case: Case, slow_ranks: list[int]) -> list[Finding]:
    model = case.model
    if model is None:
        return []
    events, work_ms = case.compute
    kind, column, chunk = model.kind[events], model.column[events], model.chunk[events]
    # What a microbatch would cost if all were alike: the stage's mean in that step, at this rank's pace.
    usable = ~np.isin(column, np.flatnonzero(np.isin([place.rank for place in case.run.ranks], slow_ranks)))
    stage_ms = group_means(group_ids(case.stage_of[column], kind, chunk, usable), work_ms)
    relative = work_ms / np.maximum(stage_ms, 1e-9)
    pace = group_means(group_ids(column, kind, chunk), relative.mean(axis=1))[:, None]
    deviation = np.log(np.maximum(relative / np.maximum(pace, 1e-9), 1e-3))

    key = group_ids(column, chunk, model.microbatch[events])
    forwards, backwards = (
        np.flatnonzero((kind == wanted) & usable) for wanted in (SpanKind.FORWARD, SpanKind.BACKWARD)
    )
    partner = look_up(key[backwards], backwards, key[forwards])
    first, second = deviation[forwards[partner >= 0]].ravel(), deviation[partner[partner >= 0]].ravel()
    if len(first) < _FEWEST_PAIRS or min(first.std(), second.std()) < _LEAST_VARIATION:
        return []
    correlation = float(np.corrcoef(first, second)[0, 1])
    if correlation < _LEAST_CORRELATION:
        return []
    gain = case.price(events, work_ms - stage_ms * pace)
    if gain < case.least_gain:
        return []
    variation = float((relative / np.maximum(pace, 1e-9))[usable].std())
    evidence = (
        f"Microbatches differ in cost by {variation:.0%}, and a long forward comes with a long backward "
        f"(correlation {correlation:.2f}), as sequences of uneven length do."
    )
    advice = "Pack sequences to equal cost, or balance them over microbatches and replicas by squared length."
    if case.is_moe:
        advice += " In a MoE model uneven routing can look the same."
    figures = {"variation": round(variation, 4), "correlation": round(correlation, 4)}
    return [Finding("sequence_imbalance", [], None, gain, evidence, advice, figures)]
