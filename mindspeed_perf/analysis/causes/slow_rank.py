"""A rank, or a TP, CP or EP group, that computes more slowly than its peers."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple, Sequence

import numpy as np

from mindspeed_perf.analysis.causes.context import Context, Unexplained
from mindspeed_perf.analysis.causes.inside import Inside
from mindspeed_perf.analysis.causes.slow_member import SlowMembers, slow_members, work_shares
from mindspeed_perf.analysis.finding import Evidence, Finding, Remedy, hosts_of
from mindspeed_perf.analysis.groups import by_group, group_ids
from mindspeed_perf.analysis.job_facts import rank_attribute
from mindspeed_perf.analysis.noise import step_noise
from mindspeed_perf.analysis.numbers import largest, mean, median, robust_std
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.timeline import rows_with_spans, timer_ms
from mindspeed_perf.schema.layout import Rank
from mindspeed_perf.stacks import layer_splits
from mindspeed_perf.stacks.timer_names import OPTIMIZER_UPDATE

_LEAST_EXCESS = np.log(1.04)
_LEAST_EXCESS_WITHOUT_PEERS = np.log(1.15)
_LEAST_EXCESS_ALONE = np.log(2.0)
_LEAST_EXCESS_IN_UPDATE = np.log(1.2)
_NOISE_MULTIPLE = 3.0
_FEWEST_STEPS = 3
_MOST_UPDATE_CHECKS = 4
# A group that is this much slower than its slow member made it has a newer fault.
_FURTHER = 1.1


class Reference(enum.Enum):
    """What the rank is slower than."""

    STAGE_PEERS = enum.auto()
    OWN_PAST = enum.auto()
    OTHER_STAGES = enum.auto()
    #: The other members of its TP, CP and EP group, in detail steps.
    GROUP_PEERS = enum.auto()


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


class _Suspect(NamedTuple):
    group: int
    factor: float
    #: Its place among the analysed steps; 0 if it was slow throughout.
    onset: int
    reference: Reference
    #: The members that detail steps show to be slow, or that are slow in the optimizer's update.
    members: SlowMembers | None = None
    slow_in_update: Sequence[int] = ()
    #: Detail steps show that its work is slow, and not its links or its routing.
    is_confirmed: bool = False


def find(context: Context) -> list[Finding[SlowRank]]:
    suspects, graph, inside = _suspects(context), context.graph, context.inside
    if inside is not None:
        suspects = _checked_inside(context, inside, suspects)
    elif len(suspects) == 1:
        suspects = [
            suspects[0]._replace(
                slow_in_update=_slow_in_update(context, suspects[0].group, suspects[0].onset)
            )
        ]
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
        columns = suspect.members.columns if suspect.members else _columns(context, suspect.group).tolist()
        slow += columns
        named += suspect.slow_in_update or columns
    places = context.places(named)
    evidence = SlowRank(
        worst.members.factor if worst.members else worst.factor,
        worst.reference,
        from_step=int(context.run.steps[onset_row]),
        in_all_steps=worst.onset == 0,
        slow_groups=len(suspects),
        group_members=context.places(slow),
        names_groups=len(slow) > len(suspects)
        and not any(each.members or each.slow_in_update for each in suspects),
        detail_step=int(inside.details.slots.steps[-1]) if inside and worst.is_confirmed else None,
        from_trace=context.run.trace is not None,
        may_be_routing=context.may_be_routing,
    )
    return [Finding(evidence, places, gain, Remedy(hosts_to_check=hosts_of(places)), rough)]


def _columns(context: Context, group: int) -> Array:
    return np.flatnonzero(context.group_of == group)


def _checked_inside(context: Context, inside: Inside, suspects: list[_Suspect]) -> list[_Suspect]:
    """A group's compute holds its waits for a slow member, a slow link and a busy expert alike."""
    last_row, shares = inside.details.slots.rows[-1], work_shares(inside)
    by_members = {members.group: _of_members(context, inside, members) for members in slow_members(inside)}
    has_routing, checked = context.run.layout.ep_size > 1, {}
    for suspect in suspects:
        group = suspect.group
        is_newer = bool((suspect.onset and context.rows[suspect.onset] > last_row) or inside.rise[group] > 1)
        if group in by_members and not (is_newer and suspect.factor > _FURTHER * by_members[group].factor):
            continue
        factor = np.nan if is_newer else suspect.factor * _work_factor(context, inside, shares, suspect)
        if factor >= np.sqrt(suspect.factor):
            checked[group] = suspect._replace(factor=min(float(factor), suspect.factor), is_confirmed=True)
            continue
        in_update = (
            _slow_in_update(context, group, suspect.onset)
            if np.isnan(factor) and len(suspects) <= _MOST_UPDATE_CHECKS
            else []
        )
        if in_update or (np.isnan(factor) and not has_routing):
            checked[group] = suspect._replace(slow_in_update=in_update)
        else:
            context.unexplained[group] = Unexplained(suspect.factor, is_newer)

    risen = [group for group in np.flatnonzero(inside.rise > 1).tolist() if group not in checked]
    for group in risen:
        series = np.log(context.group_compute_ms[:, group])
        onset = _lasting_level(series - median(series[:_FEWEST_STEPS]), np.log(inside.rise[group]) / 2)[1]
        in_update = (
            _slow_in_update(context, group, onset) if onset and len(risen) <= _MOST_UPDATE_CHECKS else []
        )
        known = by_members[group].members if group in by_members else None
        if in_update and (known is None or in_update != known.columns):
            checked[group] = _Suspect(
                group, float(inside.rise[group]), onset, Reference.OWN_PAST, None, in_update
            )
            context.unexplained.pop(group, None)
        else:
            context.unexplained[group] = Unexplained(float(inside.rise[group]), is_newer=True)
    # What a detail step showed before a group slowed down further is no longer the main cause.
    return list({**by_members, **checked}.values())


