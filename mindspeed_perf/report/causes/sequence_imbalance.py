"""`sequence_imbalance` in words."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.analysis.causes.sequence_imbalance import SequenceImbalance
from mindspeed_perf.analysis.finding import Finding
from mindspeed_perf.report.causes.description import Description, describe


@describe.register(SequenceImbalance)
def _sequence_imbalance(uneven: SequenceImbalance, finding: Finding[Any]) -> Description:
    evidence = (
        f"Microbatches differ in cost by {uneven.variation:.0%}, and a long forward comes with a long "
        f"backward (correlation {uneven.correlation:.2f}), as sequences of uneven length do."
    )
    advice = "Pack sequences to equal cost, or balance them over microbatches and replicas by squared length."
    if uneven.has_experts:
        advice += " In a MoE model uneven routing can look the same."
    figures = {"variation": round(uneven.variation, 4), "correlation": round(uneven.correlation, 4)}
    return Description("Uneven microbatches", evidence, advice, figures)
