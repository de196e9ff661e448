"""The planner's best split of the layers, in a form that the replay can try behind other faults."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.slow_rank import SlowRank
from mindspeed_perf.analysis.gains import Fix
from mindspeed_perf.analysis.groups import by_group
from mindspeed_perf.analysis.planning.left_out import MayBeFaster, MayNotFit, NothingFits
from mindspeed_perf.analysis.planning.planner import Planner, Prediction
from mindspeed_perf.analysis.planning.search import Choice, search_with_notes
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.schema.spans import SpanKind
from mindspeed_perf.stacks.configuration.splits import SplitKind, split_rules


class NoSplit(enum.Enum):
    """Why none is advised."""

    TRACE_WITHOUT_LAYERS = enum.auto()
    SLOW_STAGE = enum.auto()
    NO_FLAG_SUITS = enum.auto()
    NONE_FITS = enum.auto()
    NONE_BETTER = enum.auto()


@dataclass(frozen=True)
class AdvisedSplit:
    prediction: Prediction
    #: On each stage, as recorded.
    layers: tuple[int, ...]
    #: For the forward and the backward, by position: the share of its time that it saves.
    saved_share: Array
    some_did_not_fit: bool

    def fix(self, stage_of: Array) -> Fix:
        """A slow device or a long sequence saves the same share, and so more time."""

        def saved_ms(graph: StepGraph) -> tuple[Array, Array]:
            events, work_ms = graph.compute
            position = graph.chunk[events] * len(self.layers) + stage_of[graph.column[events]]
            is_backward = (graph.kind[events] != SpanKind.FORWARD).astype(int)
            return events, work_ms * self.saved_share[is_backward, position][:, None]

        return saved_ms


def rows_without_a_slow_stage(context: Context) -> Array:
    """Where no replica of a stage is healthy, the planner would take its slow devices for work."""
    is_slow = np.zeros((len(context.rows), len(context.stage_of_group)), dtype=bool)
    for finding in context.findings:
        if isinstance(finding.evidence, SlowRank):
            groups = context.group_of[context.columns(finding.places)]
            is_slow[np.ix_(context.positions(finding.episode.rows), groups)] = True
    return np.asarray(context.rows[~by_group(np.logical_and, context.stage_of_group, is_slow.T).any(axis=0)])


def best_split(planner: Planner) -> AdvisedSplit | NoSplit:
    current = planner.configuration
    listed, notes = search_with_notes(planner, (Choice.SPLIT,), most=1)
    some_did_not_fit = any(isinstance(note, (MayNotFit, NothingFits)) for note in notes)
    # Another fault widens the planner's ranges. The replay then judges what it is not sure of.
    unsure = [note.prediction for note in notes if isinstance(note, MayBeFaster)]
    best = next((each for each in (*listed, *unsure) if each.gain.value > 0), None)
    if best is None:
        rules = split_rules(planner.job.options, current.stages, current.chunks, current.recomputation)
        if all(rule.kind is SplitKind.EVEN for rule in rules):
            return NoSplit.NO_FLAG_SUITS
        return NoSplit.NONE_FITS if some_did_not_fit else NoSplit.NONE_BETTER
    now_ms, then_ms = (np.array(planner.time.position_ms(each)) for each in (current, best.configuration))
    saved_share = 1 - then_ms / np.maximum(now_ms, 1e-6)
    return AdvisedSplit(best, current.placement.layers_by_stage, saved_share, some_did_not_fit)
