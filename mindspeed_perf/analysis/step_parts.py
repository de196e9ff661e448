"""The time breakdown of a mean step, over steps that are not all alike."""

from __future__ import annotations

import numpy as np

from mindspeed_perf.analysis.accounting.parts import Part, Parts
from mindspeed_perf.analysis.accounting.step_time import step_parts_ms
from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.job_slowdown import JobSlowdown
from mindspeed_perf.analysis.causes.slow_rank import SlowRank
from mindspeed_perf.analysis.details.breakdown import Breakdown
from mindspeed_perf.analysis.gains import by_batch_size
from mindspeed_perf.analysis.sources.rank_log import Array


def mean_parts_ms(context: Context, all_rows: Array, breakdown: Breakdown | None) -> Parts:
    """Of those rows. Each batch size has a replay of its own."""
    parts = []
    for rows in by_batch_size(context.run, all_rows):
        graph = context.graph
        if graph is not None and not np.isin(graph.rows, rows).all():
            graph = context.replays.graph_of_only(rows)
        parts.append((step_parts_ms(context.run, rows, graph, breakdown), len(rows)))
    return weighted_mean(parts)


def weighted_mean(parts: list[tuple[Parts, int]]) -> Parts:
    """Each comes with its number of steps."""
    steps = sum(count for _, count in parts)
    means: Parts = {}
    for part in Part:
        measured = [ms * count for each, count in parts if (ms := each.get(part)) is not None]
        if any(part in each for each, _ in parts):
            means[part] = sum(measured) / steps if measured else None
    return means


def with_findings(parts: Parts, context: Context) -> Parts:
    """Steps without spans leave waiting unexplained. A finding in them says what was waited for."""
    parts = dict(parts)
    for finding in context.findings:
        evidence, episode = finding.evidence, finding.episode
        if finding.gain_fraction is None and context.graph is not None:
            part = evidence.part if isinstance(evidence, JobSlowdown) else None
            part = Part.STRAGGLER_WAIT if isinstance(evidence, SlowRank) else part
            lost_ms = finding.rough_gain * np.nansum(
                context.step_times_ms[context.positions(episode.between)]
            )
            moved_ms = min(float(lost_ms) / len(context.rows), parts.get(Part.UNEXPLAINED) or 0.0)
            if part is not None and moved_ms > 0:
                parts[Part.UNEXPLAINED] = (parts[Part.UNEXPLAINED] or 0.0) - moved_ms
                parts[part] = (parts.get(part) or 0.0) + moved_ms
    return parts
