"""What each stage of the recorded pipeline took in an ordinary step, on a healthy replica."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.groups import by_group, group_ids, group_means, medians_by_group
from mindspeed_perf.analysis.job_facts import compute_groups, rank_attribute
from mindspeed_perf.analysis.numbers import median, robust_std, sample_evenly
from mindspeed_perf.analysis.planning.recorded_job import RecordedJob
from mindspeed_perf.analysis.simulation.step_graph import GAP, StepGraph
from mindspeed_perf.analysis.sources.figures import Figure
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.spans import SpanKind
from mindspeed_perf.stacks.configuration.choices import Refusal

_MOST_STEPS = 200
#: Of a large job's passes, as many as show their spread well.
_MOST_PASSES = 200_000
_EXCHANGES = (SpanKind.P2P, SpanKind.P2P_WAIT)
_AFTER_THE_PASSES: tuple[Figure, ...] = (
    "grad_sync_ms",
    "shared_grad_sync_ms",
    "optimizer_ms",
    "param_gather_ms",
)


class Spread(NamedTuple):
    """Standard deviations of the logarithm of a pass's time."""

    between_microbatches: float = 0.0
    #: Of one microbatch.
    between_passes: float = 0.0


@dataclass(frozen=True)
class Measured:
    step_ms: float
    #: The standard error of `step_ms`, as a share of it.
    step_error: float
    #: Of `step_ms`: logging and other work outside the schedule and the optimizer.
    outside_ms: float
    #: By stage, for one microbatch through all chunks: the forward and the backward; the wait for data.
    passes_ms: Array
    data_ms: Array
    #: By stage: its slowest replica's passes over `passes_ms`.
    slowest: Array
    #: How many independent copies of each stage were recorded.
    replicas: int
    #: For each pass: the schedule's own code and the launch of transfers.
    gap_ms: float
    #: By stage: a message to or from the next one, in a healthy replica and in the slowest. None without any.
    transfer_ms: Array | None
    #: By stage, as far as they are exposed, and without the wait for other ranks.
    gradient_sync_ms: Array
    gather_ms: Array
    embedding_sync_ms: float
    #: On the stage that takes longest.
    optimizer_ms: float
    spread: Spread


class _Figures:
    def __init__(self, job: RecordedJob) -> None:
        self._table, self._stages = job.run.table, job.configuration.stages
        is_ordinary = ~(self._table["detail_step"][job.rows] > 0).any(axis=1)
        self._rows = sample_evenly(job.rows[is_ordinary] if is_ordinary.any() else job.rows, _MOST_STEPS)
        self.stage, self._group = rank_attribute(job.run, "stage"), compute_groups(job.run)
        self._group_stage = by_group(np.minimum, self._group, self.stage)

    def __getitem__(self, figure: Figure) -> Array:
        """By step and column."""
        return np.asarray(self._table[figure][self._rows])

    def by_replica(self, values: Array, reducer: np.ufunc = np.fmin) -> list[Array]:
        """By stage, sorted: each group's usual figure. Its least member's has no wait for the others."""
        usual = median(by_group(reducer, self._group, values.T), axis=1)
        return [
            np.sort(usual[(self._group_stage == stage) & np.isfinite(usual)]) for stage in range(self._stages)
        ]

    def healthy(self, values: Array, reducer: np.ufunc = np.fmin) -> Array:
        """By stage."""
        return np.array([_healthy(each) for each in self.by_replica(values, reducer)])

    def least(self, figure: Figure) -> Array:
        """By stage: a collective's usual time on the rank that came last, and so waited for nobody."""
        return np.asarray(np.nan_to_num(median(by_group(np.fmin, self.stage, self[figure].T), axis=1)))


