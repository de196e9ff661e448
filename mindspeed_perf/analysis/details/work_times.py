"""Each rank's own work against that of the others in its TP, CP and EP group, allowing for routed tokens.

All members take equally long for a pass, since they wait for each other. With the collectives taken out,
the one that waits least is left with the most time.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.details import Details
from mindspeed_perf.analysis.details.passes import MODEL_PARTS
from mindspeed_perf.analysis.groups import group_ids, lower_medians, over_groups, sums
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.schema.details import EXPERTS, LAYERS, ModelPart

# Where the usual member is this much slower than the quickest at the same work, most of the group is slow.
_MOSTLY_SLOW = 1.15


@dataclass
class Routed:
    """An entry for each MoE part of each pass, whose work follows the tokens that its experts get."""

    #: Its place in `Parts` and in `Passes`.
    part: Array
    in_pass: Array
    #: A number from 0, the same for the members' entries of one layer in one pass.
    group_part: Array
    #: NaN if unknown.
    tokens: Array
    work_ms: Array
    #: What a healthy device would have taken for those tokens.
    healthy_ms: Array


@dataclass
class WorkTimes:
    #: True of a TP group. The members of an EP or CP group each have tokens of their own.
    members_share_data: bool
    #: By pass: whether all its waits were measured, so that the rest is the rank's own time.
    waits_measured: Array
    #: By pass: the time outside the routed parts, and the same on a healthy member.
    dense_ms: Array
    healthy_dense_ms: Array
    routed: Routed

    def healthy_ms(self) -> Array:
        return self.healthy_dense_ms + sums(self.routed.in_pass, self.routed.healthy_ms, len(self.dense_ms))


def measure_work_times(run: StepTable, details: Details) -> WorkTimes:
    passes, parts, has_routing = details.passes, details.parts, run.layout.ep_size > 1
    needed = {"tp", "cp", "ep", *([LAYERS] if has_routing else [])}
    measured_stages = [stage for stage, limits in details.limits.items() if not needed & limits.keys()]
    stage = details.rank_steps.stage[passes.rank_step]
    all_worked = over_groups(np.logical_and, passes.group_pass, passes.work_ms > 0)
    waits_measured = np.isin(stage, measured_stages) & all_worked

    may_route = np.isin(parts.part, [MODEL_PARTS.index(part) for part in (ModelPart.MOE, ModelPart.MTP)])
    routed_parts = np.flatnonzero(may_route & has_routing)
    in_pass, tokens = parts.in_pass[routed_parts], parts.tokens[routed_parts]
    routed_ms = parts.work_ms[routed_parts] + parts.recompute_ms[routed_parts]
    uncounted = [stage for stage, limits in details.limits.items() if EXPERTS in limits]
    tokens = np.where((tokens < 0) | np.isin(stage[in_pass], uncounted), np.nan, tokens)
    group_part = group_ids(passes.group_pass[in_pass], parts.part[routed_parts], parts.layer[routed_parts])

    dense_ms = np.maximum(passes.work_ms - sums(in_pass, routed_ms, len(stage)), 1e-6)
    usual_ms = dense_ms[lower_medians(passes.group_pass, dense_ms)]
    share_data = details.rank_steps.group_size == run.layout.tp_size
    if share_data:
        quickest_ms = over_groups(np.minimum, passes.group_pass, dense_ms)
        usual_ms = np.where(usual_ms > _MOSTLY_SLOW * quickest_ms, quickest_ms, usual_ms)
    at_dense_speed_ms = routed_ms / np.maximum(dense_ms / usual_ms, 1)[in_pass]
    healthy_ms = np.minimum(_within_tokens(at_dense_speed_ms, group_part, routed_ms, tokens), routed_ms)
    return WorkTimes(
        share_data,
        waits_measured,
        dense_ms,
        usual_ms,
        Routed(routed_parts, in_pass, group_part, tokens, routed_ms, healthy_ms),
    )


def _within_tokens(guess_ms: Array, group_part: Array, routed_ms: Array, tokens: Array) -> Array:
    """A healthy device takes between the usual member's time, and that time in proportion to the tokens.

    Where it lies depends on how much of the part is fixed work, which one step cannot tell.
    """
    usual = lower_medians(group_part, routed_ms)
    per_token_ms = routed_ms / tokens
    least_ms = np.minimum(routed_ms[usual], tokens * per_token_ms[lower_medians(group_part, per_token_ms)])
    most_ms = np.maximum(routed_ms[usual], tokens * per_token_ms[usual])
    return np.asarray(np.fmin(np.fmax(guess_ms, least_ms), most_ms))
