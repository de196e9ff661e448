"""A rank, or a TP, CP or EP group, that computes more slowly than its peers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.slow_rank.detail_check import check_against_details
from mindspeed_perf.analysis.causes.slow_rank.suspects import (
    Reference,
    Suspect,
    find_suspects,
    slow_in_update,
)
from mindspeed_perf.analysis.finding import Evidence, Finding, Remedy, hosts_of
from mindspeed_perf.analysis.numbers import mean
from mindspeed_perf.schema.layout import Rank


@dataclass(frozen=True)
class SlowRank(Evidence):
    cause = "slow_rank"
    #: Of the slowest group, or the slowest member of one.
    factor: float
    reference: Reference
    from_step: int
    in_all_steps: bool
    slow_groups: int
    #: The ranks whose compute is slow. The finding names fewer if one is also slow in the optimizer's update.
    group_members: Sequence[Rank]
    #: It names whole groups, and cannot tell their members apart.
    names_groups: bool
    #: The last detail step, if the finding rests on that.
    detail_step: int | None
    from_trace: bool
    may_be_routing: bool


def find(context: Context) -> list[Finding[SlowRank]]:
    suspects, graph, view = _checked_suspects(context), context.graph, context.group_view
    if not suspects:
        return []
    worst = max(suspects, key=lambda suspect: suspect.factor)
    onset_row = context.rows[worst.onset]
    factors = np.ones(len(context.stage_of_group))
    factors[[suspect.group for suspect in suspects]] = [suspect.factor for suspect in suspects]
    compute_ms = mean(context.group_compute_ms[worst.onset :, worst.group])
    rough, gain = compute_ms * (1 - 1 / worst.factor) / max(context.step_ms, compute_ms), None
    if graph is not None and graph.rows[-1] >= onset_row:
        events, work_ms = graph.compute
        saved_share = 1 - 1 / factors[context.group_of[graph.column[events]]]
        gain = graph.gain(events, work_ms * saved_share[:, None], since_row=onset_row)
    if not (rough if gain is None else gain) >= context.least_gain:
        return []

    slow: list[int] = []
    named: list[int] = []
    for suspect in suspects:
        columns = suspect.members.columns if suspect.members else context.columns_of(suspect.group).tolist()
        slow += columns
        named += suspect.slow_in_update or columns
    places = context.places(named)
    names_members = any(suspect.members or suspect.slow_in_update for suspect in suspects)
    evidence = SlowRank(
        worst.members.factor if worst.members else worst.factor,
        worst.reference,
        from_step=int(context.run.steps[onset_row]),
        in_all_steps=worst.onset == 0,
        slow_groups=len(suspects),
        group_members=context.places(slow),
        names_groups=len(slow) > len(suspects) and not names_members,
        detail_step=int(view.details.rank_steps.steps[-1]) if view and worst.is_confirmed else None,
        from_trace=context.run.trace is not None,
        may_be_routing=context.may_be_routing,
    )
    return [Finding(evidence, places, gain, Remedy(hosts_to_check=hosts_of(places)), rough)]


def _checked_suspects(context: Context) -> list[Suspect]:
    suspects = find_suspects(context)
    if context.group_view is not None:
        return check_against_details(context, context.group_view, suspects)
    if len(suspects) == 1:
        (only,) = suspects
        return [only._replace(slow_in_update=slow_in_update(context, only.group, only.onset))]
    return suspects
