"""What the causes share that stop a rank outright: its loader, its host and the garbage collector."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Sequence, TypeVar

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.pauses.without_replay import exposure_without_replay
from mindspeed_perf.analysis.episodes import Episode, Pattern
from mindspeed_perf.analysis.finding import Evidence, Finding, Remedy
from mindspeed_perf.analysis.gains import Fix, fixed_delays
from mindspeed_perf.analysis.numbers import largest, mean, percentile, ratio
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.layout import Rank
from mindspeed_perf.schema.spans import SpanKind

# One stall, as at an epoch's end, is no pattern.
_FEWEST_STEPS = 2
# Pauses that come and go must have cost as much as the least gain does in this many steps.
_STEPS_OF_BURSTS = 40
_ABOVE_THE_USUAL = 3
_LATEST_STEPS = 8
_LEAST_CHANCE = 0.02
# A parameter cannot have the covariant type of `Finding`.
_EvidenceT = TypeVar("_EvidenceT", bound=Evidence)


@dataclass(frozen=True)
class Pauses:
    """One episode of them."""

    episode: Episode
    #: By step of `episode.rows`, and by column.
    by_rank_ms: Array
    fix: Fix
    #: Shares of the episode's time, and of its latest steps.
    gain: float
    latest_gain: float
    is_replayed: bool

    @property
    def current(self) -> slice:
        """The steps of the episode that say who pauses. A rank that has recovered is no longer named."""
        return slice(-max(_LATEST_STEPS, len(self.by_rank_ms) // 4) if self.episode.continues else 0, None)

    def finding(self, evidence: _EvidenceT, places: Sequence[Rank], remedy: Remedy) -> Finding[_EvidenceT]:
        gain, fix = (self.gain, self.fix) if self.is_replayed else (None, None)
        return Finding(evidence, places, self.episode, gain, remedy, self.gain, fix, self.latest_gain)


def costly_pauses(
    context: Context, kind: SpanKind, by_rank_ms: Array, fix: Fix | None = None, least_ms: float = 0.0
) -> list[Pauses]:
    """The episodes that matter, the oldest first. `by_rank_ms` is by analysed step and column."""

    def remove_pauses(graph: StepGraph) -> tuple[slice, Array]:
        return slice(None), graph.pauses.get(kind, np.zeros(1, np.float32))

    worst_ms = largest(by_rank_ms, axis=1)
    found = []
    for episode in context.episodes(worst_ms, max(least_ms, _least_pause_ms(context, worst_ms))):
        if episode.pattern is Pattern.BURSTS or kind is SpanKind.GC:
            episode = _without_chance_edges(context, episode)
        active = context.positions(episode.rows)
        share = _share(context, episode, worst_ms)
        if not share >= context.least_gain / 8:
            continue
        replayed = _replayed_exposure(context, episode, worst_ms, fix or remove_pauses)
        exposure = (
            exposure_without_replay(context, kind, by_rank_ms, active) if replayed is None else replayed
        )
        latest = active[-max(3, len(active) // 4) :]
        latest_share = _share_of(context, worst_ms, latest, latest) if episode.is_lasting else share
        gain, latest_gain = (float(np.clip(exposure * each, 0, 1)) for each in (share, latest_share))
        pauses = Pauses(
            episode, by_rank_ms[active], fix or remove_pauses, gain, latest_gain, replayed is not None
        )
        if _costs_enough_steps(context, pauses) and context.matters(pauses.finding(Evidence(), (), Remedy())):
            found.append(pauses)
    return found


def _least_pause_ms(context: Context, worst_ms: Array) -> float:
    """Low, since pauses on several ranks can add up. But a harmless usual level must not hide an onset."""
    least_ms = context.least_gain * context.step_ms / 4
    usual_ms = percentile(worst_ms, q=10)
    is_unusual = worst_ms >= _ABOVE_THE_USUAL * usual_ms
    if usual_ms < 4 * least_ms and worst_ms[is_unusual].sum() > np.nansum(worst_ms[~is_unusual]):
        return max(least_ms, float(_ABOVE_THE_USUAL * usual_ms))
    return least_ms


def _without_chance_edges(context: Context, episode: Episode) -> Episode:
    """Pauses that come at random leave quiet steps at either end. A few show no onset and no end."""
    first, last = context.positions(episode.between[[0, -1]]).tolist()
    rate = (len(episode.rows) - 1) / (len(episode.between) + 1)
    if episode.period or not rate > 0:
        return episode
    longest_quiet = np.log(_LEAST_CHANCE) / np.log(1 - rate)
    begin = 0 if first < longest_quiet else first
    end = len(context.rows) if len(context.rows) - 1 - last < longest_quiet else last + 1
    between = context.rows[begin:end]
    if len(between) == len(episode.between):
        return episode
    widened = context.axis.lasting(begin, None if end == len(context.rows) else last)
    return replace(
        widened, rows=episode.rows, pattern=Pattern.BURSTS, step_share=len(episode.rows) / len(between)
    )


def _share(context: Context, episode: Episode, worst_ms: Array) -> float:
    return _share_of(context, worst_ms, context.positions(episode.rows), context.positions(episode.between))


def _share_of(context: Context, worst_ms: Array, active: Array, between: Array) -> float:
    measured = between[np.isfinite(worst_ms[between])]
    return float(
        np.nan_to_num(ratio(np.nansum(worst_ms[active]), np.nansum(context.step_times_ms[measured])))
    )


def _replayed_exposure(context: Context, episode: Episode, worst_ms: Array, fix: Fix) -> float | None:
    """What a step loses for each millisecond of pause. The table says how much there was in all steps."""
    active = context.positions(episode.rows)
    graph = context.replays.graph_for(episode.rows)
    if graph is not None and mean(worst_ms[_sampled(context, graph, episode)]) < mean(worst_ms[active]) / 2:
        # The sample has missed the steps that hold most of the cost.
        graph = context.replays.graph_for(episode.rows[worst_ms[active] >= mean(worst_ms[active])])
    if graph is None:
        return None
    saved_ms = graph.baseline_ms - graph.step_ms(fixed_delays(graph, [(fix, episode)]))
    sampled_ms = worst_ms[_sampled(context, graph, episode)]
    saved_ms = saved_ms[np.isin(graph.rows, episode.rows)][np.isfinite(sampled_ms)]
    return float(saved_ms.sum() / np.nansum(sampled_ms)) if np.nansum(sampled_ms) > 0 else None


def _sampled(context: Context, graph: StepGraph, episode: Episode) -> Array:
    return context.positions(graph.rows[np.isin(graph.rows, episode.rows)])


def _costs_enough_steps(context: Context, pauses: Pauses) -> bool:
    """A few short pauses that happen to lie close together are a large share of the time between them."""
    episode, steps = pauses.episode, len(context.rows)
    lost_steps = pauses.gain * np.nansum(context.step_times_ms[context.positions(episode.between)])
    lost_steps /= context.step_ms
    if len(episode.rows) < min(_FEWEST_STEPS, steps):
        return bool(lost_steps >= 2 * context.least_gain * max(steps, _STEPS_OF_BURSTS))
    if len(episode.between) >= steps / 2:
        return True
    least_steps = context.least_gain * min(steps, _STEPS_OF_BURSTS)
    return bool(lost_steps >= least_steps / (3 if episode.is_lasting else 1))


def worst_columns(by_rank: Array) -> Array:
    by_rank = np.nan_to_num(by_rank)
    return np.flatnonzero(by_rank >= by_rank.max() / 3)
