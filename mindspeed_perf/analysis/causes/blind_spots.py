"""Where finding no cause inside a TP, CP and EP group proves nothing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.gaps import CannotTell
from mindspeed_perf.analysis.job_facts import compute_group_size
from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.schema.details import EXPERTS


@dataclass(frozen=True)
class UnexplainedSlowdown(Note):
    """These ranks compute for longer, and the detail steps do not say why."""

    ranks: Sequence[int]
    factor: float
    #: The last detail step, if the slowdown came after it.
    after_step: int | None


def unexplained_slowdown(context: Context) -> UnexplainedSlowdown | None:
    """For when every cause has looked."""
    groups = {
        group: slow
        for group, slow in context.unexplained.items()
        if slow.is_newer or not context.explained_share[group] > 0
    }
    if not groups or context.inside is None:
        return None
    factors = np.ones(len(context.stage_of_group))
    factors[list(groups)] = [slow.factor for slow in groups.values()]
    if context.rough_gain(1 - 1 / factors) < context.least_gain:
        return None
    ranks = [place.rank for place in context.places(np.flatnonzero(factors[context.group_of] > 1))]
    is_newer = all(slow.is_newer for slow in groups.values())
    last_step = int(context.inside.details.slots.steps[-1])
    return UnexplainedSlowdown(ranks, float(factors.max()), last_step if is_newer else None)


def why_cannot_tell(context: Context) -> CannotTell | None:
    """A slow member shows against other groups, but a router that is uneven in all of them does not."""
    run, inside = context.run, context.inside
    if run.trace is not None or run.header.format < 2 or compute_group_size(run) == 1:
        return None
    is_clean = inside is not None and bool(inside.pace.is_clean.mean() >= 0.5)
    has_peers = np.bincount(context.stage_of_group).max() > 1
    are_counted = inside is not None and not any(EXPERTS in each for each in inside.details.limits.values())
    sees_routing = run.layout.ep_size == 1 or are_counted
    return None if (is_clean or has_peers) and sees_routing else CannotTell.INSIDE_GROUPS
