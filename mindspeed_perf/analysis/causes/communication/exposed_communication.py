"""Transfers and syncs that take much of the step on all ranks, beyond what earlier findings explain."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from mindspeed_perf.analysis.causes.advisor import NoAnswer
from mindspeed_perf.analysis.causes.communication.exposures import Exposure, measure_exposures
from mindspeed_perf.analysis.causes.communication.overlaps import planned_overlap
from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.episodes import Episode, Pattern
from mindspeed_perf.analysis.finding import Evidence, Finding, Remedy
from mindspeed_perf.analysis.gains import Fix
from mindspeed_perf.analysis.levels import FEWEST_STEPS, levels
from mindspeed_perf.analysis.numbers import mean, smallest
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.stacks.communication_overlap import overlap_flags
from mindspeed_perf.stacks.launch_options import FlagChange

# Shares of the step. Every job communicates, so less than this is no fault.
_LEAST_SHARE = 0.095
# On CPUs a transfer's time is mostly the wait for a free core.
_LEAST_SHARE_ON_CPU = 0.35
# These are inside every layer. Without a flag that hides them, they must be far beyond the usual.
_UNUSUAL_SHARE = {"tp": 0.3, "cp": 0.3, "ep": 0.4}
# Changes of the share below these are noise: of its level, and from one step to the next.
_LEAST_SHIFT, _LEAST_SPIKE = 0.02, 0.05
# A flag that hides less of the cost than this is no fix for it.
_MOSTLY = 0.75


@dataclass(frozen=True)
class ExposedCommunication(Evidence):
    cause = "exposed_communication"
    #: "dp", "pp", "tp", "cp" or "ep".
    axis: str
    #: The share of the step that waits for it.
    exposed_fraction: float
    is_interleaved: bool
    #: What the flags that overlap it with compute would save.
    hidden_fraction: float | None = None
    overlap_may_not_fit: bool = False
    #: Those flags, if they would save nothing.
    useless_flags: tuple[str, ...] = ()


def find(context: Context) -> list[Finding[ExposedCommunication]]:
    findings, fewest = [], min(FEWEST_STEPS, len(context.rows))
    for exposure in measure_exposures(context, _LEAST_SHARE):
        level = levels(exposure.share, _LEAST_SHIFT)
        share = np.where(np.abs(exposure.share - level) > _LEAST_SPIKE, exposure.share, level)
        episodes = context.episodes(share, _least_share(context, exposure.axis), exposure.rows)
        findings += [
            _finding(context, exposure, episode, episodes)
            for episode in episodes
            if len(episode.rows) >= fewest
        ]
    return [_with_overlap(context, finding) for finding in findings if context.matters(finding)]


def _least_share(context: Context, axis: str) -> float:
    if context.on_cpu:
        return _LEAST_SHARE_ON_CPU
    can_be_hidden = overlap_flags(context.options, axis) != FlagChange()
    return _LEAST_SHARE if can_be_hidden else _UNUSUAL_SHARE.get(axis, _LEAST_SHARE)


def _finding(
    context: Context, exposure: Exposure, episode: Episode, episodes: list[Episode]
) -> Finding[ExposedCommunication]:
    share = float(mean(exposure.share[np.isin(exposure.rows, episode.rows)]))
    # Where it came and went, only what it took beyond the other steps is lost.
    is_quiet = ~np.isin(exposure.rows, np.concatenate([each.rows for each in episodes]))
    usual = np.nan_to_num(smallest(levels(exposure.share[is_quiet], _LEAST_SHIFT)))
    extra = float(1 - (usual / (1 - usual)) / (share / (1 - share)))
    evidence = ExposedCommunication(exposure.axis, share, context.options.chunks > 1)
    lost_ms = extra * share * mean(context.step_times_ms[context.positions(episode.rows)])
    places, fix = context.places(exposure.columns), _scaled(exposure.removed, extra)
    return context.finding(evidence, places, episode, fix=fix, lost_ms=lost_ms)


def _with_overlap(context: Context, whole: Finding[ExposedCommunication]) -> Finding[ExposedCommunication]:
    evidence, episode = whole.evidence, whole.episode
    flags = overlap_flags(context.options, evidence.axis)
    if flags == FlagChange():
        return whole
    # The planner goes by the latest steps.
    is_current = episode.continues and episode.is_lasting
    planned = context.advisor.ask(planned_overlap, evidence.axis) if is_current else NoAnswer(None)
    if isinstance(planned, NoAnswer):
        return replace(whole, remedy=Remedy(flags))
    if not planned.fits:
        return replace(whole, evidence=replace(evidence, overlap_may_not_fit=True))
    hidden = planned.prediction.gain.value
    if not hidden > 0:
        return replace(whole, evidence=replace(evidence, useless_flags=flags.add))
    if any(each.continues for each in context.findings):  # Another fault may keep the step as long.
        hidden = min(hidden, max(whole.best_estimate, whole.latest_gain))
    whole = replace(
        whole, evidence=replace(evidence, hidden_fraction=hidden), remedy=Remedy.of(planned.prediction)
    )
    if episode.pattern is not Pattern.THROUGHOUT or hidden < _MOSTLY * whole.best_estimate:
        return whole
    fix = _scaled(whole.fix, hidden / max(whole.best_estimate, hidden))
    return replace(whole, gain_fraction=hidden, latest_gain=hidden, fix=fix)


def _scaled(fix: Fix | None, factor: float) -> Fix | None:
    if fix is None:
        return None

    def saved_ms(graph: StepGraph) -> tuple[Array | slice, Array]:
        events, whole_ms = fix(graph)
        return events, factor * whole_ms

    return saved_ms
