"""All ranks became slower, at once, gradually or in bursts. It runs after the causes that name ranks."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from mindspeed_perf.analysis.accounting.parts import Part
from mindspeed_perf.analysis.accounting.step_time import step_parts_ms
from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.job_slowdown.parts import PartGrowth, growths
from mindspeed_perf.analysis.causes.job_slowdown.speed_ups import largest_speed_up
from mindspeed_perf.analysis.episodes import Episode, Pattern
from mindspeed_perf.analysis.finding import Evidence, Finding
from mindspeed_perf.analysis.levels import FEWEST_STEPS
from mindspeed_perf.analysis.numbers import largest, mean, median
from mindspeed_perf.analysis.simulation.replay import has_every_rank
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array

# A job's speed wanders by a few percent, and on CPUs with whatever else the machine does.
_LEAST_LOSS, _LEAST_LOSS_ON_CPU = 0.05, 0.25
_STEPS_COMPARED = 10


@dataclass(frozen=True)
class JobSlowdown(Evidence):
    cause = "job_slowdown"
    #: The part of the step that grew.
    part: Part
    #: Its time over what it was, in the latest steps of the slowdown. None if only the step's is known.
    part_factor: float | None
    #: In those steps, and without the slowdown.
    step_ms: float
    earlier_step_ms: float
    has_experts: bool
    #: All ranks compute in one TP, CP or EP group, so that one slow member slows them all.
    is_one_group: bool


def find(context: Context) -> list[Finding[JobSlowdown]]:
    least = _LEAST_LOSS_ON_CPU if context.on_cpu else _LEAST_LOSS
    findings = []
    *of_parts, of_step = growths(context)
    for growth in of_parts:
        for episode in _episodes(context, growth, least):
            finding = _in_a_part(context, growth, episode)
            beyond_others = context.gain_after(finding, context.findings)
            is_large = max(finding.best_estimate, finding.latest_gain) >= least * episode.time_share
            is_new = beyond_others is None or beyond_others >= finding.best_estimate / 3
            if is_large and is_new and context.matters(finding):
                findings.append(finding)
    # Whatever slowed the step, it must not go unnamed.
    known = [each for each in (*context.findings, *findings) if each.evidence.lengthens_steps]
    calm = of_step._replace(added_ms=np.where(_uneven_steps(context, known), np.nan, of_step.added_ms))
    lasting = [each for each in _episodes(context, of_step, least) if each.is_lasting]
    bursts = [each for each in _episodes(context, calm, least) if not _overlaps(each, lasting)]
    for episode in (*lasting, *bursts):
        remainder = _remainder(context, of_step, episode, known, least)
        if remainder is not None and context.matters(remainder):
            findings.append(remainder)
    if speed_up := largest_speed_up(context, [*context.findings, *findings], least):
        context.notes.append(speed_up)
    return findings


def _episodes(context: Context, growth: PartGrowth, least: float) -> list[Episode]:
    share = growth.added_ms / context.step_times_ms[context.positions(growth.rows)]
    total_ms = np.nansum(context.step_times_ms[context.positions(growth.rows)])
    episodes = []
    # After a large slowdown, a speed that is a little off is a recovery.
    threshold = np.clip(np.nan_to_num(largest(share)) / 5, least / 2, least)
    for episode in context.episodes(share, threshold, growth.rows):
        active = np.isin(growth.rows, episode.rows)
        # A stall or two count by their cost to the whole job, which a sample cannot tell.
        is_costly = (
            context.run.coverage.totals is None and np.nansum(growth.added_ms[active]) >= least * total_ms
        )
        if largest(share[active]) >= least and (len(episode.rows) >= FEWEST_STEPS or is_costly):
            episodes.append(episode)
    return episodes


def _latest(context: Context, episode: Episode) -> Array:
    """The positions of the steps that show how bad it is, or got."""
    active = context.positions(episode.rows)
    is_current = episode.pattern is Pattern.DRIFT or (episode.continues and episode.is_lasting)
    return active[-max(FEWEST_STEPS, len(active) // 8) :] if is_current else active


def _by_analysed_step(context: Context, growth: PartGrowth, values: Array) -> Array:
    measured = np.isfinite(values)
    return np.asarray(np.interp(context.rows, growth.rows[measured], values[measured]))


def _in_a_part(context: Context, growth: PartGrowth, episode: Episode) -> Finding[JobSlowdown]:
    factor, added_ms = (_by_analysed_step(context, growth, each) for each in (growth.factor, growth.added_ms))

    def fix(graph: StepGraph) -> tuple[Array, Array]:
        assert growth.events is not None
        events = growth.events(graph)
        time_ms = graph.compute[1] if growth.part is Part.COMPUTE else graph.delays[events]
        return events, time_ms * (1 - 1 / factor[context.positions(graph.rows)])

    latest = _latest(context, episode)
    step_ms = float(mean(context.step_times_ms[latest]))
    evidence = JobSlowdown(
        growth.part or Part.UNEXPLAINED,
        float(median(factor[latest])),
        step_ms,
        step_ms,
        context.has_experts,
        _is_one_group(context),
    )
    finding = context.finding(evidence, [], episode, fix=fix, lost_ms=added_ms)
    share = finding.latest_gain if len(latest) < len(episode.rows) else finding.best_estimate
    return replace(
        finding, evidence=replace(evidence, earlier_step_ms=step_ms * (1 - share / episode.time_share))
    )


def _steps_of(context: Context, finding: Finding[Evidence]) -> Array:
    """The positions of the steps that it may have lengthened."""
    during = finding.episode
    # Of bursts, a replay's sample shows only some.
    active = context.positions(during.between if during.is_sampled else during.rows)
    if finding.evidence.reaches_next_step:
        return np.union1d(active, np.minimum(active + 1, len(context.rows) - 1))
    return active


def _uneven_steps(context: Context, known: list[Finding[Evidence]]) -> Array:
    """By step: a known cause makes some of these far longer than others, so a long one says nothing new."""
    is_uneven = np.zeros(len(context.rows), dtype=bool)
    for finding in known:
        if finding.evidence.varies_by_step or not finding.episode.is_lasting:
            is_uneven[_steps_of(context, finding)] = True
    return is_uneven


def _overlaps(episode: Episode, others: list[Episode]) -> bool:
    return any(np.isin(episode.rows, other.rows).any() for other in others)


def _remainder(
    context: Context, growth: PartGrowth, episode: Episode, known: list[Finding[Evidence]], least: float
) -> Finding[JobSlowdown] | None:
    """None if the other findings explain most of it."""
    added_ms, step_ms = _by_analysed_step(context, growth, growth.added_ms), context.step_times_ms
    explained_ms = np.zeros(len(added_ms))
    for finding in known:
        during = finding.episode
        share = max(finding.best_estimate, finding.latest_gain, finding.rough_gain) / during.time_share
        if during.pattern is Pattern.THROUGHOUT and episode.rows[0] > context.rows[0]:
            # Only its growth explains a change.
            share = 2 * max(0.0, finding.latest_gain - finding.best_estimate)
        explained_ms[_steps_of(context, finding)] += share * mean(step_ms[context.positions(during.rows)])
    active, latest = context.positions(episode.rows), _latest(context, episode)
    left_ms = np.maximum(added_ms - explained_ms, 0)
    if not median(left_ms[latest]) >= max(median(added_ms[latest]) / 2, least * median(step_ms[latest])):
        return None
    before = context.rows[: active[-1]][~(growth.factor[: active[-1]] > 1 + least / 2)]
    slow_ms = float(mean(step_ms[latest]))
    evidence = JobSlowdown(
        _part_that_grew(context, before if len(before) else context.earlier_rows, context.rows[latest]),
        None,
        slow_ms,
        slow_ms - float(mean(left_ms[latest])),
        context.has_experts,
        _is_one_group(context),
    )
    finding = context.finding(evidence, [], episode, lost_ms=left_ms)
    # The step times themselves measure this gain, as long as nothing else changed with them.
    return finding if explained_ms[active].any() else replace(finding, gain_fraction=finding.rough_gain)


def _part_that_grew(context: Context, before: Array, after: Array) -> Part:
    if not len(before):
        return Part.UNEXPLAINED
    samples = before[-_STEPS_COMPARED:], after[-_STEPS_COMPARED:]
    if context.run.missing_ranks or not has_every_rank(context.run, samples[1]).any():
        return Part.UNEXPLAINED
    graphs = [context.replays.graph_of_only(rows) for rows in samples]
    can_replay = all(graph is not None for graph in graphs)
    earlier, later = (
        step_parts_ms(context.run, rows, graph if can_replay else None, None)
        for rows, graph in zip(samples, graphs)
    )
    grown_ms = {part: (later.get(part) or 0.0) - (earlier.get(part) or 0.0) for part in Part}
    return max(grown_ms, key=grown_ms.__getitem__) if max(grown_ms.values()) > 0 else Part.UNEXPLAINED


def _is_one_group(context: Context) -> bool:
    return len(context.stage_of_group) == 1 < len(context.run.ranks)
