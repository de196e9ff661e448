"""The cheapest flags with which a full device has room again."""

from __future__ import annotations

from mindspeed_perf.analysis.planning.memory import Fit
from mindspeed_perf.analysis.planning.planner import Planner, Prediction
from mindspeed_perf.analysis.planning.search import Choice, search

_CHOICES = (Choice.RECOMPUTATION, Choice.SPLIT, Choice.OPTIMIZER_SHARDING)
# Their time is less certain, so they come into it only if the others are not enough.
_FURTHER_CHOICES = (Choice.INTERLEAVING, Choice.MICRO_BATCH)


def cheapest_relief(planner: Planner, stages: tuple[int, ...]) -> Prediction | None:
    """It must lower the peak of each of those stages. None if nothing surely fits."""
    now = planner.current.peak_bytes
    if now is None:
        return None
    for vary in (_CHOICES, (*_CHOICES, *_FURTHER_CHOICES)):
        for each in search(planner, vary):
            peaks = each.peak_bytes or now
            if each.fit is Fit.YES and all(peaks[stage].value < now[stage].value for stage in stages):
                return each
    return None