def _healthy(ranked: Array) -> float:
    """The middle one, or the quicker of two, so that one slow rank or link does not count."""
    return float(ranked[(len(ranked) - 1) // 2]) if len(ranked) else np.nan


def measure(job: RecordedJob) -> Measured:
    figures, graph, microbatches = _Figures(job), job.graph, job.configuration.microbatches
    # Replicas may wait for each other in the loss function.
    loss_ms = np.nan_to_num(figures["loss_function_ms"])
    forward_ms, backward_ms = figures["forward_ms"] - loss_ms, figures["backward_ms"]
    passes_ms = np.stack([figures.healthy(forward_ms), figures.healthy(backward_ms)], axis=1)
    if not (passes_ms > 0).all():
        stage = np.flatnonzero(~(passes_ms > 0).all(axis=1))[0]
        raise Refusal(
            f"the run did not time the forwards and backwards of stage {stage}, so it cannot be planned"
        )
    by_replica = figures.by_replica(forward_ms + backward_ms)
    slowest = np.array([each[-1] / _healthy(each) if len(each) else 1 for each in by_replica])
    passes_ms[:, 0] += figures.least("loss_function_ms")
    steps_ms = median(figures["step_ms"], axis=1)
    step_ms = float(median(steps_ms))
    inside_ms = figures["pipeline_ms"] + sum(np.nan_to_num(figures[name]) for name in _AFTER_THE_PASSES)
    gather_ms = figures.least("param_gather_ms")
    return Measured(
        step_ms,
        step_error=robust_std(steps_ms) / step_ms / len(steps_ms) ** 0.5,
        outside_ms=float(np.fmax(median((figures["step_ms"] - inside_ms)[:, figures.stage == 0]), 0)),
        passes_ms=passes_ms / microbatches,
        data_ms=np.nan_to_num(figures.healthy(figures["data_ms"], np.fmax)) / microbatches,
        slowest=slowest,
        replicas=min(map(len, by_replica)),
        gap_ms=0.0 if graph is None else _gap_ms(graph),
        transfer_ms=None if graph is None else _transfer_ms(graph, figures.stage, len(passes_ms)),
        gradient_sync_ms=figures.least("grad_sync_ms"),
        gather_ms=gather_ms,
        embedding_sync_ms=float(figures.least("shared_grad_sync_ms")[[0, -1]].min()),
        optimizer_ms=_optimizer_ms(graph, figures, gather_ms),
        spread=Spread() if graph is None else _spread(graph, rank_attribute(job.run, "dp_rank")),
    )


def _gap_ms(graph: StepGraph) -> float:
    # The starts are the first events, and the ends follow in the same order.
    count = np.count_nonzero(graph.kind == GAP)
    kind, column = graph.kind[count : 2 * count], graph.column[:count]
    is_pass, is_exchange = np.isin(kind, (SpanKind.FORWARD, SpanKind.BACKWARD)), np.isin(kind, _EXCHANGES)
    # A rank's first gap holds all that lies between two steps.
    follows = np.diff(column, prepend=-1) == 0
    usual_ms = np.median(graph.delays[: 2 * count, :: max(1, len(graph.rows) // 5)], axis=1)
    own_ms = usual_ms[:count] * ((is_pass | is_exchange) & follows) + usual_ms[count:] * is_exchange
    return float(median(np.bincount(column, own_ms) / np.maximum(np.bincount(column, is_pass), 1)))


def _transfer_ms(graph: StepGraph, stage: Array, stages: int) -> Array | None:
    links = graph.links
    if not links.seen.any():
        return None
    sender, receiver = stage[links.sender], stage[links.receiver]
    link = np.where(abs(sender - receiver) == 1, np.minimum(sender, receiver), stages - 1)
    pair = group_ids(np.minimum(links.sender, links.receiver), np.maximum(links.sender, links.receiver))
    seen = np.flatnonzero(links.seen.ravel())
    message, step = np.divmod(sample_evenly(seen, _MOST_PASSES), len(graph.rows))
    pair_ms = medians_by_group(pair[message], graph.delays[links.event[message], step], pair.max() + 1)
    link_of_pair = by_group(np.minimum, pair, link)
    transfer_ms = np.full((stages, 2), np.nan)
    for each in np.unique(link_of_pair[np.isfinite(pair_ms)]):
        ranked = np.sort(pair_ms[(link_of_pair == each) & np.isfinite(pair_ms)])
        transfer_ms[each] = _healthy(ranked), ranked[-1]
    # Only interleaving uses the link from the last stage to the first. It spans all the others.
    return np.asarray(np.where(np.isnan(transfer_ms), np.nanmax(transfer_ms, axis=0), transfer_ms))


def _optimizer_ms(graph: StepGraph | None, figures: _Figures, gather_ms: Array) -> float:
    # The gradients' norm holds every stage until the last has them, so only one stage's figure has no wait.
    with_waits_ms = figures.least("optimizer_ms")
    if graph is None:
        return float(with_waits_ms.min())
    events = np.flatnonzero(graph.kind == SpanKind.OPTIMIZER)
    stage = figures.stage[graph.column[events]]
    own_ms = medians_by_group(stage, median(graph.delays[events], axis=1), len(gather_ms))
    if not (graph.kind == SpanKind.PARAM_GATHER).any():
        own_ms -= gather_ms  # It lies inside the optimizer.
    return float(np.fmin(np.maximum(own_ms, 0), with_waits_ms).max())


def _spread(graph: StepGraph, dp_rank: Array) -> Spread:
    events, delays = graph.compute
    # Whole pipelines, so that a microbatch is seen on all its stages.
    replica = dp_rank[graph.column[events]]
    kept = replica <= replica.min() + (replica.max() + 1) * _MOST_PASSES // delays.size
    events, logs = events[kept], np.log(np.maximum(delays[kept], 1e-3))
    alike = group_ids(graph.column[events], graph.kind[events], graph.chunk[events])
    logs -= group_means(alike, logs.mean(axis=1))[:, None]
    shared = group_means(group_ids(replica[kept], graph.microbatch[events]), logs)
    return Spread(robust_std(shared), robust_std(logs - shared))