def _of_members(context: Context, inside: Inside, members: SlowMembers) -> _Suspect:
    detail_rows, onset = inside.details.slots.rows, 0
    if members.since_step:
        # It began between two detail steps, and the group's compute may show in which step.
        before, onset = np.searchsorted(context.rows, detail_rows[members.since_step - 1 :][:2]).tolist()
        series = np.log(context.group_compute_ms[before : onset + 1, members.group])
        is_low = series < series[-1] + np.log(1 - members.share / 2)
        onset = before + int(np.flatnonzero(is_low)[-1]) + 1 if is_low.any() else onset
    else:
        onset = int(np.argmax(context.run.launch_of[context.rows] == context.run.launch_of[detail_rows[0]]))
    return _Suspect(
        members.group, 1 / (1 - members.share), onset, Reference.GROUP_PEERS, members, is_confirmed=True
    )


def _work_factor(context: Context, inside: Inside, shares: Array, suspect: _Suspect) -> float:
    """The share of work in the group's compute, over that in what it was compared with. NaN if unknown."""
    is_after = inside.details.slots.rows >= context.rows[suspect.onset]
    is_after[-1] = True
    stage_of, others = context.stage_of_group, np.arange(shares.shape[1]) != suspect.group
    if suspect.reference is Reference.OWN_PAST:
        usual = shares[~is_after, suspect.group]
    elif suspect.reference is Reference.STAGE_PEERS:
        usual = shares[is_after][:, others & (stage_of == stage_of[suspect.group])]
    else:
        usual = shares[is_after][:, others]
    return float(np.divide(median(shares[is_after, suspect.group]), median(usual)))


def _suspects(context: Context) -> list[_Suspect]:
    log_ms, log_tokens = np.log(context.group_compute_ms), np.log(np.maximum(_group_tokens(context), 1))
    retrying = by_group(np.logical_or, context.group_of, context.allocator_retries_often)
    suspects = []
    for stage in np.unique(context.stage_of_group):
        groups = np.flatnonzero(context.stage_of_group == stage)
        if len(groups) == 1:
            suspects += _without_peers(context, log_ms, int(groups[0]))
            continue
        excess = _beyond_peers(log_ms[:, groups])
        # More tokens take longer on any device. That is uneven data, not a slow rank.
        excess -= np.maximum(np.nan_to_num(_beyond_peers(log_tokens[:, groups])), 0)
        # Devices of one model differ a little for good; many peers show by how much.
        scatter = robust_std(median(excess, axis=0)) if len(groups) >= 6 else 0.0
        least = max(_LEAST_EXCESS, 4 * scatter)
        for index in np.flatnonzero((largest(excess, axis=0) >= least) & ~retrying[groups]):
            threshold = max(least, _NOISE_MULTIPLE * step_noise(excess[:, index]))
            level, onset = _lasting_level(excess[:, index], threshold)
            if level >= threshold:
                factor = float(np.exp(level))
                suspects.append(_Suspect(int(groups[index]), factor, onset, Reference.STAGE_PEERS))
    return suspects


