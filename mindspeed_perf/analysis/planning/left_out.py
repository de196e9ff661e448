"""What a search says beside its list."""

from __future__ import annotations

from dataclasses import dataclass

from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.planning.planner import Prediction


@dataclass(frozen=True)
class MayNotFit(Note):
    """It would be faster than any that is listed."""

    prediction: Prediction


@dataclass(frozen=True)
class MayBeFaster(Note):
    """The run cannot tell, as with another micro-batch size."""

    prediction: Prediction


@dataclass(frozen=True)
class ListedToFit(Note):
    """The job is short of memory, so the list has slower configurations too."""


@dataclass(frozen=True)
class NothingFits(Note):
    """The job is short of memory or moves to other devices, and no configuration surely fits."""


@dataclass(frozen=True)
class SplitKept(Note):
    """A stage has slow devices, which another split would only work around."""


@dataclass(frozen=True)
class SuitsEveryBatchSize(Note):
    """The smaller sizes of a ramp-up or a schedule rule out many pipelines."""
