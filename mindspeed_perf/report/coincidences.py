"""What a change coincides with, in words."""

from __future__ import annotations

from typing import Iterable

from mindspeed_perf.analysis.coincidences import Occasion

_OCCASIONS = {
    Occasion.RESTART: "a restart",
    Occasion.CHECKPOINT: "a checkpoint",
    Occasion.EVALUATION: "an evaluation",
    Occasion.BATCH_SIZE: "a change of batch size",
}


def occasions_text(occasions: Iterable[Occasion]) -> str:
    return " and ".join(_OCCASIONS[occasion] for occasion in occasions)
