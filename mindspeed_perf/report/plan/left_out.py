"""What a search left out, in words."""

from __future__ import annotations

import shlex

from mindspeed_perf.analysis.planning.left_out import (
    ListedToFit,
    MayBeFaster,
    MayNotFit,
    NothingFits,
    SplitKept,
    SuitsEveryBatchSize,
)
from mindspeed_perf.analysis.planning.memory import Fit
from mindspeed_perf.analysis.planning.planner import Prediction


def why_left_out(note: MayNotFit | MayBeFaster) -> str:
    gain = note.prediction.gain
    if isinstance(note, MayBeFaster):
        return f"This run cannot tell whether it is faster: its gain is {gain.low:.0%} to {gain.high:.0%}."
    fits = "does not fit" if note.prediction.fit is Fit.NO else "may not fit"
    return f"It would gain about {gain.value:.0%}, but {fits}."


def may_not_fit(note: MayNotFit) -> str:
    return _not_recommended(note)


def may_be_faster(note: MayBeFaster) -> str:
    return _not_recommended(note)


def _not_recommended(note: MayNotFit | MayBeFaster) -> str:
    return f"Not recommended: {_flags(note.prediction)}. {why_left_out(note)}"


def listed_to_fit(note: ListedToFit) -> str:
    return "The job is short of memory, so configurations with more room are listed even if they are slower."


def nothing_fits(note: NothingFits) -> str:
    return "Another number of devices (--devices) or a larger TP size may help."


def split_kept(note: SplitKept) -> str:
    return "Uneven splits of the layers were not searched, because a stage has slow devices."


def suits_every_batch_size(note: SuitsEveryBatchSize) -> str:
    return (
        "Only configurations that can run every batch size of the ramp-up were tried. "
        "Plan again once a checkpoint lies beyond it."
    )


def _flags(prediction: Prediction) -> str:
    changes = ("add", prediction.flags.add), ("remove", prediction.flags.remove)
    return " and ".join(f"{verb} {shlex.join(words)}" for verb, words in changes if words) or "the same flags"


SENTENCES = (may_not_fit, may_be_faster, listed_to_fit, nothing_fits, split_kept, suits_every_batch_size)
