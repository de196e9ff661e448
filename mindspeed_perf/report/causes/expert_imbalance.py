"""`expert_imbalance` in words."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.analysis.causes.expert_imbalance import ExpertImbalance
from mindspeed_perf.analysis.finding import Finding
from mindspeed_perf.analysis.numbers import float_or_none
from mindspeed_perf.report.causes.description import Description, describe, who
from mindspeed_perf.report.plural import plural
from mindspeed_perf.report.wording import ranks_text
from mindspeed_perf.stacks.expert_balancing import Method

_MOST_LAYERS = 4
_BALANCING = {
    Method.BALANCING_LOSS: "add a balancing loss with {}",
    Method.STRONGER_LOSS: "raise {}",
    Method.DEVICE_LOSS: "balance the devices with a higher {}",
    Method.EXPERT_BIAS: "steer the router without a loss with {}",
    Method.FASTER_BIAS: "raise {}",
    Method.CAPACITY: "drop a full expert's extra tokens with {}",
    Method.MOVE_EXPERTS: "move experts between ranks with {}",
    Method.COPY_HOT_EXPERTS: "copy the busiest experts to other ranks with {}",
}


@describe.register(ExpertImbalance)
def _expert_imbalance(uneven: ExpertImbalance, finding: Finding[Any]) -> Description:
    layers = [f"{layer} ({load:.2f})" for layer, load in uneven.layers[:_MOST_LAYERS]]
    if len(uneven.layers) > _MOST_LAYERS:
        layers.append(f"... ({len(uneven.layers)} in all)")
    whose = (
        f"the experts on {who(finding.places)}" if uneven.has_busiest_ranks else "the busiest rank's experts"
    )
    evidence = (
        f"In step {uneven.last_step}, {whose} get {uneven.load:.2f} times the EP group's mean of tokens, "
        f"in {plural('layer', len(uneven.layers))} {', '.join(layers)}. The other ranks wait."
    )
    if not uneven.has_busiest_ranks:
        evidence += f" Which rank that is varies; most often it is among {who(finding.places)}."
    if uneven.first_step == uneven.last_step:
        evidence += " One detail step cannot tell whether that changes."
    else:
        trend = {True: "is growing", False: "is not getting worse", None: "may be growing"}[uneven.growing]
        evidence += f" It {trend}: it was {uneven.first_load:.2f} in step {uneven.first_step}."
    options = [_BALANCING[option.method].format(" ".join(option.words)) for option in uneven.options]
    advice = f"Balance the routing: {'; or '.join(options)}. " if options else "Balance the routing. "
    advice += "A change to the router changes what the model learns, so watch the loss."
    figures = {
        "load": float_or_none(uneven.load, 3),
        "layers": [layer for layer, _ in uneven.layers],
        "layer_loads": [float_or_none(load, 3) for _, load in uneven.layers],
        "growing": uneven.growing,
        "first_load": float_or_none(uneven.first_load, 3),
    }
    return Description(f"Uneven expert load: {ranks_text(finding.ranks)}", evidence, advice, figures)