def _beyond_peers(values: Array) -> Array:
    """Each column less the median of the others. Among many, one column does not move the median."""
    count = values.shape[1]
    if count > 8:
        return np.asarray(values - median(values, axis=1)[:, None])
    return np.stack([values[:, own] - median(np.delete(values, own, 1), axis=1) for own in range(count)], 1)


def _group_tokens(context: Context) -> Array:
    """By step and group. Middle stages read no data, so each group gets the count of its replica."""
    replica_of = group_ids(rank_attribute(context.run, "dp_rank"))
    by_replica = by_group(np.fmax, replica_of, context.figure("tokens").T)
    return np.asarray(by_replica[by_group(np.minimum, context.group_of, replica_of)].T)


def _lasting_level(series: Array, threshold: float) -> tuple[float, int]:
    """The level that a series ends on, and where it rose to that; 0 if it did not rise by `threshold`."""
    measured = np.flatnonzero(np.isfinite(series))
    values = series[measured]
    if len(values) < _FEWEST_STEPS:
        return 0.0, 0
    before = np.arange(1, len(values) - _FEWEST_STEPS + 1)
    if len(before):
        # The split that best parts the series into a low stretch and a high one.
        sums = np.cumsum(values - values.mean())[before - 1]
        split = before[np.argmax(-sums / np.sqrt(before * (len(values) - before)))]
        level, earlier = float(np.median(values[split:])), float(np.median(values[:split]))
        still_high = values[-_FEWEST_STEPS:].min() > (level + earlier) / 2
        if level - earlier >= threshold and earlier < level / 2 and still_high:
            return level, int(measured[split])
    return float(np.median(values)), 0


def _without_peers(context: Context, log_ms: Array, group: int) -> list[_Suspect]:
    """With one replica, only the group's own past and stages with the same layers can tell."""
    others = np.delete(log_ms, group, 1)
    if others.shape[1]:
        series = log_ms[:, group] - median(others - median(others, axis=0), axis=1)
        least = _LEAST_EXCESS_WITHOUT_PEERS
    else:
        log_tokens = np.log(np.maximum(largest(context.figure("tokens"), axis=1), 1))
        series = log_ms[:, group] - (log_tokens if np.isfinite(log_tokens).all() else np.nan)
        least = _LEAST_EXCESS_ALONE
    threshold = max(least, 2 * _NOISE_MULTIPLE * step_noise(series))
    level, onset = _lasting_level(series - median(series[:_FEWEST_STEPS]), threshold)
    if onset >= _FEWEST_STEPS and level >= threshold:
        return [_Suspect(group, float(np.exp(level)), onset, Reference.OWN_PAST)]

    # The ends have work beside their layers, so being slower is no fault in them.
    is_an_end = context.stage_of_group[group] in (0, context.options.stages - 1)
    if context.layers is None or not layer_splits.layers_are_alike(context.options) or is_an_end:
        return []
    per_layer = log_ms - np.log(np.array(context.layers)[context.stage_of_group])
    series = per_layer[:, group] - median(np.delete(per_layer, group, 1), axis=1)
    level = float(median(series))
    if level >= max(_LEAST_EXCESS, _NOISE_MULTIPLE * step_noise(series)):
        return [_Suspect(group, float(np.exp(level)), 0, Reference.OTHER_STAGES)]
    return []


def _slow_in_update(context: Context, group: int, onset: int) -> list[int]:
    """The one column that is, if any. The update holds no collective, so a rank's time there is its own."""
    run, columns = context.run, _columns(context, group)
    if len(columns) < 2:
        return []
    rows = rows_with_spans(run, context.rows[onset:])[-8:]
    update_ms = np.array(
        [[timer_ms(run, row, column, OPTIMIZER_UPDATE) for column in columns] for row in rows]
    )
    if len(rows) < _FEWEST_STEPS or not (update_ms > 0).all():
        return []
    always_slower = _beyond_peers(np.log(update_ms)).min(axis=0) > _LEAST_EXCESS_IN_UPDATE
    return [int(columns[always_slower][0])] if always_slower.sum() == 1 else []
