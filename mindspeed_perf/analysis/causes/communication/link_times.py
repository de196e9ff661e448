"""How long each pipeline pair and each DP group takes to transfer, once all sides are there."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.groups import by_group, group_ids, members_of
from mindspeed_perf.analysis.job_facts import host_numbers, rank_attribute
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.figures import Figure
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.spans import SpanKind

FEWEST_TRANSFERS = 4


class LinkTimes(NamedTuple):
    #: "pp" or "dp".
    axis: str
    #: By link: its ranks.
    columns: list[Array]
    #: The steps that were measured, and by step and link the time of one transfer or of the step's sync.
    rows: Array
    time_ms: Array
    #: By link. Those of one family should be equally quick, after dividing by their size.
    #: A link between hosts is slower than one inside a host by design, so it is of another family.
    family: Array
    size: Array


def pair_keys(context: Context, one: Array, other: Array) -> Array:
    """A number for each pair of columns, whichever of them sends."""
    return np.asarray(np.minimum(one, other) * len(context.run.ranks) + np.maximum(one, other))


def pipeline_pairs(context: Context, graph: StepGraph) -> LinkTimes | None:
    links = graph.links
    keys, pair_of = np.unique(pair_keys(context, links.sender, links.receiver), return_inverse=True)
    measured = np.flatnonzero(np.bincount(pair_of, links.seen.sum(axis=1)) >= FEWEST_TRANSFERS)
    if not len(measured):
        return None
    # Transfers that nobody was seen waiting for still count in a link's favour.
    total_ms = by_group(np.add, pair_of, graph.delays.take(links.event, axis=0))
    time_ms = (total_ms / np.bincount(pair_of)[:, None])[measured].T
    ends = np.stack(np.divmod(keys[measured], len(context.run.ranks)), axis=1)
    host = host_numbers(context.run)[ends]
    return LinkTimes("pp", list(ends), graph.rows, time_ms, host[:, 0] != host[:, 1], np.ones(len(ends)))


def replica_groups(context: Context, by_stage: bool) -> LinkTimes | None:
    """From the step sums, so that it needs no spans."""
    group_of, time_ms = replica_group_of(context), least_in_group(context, "grad_sync_ms")
    if not np.isfinite(time_ms).any():
        return None
    host, stage = host_numbers(context.run), by_group(np.minimum, group_of, context.stage_of)
    crosses_hosts = by_group(np.maximum, group_of, host) > by_group(np.minimum, group_of, host)
    family = group_ids(crosses_hosts, stage * by_stage)
    return LinkTimes("dp", members_of(group_of), context.rows, time_ms, family, _parameters(context, stage))


def replica_group_of(context: Context) -> Array:
    """By column: a number, from 0, for the ranks that sum their gradients."""
    return group_ids(context.stage_of, rank_attribute(context.run, "tp_rank"))


def least_in_group(context: Context, figure: Figure) -> Array:
    """By step and DP group: the quickest member's time, since the others came early and waited.

    NaN for a rank alone, and where a member has no record, since that one may have come last.
    """
    group_of, layout = replica_group_of(context), context.run.layout
    members = np.bincount(group_of)
    is_whole = members >= max(2, layout.dp_size * layout.cp_size if context.run.missing_ranks else 2)
    time_ms, graph = context.figure(figure), context.graph
    if (
        figure == "grad_sync_ms"
        and graph is not None
        and context.run.trace is not None
        and layout.tp_size > 1
    ):
        # An export's sums are those of one rank of each TP group, but its graph has the slowest rank's syncs.
        syncs = np.flatnonzero(graph.kind == SpanKind.GRAD_SYNC)
        columns, sync_of = np.unique(graph.column[syncs], return_inverse=True)
        time_ms = np.full(time_ms.shape, np.nan)
        time_ms[np.ix_(context.positions(graph.rows), columns)] = by_group(
            np.add, sync_of, graph.delays[syncs]
        ).T
    return np.where(is_whole, by_group(np.minimum, group_of, time_ms.T).T, np.nan)


def _parameters(context: Context, stage: Array) -> Array:
    """Roughly, in layers."""
    if context.layers is None:
        return np.ones(len(stage))
    is_an_end = (stage == 0) | (stage == len(context.layers) - 1)
    return np.asarray(np.array(context.layers)[stage] + is_an_end * context.options.embedding_in_layers)
