"""Where finding no cause proves nothing: in the very last steps, and inside a TP, CP and EP group."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.group_view import GroupView
from mindspeed_perf.analysis.details import read_details
from mindspeed_perf.analysis.details.breakdown import Breakdown, break_down
from mindspeed_perf.analysis.gaps import CannotTell
from mindspeed_perf.analysis.groups import by_group, sums
from mindspeed_perf.analysis.job_facts import axes_inside_compute
from mindspeed_perf.analysis.levels import FEWEST_STEPS
from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.numbers import mean, median
from mindspeed_perf.analysis.summary import step_samples
from mindspeed_perf.schema.details import EXPERTS

_RECENT_STEPS = 20
_MUCH_SLOWER, _MUCH_SLOWER_ON_CPU = 1.2, 2.5
_MOST_TRANSFER_SHARE = 0.25
_MOST_WAIT_SHARE, _MOST_WAIT_SHARE_ON_CPU = 0.1, 0.2


@dataclass(frozen=True)
class UnexplainedSlowdown(Note):
    """These ranks compute for longer, and the detail steps do not say why."""

    ranks: Sequence[int]
    factor: float
    #: The last detail step, if the slowdown came after it.
    after_step: int | None


def unexplained_slowdown(context: Context) -> UnexplainedSlowdown | None:
    """For when every cause has looked."""
    is_explained = context.explained_share.max(axis=0) > 0
    groups = {
        group: slow for group, slow in context.unexplained.items() if slow.is_newer or not is_explained[group]
    }
    if not groups or context.group_view is None:
        return None
    factors = np.ones(len(context.stage_of_group))
    factors[list(groups)] = [slow.factor for slow in groups.values()]
    if context.rough_gain(1 - 1 / factors) < context.least_gain:
        return None
    ranks = [place.rank for place in context.places(np.flatnonzero(factors[context.group_of] > 1))]
    is_newer = all(slow.is_newer for slow in groups.values())
    last_step = int(context.group_view.details.rank_steps.steps[-1])
    return UnexplainedSlowdown(ranks, float(factors.max()), last_step if is_newer else None)


def why_cannot_tell(context: Context, breakdown: Breakdown | None) -> CannotTell | None:
    return CannotTell.TOO_RECENT if _just_slowed_down(context) else _inside_groups(context, breakdown)


def _just_slowed_down(context: Context) -> bool:
    """In fewer steps than a finding needs."""
    samples = step_samples(context.run, context.rows)
    is_alike = np.nan_to_num(samples) == np.nan_to_num(samples[-1])
    is_plain = ~(context.figure("detail_step") > 0).any(axis=1)
    step_ms = context.step_times_ms[is_alike & is_plain][-_RECENT_STEPS:]
    latest_ms, usual_ms = mean(step_ms[1 - FEWEST_STEPS :]), median(step_ms)
    return bool(latest_ms > usual_ms * (_MUCH_SLOWER_ON_CPU if context.on_cpu else _MUCH_SLOWER))


def _inside_groups(context: Context, breakdown: Breakdown | None) -> CannotTell | None:
    """A slow member shows against other groups, but a router that is uneven in all of them does not."""
    run, view = context.run, context.group_view
    if context.is_bare_trace or not axes_inside_compute(run):
        return None
    has_peers, has_routing = np.bincount(context.stage_of_group).max() > 1, run.layout.ep_size > 1
    if view is None or breakdown is None:
        return None if has_peers and not has_routing else CannotTell.INSIDE_GROUPS
    details = view.details
    members_read = np.bincount(details.passes.group_pass)[details.passes.group_pass]
    is_usable = view.work.waits_measured & (members_read == details.rank_steps.group_size)
    seen = sums(details.rank_steps.stage[details.passes.rank_step], is_usable, run.layout.stages)
    lacks_tokens = has_routing and any(EXPERTS in limits for limits in details.limits.values())
    if lacks_tokens or not (has_peers or seen.all()):
        return CannotTell.INSIDE_GROUPS
    if _waits_long(context, breakdown) and _waits_long(context, _since_faults_ended(context) or breakdown):
        return CannotTell.LONG_WAITS
    # On CPUs, transfers are slow for want of cores.
    is_alone = len(context.stage_of_group) == 1 and not view.on_cpu
    if is_alone and _transfer_share(view) > _MOST_TRANSFER_SHARE:
        return CannotTell.LONG_TRANSFERS
    return None


def _waits_long(context: Context, breakdown: Breakdown) -> bool:
    most_wait_share = _MOST_WAIT_SHARE_ON_CPU if context.on_cpu else _MOST_WAIT_SHARE
    return any(stage.wait_share > most_wait_share for stage in breakdown.stages.values())


def _since_faults_ended(context: Context) -> Breakdown | None:
    rows = context.rows_since_faults_ended()
    details = read_details(context.run, rows) if 0 < len(rows) < len(context.rows) else None
    return None if details is None else break_down(context.run, rows, details)


def _transfer_share(view: GroupView) -> float:
    passes, collectives = view.details.passes, view.details.collectives
    chosen = (collectives.in_pass >= 0) & ~collectives.on_axis("dp")
    transfer_ms = sums(collectives.in_pass[chosen], collectives.transfer_ms[chosen], len(passes.rank_step))
    return float(view.share_of_compute(by_group(np.maximum, passes.group_pass, transfer_ms))[-1, 0])
