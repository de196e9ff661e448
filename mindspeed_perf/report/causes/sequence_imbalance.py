"""`sequence_imbalance` in words."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.analysis.causes.sequence_imbalance import SequenceImbalance, Sign
from mindspeed_perf.analysis.finding import Finding
from mindspeed_perf.report.causes.description import Description, describe

_SIGNS = {
    Sign.ACROSS_STAGES: "Microbatches differ in cost by {}, and a long one is long on every stage",
    Sign.ACROSS_PASSES: "Microbatches differ in cost by {}, and a long forward comes with a long backward",
    Sign.TOKENS: "Replicas differ in compute by {}, and the one with more tokens takes longer",
}


@describe.register(SequenceImbalance)
def _sequence_imbalance(uneven: SequenceImbalance, finding: Finding[Any]) -> Description:
    evidence = _SIGNS[uneven.sign].format(f"{uneven.variation:.0%}")
    evidence += f" (correlation {uneven.correlation:.2f}), as with sequences of uneven length."
    advice = "Pack sequences to equal cost, or balance them over microbatches and replicas by squared length."
    if uneven.has_experts:
        advice += " In a MoE model uneven routing can look the same."
    figures = {"variation": round(uneven.variation, 4), "correlation": round(uneven.correlation, 4)}
    return Description("Uneven microbatches", evidence, advice, figures)
