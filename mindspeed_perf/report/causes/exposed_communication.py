"""`exposed_communication` in words."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.analysis.causes.communication.exposed_communication import ExposedCommunication
from mindspeed_perf.analysis.finding import Finding
from mindspeed_perf.analysis.numbers import float_or_none
from mindspeed_perf.report.causes.description import Description, describe, who

_WHAT = {"dp": "gradient syncs and parameter gathers", "pp": "pipeline transfers"}
_OTHER_WAYS = {
    "dp": "Test the network between the replicas, or run more microbatches in a step.",
    "pp": "Test the network between the stages.",
    "tp": "Keep each TP group inside one host and test its interconnect, or use a smaller TP size.",
    "cp": "Test the network inside the CP groups, or use a smaller CP size.",
    "ep": "Test the network inside the EP groups, or keep each group on fewer hosts.",
}
_LAST_DIGITS = " The order of sums can change, and with it the last digits of the loss."


@describe.register(ExposedCommunication)
def _exposed_communication(exposed: ExposedCommunication, finding: Finding[Any]) -> Description:
    axis, overlap = exposed.axis, finding.remedy.flags
    what = _WHAT.get(axis, f"{axis.upper()} collectives")
    evidence = (
        f"{exposed.exposed_fraction:.0%} of the step goes to {what} with no compute beside them. "
        "Waits for late ranks are left out."
    )
    if finding.places:
        evidence += f" The slowest are between {who(finding.places)}."
    change = f"Pass {' '.join(overlap.add)}" if overlap.add else f"Remove {' '.join(overlap.remove)}"
    advice = _OTHER_WAYS[axis]
    if overlap.add or overlap.remove:
        how_much = "part of them"
        if exposed.hidden_fraction is not None and exposed.hidden_fraction >= finding.best_estimate:
            how_much, advice = "them", f"If that is not enough: {advice}"
        limit = (
            "" if exposed.hidden_fraction is None else f", which saves about {exposed.hidden_fraction:.0%}"
        )
        warning = "" if axis == "pp" else _LAST_DIGITS
        warning += " Convert the checkpoint first." if finding.remedy.convert_checkpoint else ""
        advice = f"{change} to hide {how_much} behind compute{limit}.{warning} {advice}"
    elif exposed.overlap_may_not_fit:
        advice += " Overlapping them with compute needs memory that a stage may not have."
    elif exposed.useless_flags:
        advice += f" {' '.join(exposed.useless_flags)} is predicted to save nothing here."
        if axis == "dp":
            advice += " It needs several buckets of gradients, so try it with a smaller --ddp-bucket-size."
    elif axis == "pp" and not exposed.is_interleaved:
        advice += " Megatron overlaps them with compute only in the interleaved schedule."
    figures = {
        "group": axis,
        "exposed_fraction": round(exposed.exposed_fraction, 4),
        "hidden_fraction": float_or_none(exposed.hidden_fraction, 4),
    }
    return Description(f"Exposed {axis.upper()} communication", evidence, advice, figures)
