"""Checks the suspects against detail steps.

A group's compute holds its waits for a slow member, a slow link and a busy expert alike, and only the first
is a slow rank. A slowdown that is not shown to be one goes to `context.unexplained`, for the later causes.
"""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.causes.context import Context, Unexplained
from mindspeed_perf.analysis.causes.group_view import GroupView
from mindspeed_perf.analysis.causes.slow_rank.members import SlowMembers, slow_members, work_shares
from mindspeed_perf.analysis.causes.slow_rank.suspects import Reference, Suspect, slow_in_update
from mindspeed_perf.analysis.details import read_details
from mindspeed_perf.analysis.episodes import Episode
from mindspeed_perf.analysis.numbers import median
from mindspeed_perf.analysis.sources.rank_log import Array

_MOST_UPDATE_CHECKS = 4
# A group that is this much slower than its slow member made it has another fault.
_NEWER_FAULT_FACTOR = 1.1


def check_against_details(context: Context, view: GroupView, suspects: list[Suspect]) -> list[Suspect]:
    with_slow_members = {members.group: _as_suspect(context, view, members) for members in slow_members(view)}
    confirmed = _confirmed(context, view, suspects, with_slow_members)
    slowed = [group for group in np.flatnonzero(view.recent_slowdown > 1).tolist() if group not in confirmed]
    newer = _newer_faults(context, view, slowed, with_slow_members)
    for suspect in suspects:
        # Ordinary steps show best when it began.
        if (shown := with_slow_members.get(suspect.group)) is not None:
            with_slow_members[suspect.group] = shown._replace(episode=suspect.episode)
    # What a detail step showed before a group slowed down further is no longer the main cause.
    return list({**with_slow_members, **confirmed, **newer}.values())


def check_past_episode(context: Context, suspects: list[Suspect]) -> list[Suspect]:
    """For suspects that were slow together, and are not slow in every one of the latest steps."""
    episode = suspects[0].episode
    if (view := context.group_view) is None:
        return suspects
    if not episode.is_lasting:
        if not np.isin(view.details.rank_steps.rows, episode.rows).any():  # No detail step caught a burst.
            return suspects
        shares = work_shares(view)
        return [
            each for each in suspects if not _work_factor(context, view, shares, each) < each.factor**-0.5
        ]
    rows = context.rows[context.rows <= episode.rows[-1]]
    then = Context(context.run, rows, None, read_details(context.run, rows))
    if then.group_view is None:
        return suspects
    checked = {each.group: each for each in check_against_details(then, then.group_view, suspects)}
    return [checked[each.group]._replace(episode=each.episode) for each in suspects if each.group in checked]


def _confirmed(
    context: Context, view: GroupView, suspects: list[Suspect], with_slow_members: dict[int, Suspect]
) -> dict[int, Suspect]:
    """By group: the suspects that remain, of those that their slow members do not explain."""
    last_row, shares = view.details.rank_steps.rows[-1], work_shares(view)
    has_routing = context.run.layout.ep_size > 1
    confirmed = {}
    for suspect in suspects:
        group = suspect.group
        began_later = suspect.episode.rows[0] > max(last_row, context.rows[0])
        is_newer = bool(began_later or view.recent_slowdown[group] > 1)
        factor = np.nan if is_newer else suspect.factor * _work_factor(context, view, shares, suspect)
        if group in with_slow_members:
            slowdown = suspect.factor if is_newer else factor
            if not slowdown > _NEWER_FAULT_FACTOR * with_slow_members[group].factor:
                continue
        if factor >= np.sqrt(suspect.factor):  # Its work explains at least half of the slowdown.
            factor = min(float(factor), suspect.factor)
            factors = None if suspect.factors is None else np.minimum(suspect.factors, factor)
            confirmed[group] = suspect._replace(factor=factor, factors=factors, is_confirmed=True)
            continue
        in_update = []
        if np.isnan(factor) and len(suspects) <= _MOST_UPDATE_CHECKS:
            in_update = slow_in_update(context, group, suspect.episode)
        if in_update or (np.isnan(factor) and not has_routing):
            confirmed[group] = suspect._replace(slow_in_update=in_update)
        else:
            context.unexplained[group] = Unexplained(suspect.factor, is_newer)
    return confirmed


def _newer_faults(
    context: Context, view: GroupView, groups: list[int], with_slow_members: dict[int, Suspect]
) -> dict[int, Suspect]:
    """Of groups that slowed down after the last detail step: those where the update shows a new slow rank."""
    found = {}
    for group in groups:
        factor = float(view.recent_slowdown[group])
        episode = _since_it_rose(context, group, len(context.rows) - 1, np.sqrt(factor))
        in_update = []
        if episode.rows[0] > context.rows[0] and len(groups) <= _MOST_UPDATE_CHECKS:
            in_update = slow_in_update(context, group, episode)
        earlier = with_slow_members[group].members if group in with_slow_members else None
        if in_update and (earlier is None or in_update != earlier.columns):
            found[group] = Suspect(group, factor, episode, Reference.OWN_PAST, slow_in_update=in_update)
            context.unexplained.pop(group, None)
        else:
            context.unexplained[group] = Unexplained(factor, is_newer=True)
    return found


def _as_suspect(context: Context, view: GroupView, members: SlowMembers) -> Suspect:
    episode = context.throughout
    if members.since_step:
        # It began between two detail steps, and the group's compute may show in which step.
        around = view.details.rank_steps.rows[[members.since_step - 1, members.since_step]]
        before, after = np.minimum(context.positions(around), len(context.rows) - 1).tolist()
        episode = _since_it_rose(context, members.group, after, 1 / (1 - members.share / 2), before)
    factor = 1 / (1 - members.share)
    return Suspect(members.group, factor, episode, Reference.GROUP_PEERS, members=members, is_confirmed=True)


def _since_it_rose(context: Context, group: int, slow_at: int, factor: float, earliest: int = 0) -> Episode:
    """From after the last position in which the group was quicker by that factor than it is at `slow_at`."""
    compute_ms = context.microbatch_ms[earliest : slow_at + 1, group]
    quicker = np.flatnonzero(compute_ms < compute_ms[-1] / factor)
    return context.axis.lasting(earliest + int(quicker[-1]) + 1 if len(quicker) else slow_at)


def _work_factor(context: Context, view: GroupView, shares: Array, suspect: Suspect) -> float:
    """The share of work in the group's compute, over that in what it was compared with. NaN if unknown."""
    is_after = np.isin(view.details.rank_steps.rows, suspect.episode.rows)
    is_after[-1] |= suspect.episode.is_lasting
    stage_of, others = context.stage_of_group, np.arange(shares.shape[1]) != suspect.group
    if suspect.reference is Reference.OWN_PAST:
        usual = shares[~is_after, suspect.group]
    elif suspect.reference is Reference.STAGE_PEERS:
        usual = shares[is_after][:, others & (stage_of == stage_of[suspect.group])]
    else:
        usual = shares[is_after][:, others]
    return float(np.divide(median(shares[is_after, suspect.group]), median(usual)))
