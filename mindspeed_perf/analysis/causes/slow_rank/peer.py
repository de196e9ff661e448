"""Which ranks to trace, so that a suspect's kernels can be compared with a healthy rank's."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple, Sequence

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.numbers import median
from mindspeed_perf.schema.layout import Rank
from mindspeed_perf.schema.profiles import MOST_RANKS

_RECENT_STEPS = 20


class RanksToTrace(NamedTuple):
    run_folder: Path
    suspects: list[int]
    #: None if no rank is known to be healthy.
    peer: int | None


def ranks_to_trace(
    context: Context, named: Sequence[Rank], slow: Sequence[Rank], names_groups: bool
) -> RanksToTrace | None:
    """Of a group whose members cannot be told apart, several are traced. None for a public trace."""
    run, suspect = context.run, named[0]
    log = run.launches[-1].logs.get(suspect.rank)
    if run.trace is not None or log is None:
        return None
    group_of = context.group_of[context.columns(named)]
    members = [place.rank for place, group in zip(named, group_of) if group == group_of[0]]
    suspects = members[: MOST_RANKS - 1] if names_groups else [suspect.rank]
    folder = log.path.parent.parent if log.path.parent.name else log.path.resolve().parent.parent
    return RanksToTrace(folder, suspects, _healthy_peer(context, named, slow))


def _healthy_peer(context: Context, named: Sequence[Rank], slow: Sequence[Rank]) -> int | None:
    """One that runs the same layers if there is one, and then one that does not wait for the suspect."""
    suspect, ranks = named[0], context.run.ranks
    recent = slice(-_RECENT_STEPS, None)
    compute_ms = median(context.figure("forward_ms")[recent] + context.figure("backward_ms")[recent], axis=0)
    is_slow = np.isin(np.arange(len(ranks)), context.columns(slow))
    others = np.setdiff1d(np.arange(len(ranks)), context.columns(named))
    if not len(others):
        return None
    stages_away = np.abs(context.stage_of[others] - suspect.stage)
    others = others[stages_away == stages_away.min()]
    usual_ms = median(compute_ms[others])

    def drawbacks(column: int) -> tuple[bool, ...]:
        place = ranks[column]
        is_slower = bool(compute_ms[column] > usual_ms)  # Another finding may name it.
        return bool(is_slow[column]), is_slower, place.host == suspect.host, place.tp_rank != suspect.tp_rank

    best: int = min(others.tolist(), key=drawbacks)
    return ranks[best].rank
