"""No rank is slow, but each is late now and then, and all wait for whichever that is."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.slow_rank import SlowRank
from mindspeed_perf.analysis.finding import Evidence, Finding
from mindspeed_perf.analysis.gains import fixed_delays, work_after
from mindspeed_perf.analysis.groups import group_ids, group_means
from mindspeed_perf.analysis.numbers import largest, mean, median, percentile
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.spans import SpanKind

# Every job has some noise. Ranks on CPUs take turns on their cores, and have far more.
_LEAST_GAIN, _LEAST_GAIN_ON_CPU = 0.04, 0.35
_MOST_ORDINARY_DEVIATION = 0.05
_PERCENTILES = np.arange(1, 100) / 100
_NORMAL = np.array([NormalDist().inv_cdf(each) for each in _PERCENTILES])
_FEWEST_STEPS = 5
_STALL_FACTOR, _MOST_STALLS = 2, 2


class Coupling(enum.Enum):
    """What makes ranks wait for each other, the most frequent first."""

    GROUP_COLLECTIVES = enum.auto()
    LOSS_ALL_REDUCE = enum.auto()
    PIPELINE = enum.auto()
    GRADIENT_SYNC = enum.auto()


@dataclass(frozen=True)
class Jitter(Evidence):
    cause = "jitter"
    varies_by_step = True
    #: In a step, the mean of what the latest rank computes beyond its usual time.
    late_ms: float
    #: How many groups were the latest at some time, and how many there are.
    late_groups: int
    groups: int
    couplings: tuple[Coupling, ...]
    has_experts: bool


def find(context: Context) -> list[Finding[Jitter]]:
    graph, least = context.graph, _LEAST_GAIN_ON_CPU if context.on_cpu else _LEAST_GAIN
    if len(context.stage_of_group) < 2 or len(context.rows) < _FEWEST_STEPS:
        return []
    earlier = context.fixes_of(context.findings)

    def fix(graph: StepGraph) -> tuple[Array, Array]:
        events, work_ms = graph.compute
        excess = _beyond_ordinary_noise(graph, np.log(work_after(graph, earlier)))
        return events, work_ms * (1 - np.exp(-excess)) * ~_are_stalls(graph)

    late_ms = _lateness_ms(context)
    lost_ms = largest(late_ms, axis=1)
    if graph is not None:
        after_ms = graph.step_ms(fixed_delays(graph, [(fix, context.throughout)]))
        cost = 1 - after_ms / graph.baseline_ms
        # A retry of the allocator also makes a rank late, and is no span that a fix could take out.
        retried = context.retried[context.positions(graph.rows)].any(axis=1)
        cost[(retried & (retried.mean() < 0.5)) | _are_stalls(graph)] = np.nan
        episodes = context.episodes(cost, context.least_gain, graph.rows)
    elif any(finding.evidence.is_fault for finding in context.findings):
        return []  # Without a replay, what they explain cannot be taken out.
    else:
        episodes, least = context.episodes(lost_ms / context.step_times_ms, least), 1.5 * least

    findings = []
    for episode in episodes:
        active = context.positions(episode.rows)
        late_groups = len(np.unique(np.argmax(np.nan_to_num(late_ms[active]), axis=1)))
        evidence = Jitter(
            float(mean(lost_ms[active])),
            late_groups,
            len(context.stage_of_group),
            _couplings(context),
            context.has_experts,
        )
        finding = context.finding(evidence, [], episode, fix=fix, lost_ms=lost_ms)
        is_spread = late_groups > 1 and len(active) >= _FEWEST_STEPS
        if is_spread and finding.best_estimate >= least and context.matters(finding):
            findings.append(finding)
    return findings


def _are_stalls(graph: StepGraph) -> Array:
    """By step. One or two very long ones would outweigh all the others, and are no pattern."""
    ranked = np.sort(graph.measured_ms)
    return np.asarray(graph.measured_ms > _STALL_FACTOR * ranked[-min(len(ranked), 1 + _MOST_STALLS)])


def _lateness_ms(context: Context) -> Array:
    """By step and group: its compute beyond its usual time, and beyond what all groups lost in that step."""
    log_ms = np.log(context.microbatch_ms)
    deviation = _without_common_part((log_ms - median(log_ms, axis=0)).T).T
    is_named = np.isin(np.arange(log_ms.shape[1]), context.group_of[context.is_named(SlowRank)])
    return np.where(is_named, 0, context.group_compute_ms * (1 - np.exp(-deviation)))


def _beyond_ordinary_noise(graph: StepGraph, log_ms: Array) -> Array:
    """By compute event and step. A rank may be late in one operation, or in all of a step."""
    events = graph.compute[0]
    column = group_ids(graph.column[events])
    alike = group_ids(column, graph.kind[events], graph.chunk[events])
    deviation = _without_common_part(log_ms - group_means(alike, np.median(log_ms, axis=1))[:, None])
    in_operations, ordinary = _beyond(deviation, _MOST_ORDINARY_DEVIATION)
    operations_in_a_step = len(events) / (column.max() + 1)
    in_steps, _ = _beyond(
        group_means(column, deviation - in_operations), ordinary / np.sqrt(operations_in_a_step)
    )
    return np.asarray(in_operations + in_steps)


def _without_common_part(deviation: Array) -> Array:
    """By anything and step. Lateness is one-sided, so the common part is a low value."""
    common = percentile(deviation[:: 1 + len(deviation) // 1024], axis=0, q=10)
    return np.asarray(deviation - (common - median(common)))


def _beyond(deviation: Array, most_ordinary: float) -> tuple[Array, float]:
    """What must go to leave normal noise, and that noise's deviation. The quick side shows it best."""
    seen = np.quantile(deviation[:: 1 + len(deviation) // 1024], _PERCENTILES)
    spread = max(float((seen[9] - seen[0]) / (_NORMAL[9] - _NORMAL[0])), 1e-4)
    centre, ordinary = seen[9] - _NORMAL[9] * spread, min(spread, most_ordinary)
    # Each value moves to where normal noise has the same percentile.
    return np.asarray(deviation - np.interp(deviation, seen, centre + ordinary * _NORMAL)), ordinary


def _couplings(context: Context) -> tuple[Coupling, ...]:
    layout, graph = context.run.layout, context.graph
    applies = {
        Coupling.GROUP_COLLECTIVES: layout.has_compute_groups,
        Coupling.LOSS_ALL_REDUCE: graph is not None and bool((graph.kind == SpanKind.LOSS).any()),
        Coupling.PIPELINE: layout.stages > 1,
        Coupling.GRADIENT_SYNC: layout.dp_size > 1,
    }
    return tuple(coupling for coupling in Coupling if applies[coupling])
