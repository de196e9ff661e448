"""`jitter` in words."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.analysis.causes.jitter import Coupling, Jitter
from mindspeed_perf.analysis.finding import Finding
from mindspeed_perf.report.causes.description import Description, describe
from mindspeed_perf.report.wording import milliseconds

_COUPLINGS = {
    Coupling.GROUP_COLLECTIVES: "the TP, CP or EP collectives in every layer",
    Coupling.LOSS_ALL_REDUCE: "an all-reduce of the loss in every microbatch",
    Coupling.PIPELINE: "the pipeline's transfers",
    Coupling.GRADIENT_SYNC: "the gradient sync",
}


@describe.register(Jitter)
def _jitter(jitter: Jitter, finding: Finding[Any]) -> Description:
    couplings = " and ".join(_COUPLINGS[each] for each in jitter.couplings)
    evidence = (
        f"No rank is always slow, but in a step the latest computes {milliseconds(jitter.late_ms)} longer "
        f"than it usually does, and which one that is changes "
        f"({jitter.late_groups} of {jitter.groups} so far). All others wait for it, through {couplings}."
    )
    advice = (
        "Look for what disturbs any rank at random: other processes or loader workers on its cores "
        "(MINDSPEED_PERF_CORES binds them), power or heat limits, or kernels that compile for new shapes."
    )
    if Coupling.LOSS_ALL_REDUCE in jitter.couplings:
        advice += " Reduce the logged loss once a step, so that replicas' delays do not add up."
    if jitter.has_experts:
        advice += " In a MoE model routing that changes between steps can look the same."
    figures = {
        "late_ms": round(jitter.late_ms, 3),
        "coupled_by": [coupling.name.lower() for coupling in jitter.couplings],
    }
    return Description("Jitter", evidence, advice, figures)
