"""What a search left out, in words."""

from __future__ import annotations

import shlex

from mindspeed_perf.analysis.planning.left_out import ListedToFit, MayBeFaster, MayNotFit, NothingFits
from mindspeed_perf.analysis.planning.memory import Fit
from mindspeed_perf.analysis.planning.planner import Prediction


def may_not_fit(note: MayNotFit) -> str:
    prediction = note.prediction
    fits = "does not fit" if prediction.fit is Fit.NO else "may not fit"
    return f"Another configuration would gain {prediction.gain.value:.0%}, but {fits}. {_what_if(prediction)}"


def may_be_faster(note: MayBeFaster) -> str:
    gain = note.prediction.gain
    return (
        f"This run cannot tell whether another configuration is faster: its gain is {gain.low:.0%} to "
        f"{gain.high:.0%}. {_what_if(note.prediction)}"
    )


def listed_to_fit(note: ListedToFit) -> str:
    return "The job is short of memory, so configurations with more room are listed even if they are slower."


def nothing_fits(note: NothingFits) -> str:
    return "More devices or a larger TP size may make room. Ask about more devices with --devices."


def _what_if(prediction: Prediction) -> str:
    without = [word for flag in prediction.flags.remove for word in ("--without", flag)]
    added = ["--", *prediction.flags.add] if prediction.flags.add else []
    return f"To see it, add: {shlex.join([*without, *added])}"


SENTENCES = (may_not_fit, may_be_faster, listed_to_fit, nothing_fits)
