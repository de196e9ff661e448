"""What every cause looks at."""

from __future__ import annotations

from functools import cached_property
from typing import Iterable, NamedTuple, Sequence, TypeVar

import numpy as np

from mindspeed_perf.analysis.causes.advisor import Advisor
from mindspeed_perf.analysis.causes.group_view import GroupView, InsideCompute
from mindspeed_perf.analysis.details import Details
from mindspeed_perf.analysis.episodes import Episode, TimeAxis
from mindspeed_perf.analysis.finding import Evidence, Finding, Remedy
from mindspeed_perf.analysis.gains import Fix, Replays
from mindspeed_perf.analysis.groups import by_group, group_ids, group_means, over_groups
from mindspeed_perf.analysis.job_facts import (
    compute_groups,
    group_compute_ms,
    launch_options,
    microbatch_counts,
    rank_attribute,
    recorded_placement,
    schedule_of,
)
from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.numbers import mean
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.figures import Figure
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.summary import step_times_ms
from mindspeed_perf.schema.layout import Rank
from mindspeed_perf.schema.spans import SpanKind

_LEAST_GAIN = 0.025
# Ranks on CPUs share their cores with each other and with the system, and that shows in every figure.
_LEAST_GAIN_ON_CPU = 0.08
# An episode that has ended must have cost as much as the least gain does in this many steps.
_STEPS_OF_AN_ENDED_FAULT = 40
_RANKS_FOR_NOISE = 256
#: Of the steps: the share with a retry of the allocator that explains slow compute.
MUCH_RETRYING = 0.25
_NO_REMEDY = Remedy()
_Evidence = TypeVar("_Evidence", bound=Evidence)


class Unexplained(NamedTuple):
    """A group's slowdown."""

    factor: float
    #: It came after the last detail step.
    is_newer: bool


class Context:
    """A column is a rank's place in `run.ranks`. A group is the ranks of one TP, CP and EP group."""

    def __init__(
        self,
        run: StepTable,
        rows: Array,
        graph: StepGraph | None,
        details: Details | None,
        earlier_rows: Array | None = None,
        advisor: Advisor | None = None,
    ) -> None:
        self.run = run
        self.rows = rows
        #: Those of earlier configurations that the job should be no slower than.
        self.earlier_rows = rows[:0] if earlier_rows is None else earlier_rows
        #: None if the steps cannot be replayed.
        self.graph = graph
        self.advisor = advisor or Advisor(run, rows, graph)
        #: None without detail steps, or where each rank computes alone.
        self.group_view = None
        if details is not None and details.rank_steps.group_size > 1 and len(details.passes.rank_step):
            self.group_view = GroupView(run, rows, details)
        #: Those of the causes that have already looked.
        self.findings: list[Finding[Evidence]] = []
        self.notes: list[Note] = []
        self.options = launch_options(run)
        #: A trace that does not say how its job was launched.
        self.is_bare_trace = run.trace is not None and not run.trace.job
        self.schedule = schedule_of(run)
        self.step_times_ms = step_times_ms(run, rows)
        self.step_ms = float(mean(self.step_times_ms))
        self.axis = TimeAxis(run, rows, self.step_times_ms)
        self.episodes = self.axis.episodes
        #: The episode of all analysed steps.
        self.throughout = self.axis.lasting()
        self.replays = Replays(run, graph)
        self.on_cpu = run.header.device_kind == "cpu"
        self.least_gain = _LEAST_GAIN_ON_CPU if self.on_cpu else _LEAST_GAIN
        self.has_experts = self.options.has_experts or run.ranks[0].ep_size > 1
        #: Uneven routing could explain slow compute, since nothing counted the experts' tokens.
        self.may_be_routing = self.has_experts and (details is None or not (details.parts.tokens >= 0).any())
        self.stage_of = rank_attribute(run, "stage")
        self.group_of = compute_groups(run)
        self.replica_of = group_ids(rank_attribute(run, "dp_rank"))
        self.stage_of_group = by_group(np.minimum, self.group_of, self.stage_of)
        #: Groups that are slow, for a reason that the detail steps do not give.
        self.unexplained: dict[int, Unexplained] = {}
        #: None where that is not known.
        self.placement = (
            recorded_placement(self.options) if self.stage_of.max() < self.options.stages else None
        )

    def finding(
        self,
        evidence: _Evidence,
        places: Sequence[Rank],
        episode: Episode | None = None,
        *,
        fix: Fix | None = None,
        lost_ms: Array | float = 0.0,
        remedy: Remedy = _NO_REMEDY,
    ) -> Finding[_Evidence]:
        """`lost_ms` stands in for a replay: what a step of the episode loses, or each analysed step."""
        episode = episode or self.throughout
        active = self.positions(episode.rows)
        lost_ms = np.broadcast_to(lost_ms, self.rows.shape)
        share = np.nan_to_num(mean(lost_ms[active]) / mean(self.step_times_ms[active]))
        rough = float(np.clip(share, 0, 1)) * episode.time_share
        gain = None if fix is None else self.replays.gain(fix, episode)
        if gain is None:
            return Finding(evidence, places, episode, None, remedy, rough, fix, rough)
        return Finding(evidence, places, episode, max(0.0, gain.overall), remedy, rough, fix, gain.latest)

    def matters(self, finding: Finding[Evidence], after: Sequence[Finding[Evidence]] = ()) -> bool:
        """Whether it is worth naming: as things are, or once the earlier findings and `after` are fixed."""
        gain, episode = finding.best_estimate, finding.episode
        if not episode.continues:
            if episode.between[-1] == self.rows[-1]:  # Too brief to have lasted, and too new to have ended.
                return False
            lost_ms = gain * np.nansum(self.step_times_ms[self.positions(episode.between)])
            least_ms = self.least_gain * self.step_ms * min(len(self.rows), _STEPS_OF_AN_ENDED_FAULT)
            return bool(gain >= self.least_gain and lost_ms >= least_ms)
        if max(gain, finding.latest_gain) >= self.least_gain:
            return True
        hiding = [each for each in (*self.findings, *after) if each.continues]
        return (self.gain_after(finding, hiding) or 0.0) >= 2 * self.least_gain

    def gain_after(self, finding: Finding[Evidence], fixed: Sequence[Finding[Evidence]]) -> float | None:
        """Once those are fixed. None if it cannot be replayed, or none of them can."""
        fixes = self.fixes_of(fixed)
        if finding.fix is None or not fixes:
            return None
        gain = self.replays.gain(finding.fix, finding.episode, fixes)
        return None if gain is None else gain.overall

    def fixes_of(self, findings: Sequence[Finding[Evidence]]) -> list[tuple[Fix, Episode]]:
        return [(each.fix, each.episode) for each in findings if each.fix is not None]

    def rows_since_faults_ended(self) -> Array:
        ended = [each.episode.between[-1] for each in self.findings if not each.continues]
        return np.asarray(self.rows[self.rows > max(ended, default=-1)])

    def positions(self, rows: Array) -> Array:
        """Their places among the analysed rows."""
        return np.asarray(np.searchsorted(self.rows, rows))

    def figure(self, name: Figure) -> Array:
        """By step and column."""
        return np.asarray(self.run.table[name][self.rows])

    def columns_of(self, group: int) -> Array:
        return np.flatnonzero(self.group_of == group)

    def places(self, columns: Iterable[int]) -> list[Rank]:
        return [self.run.ranks[column] for column in sorted(columns)]

    def columns(self, places: Sequence[Rank]) -> Array:
        return np.flatnonzero(np.isin(rank_attribute(self.run, "rank"), [place.rank for place in places]))

    def is_named(self, evidence: type[Evidence]) -> Array:
        """By column: an earlier finding of that cause names it."""
        found = [finding for finding in self.findings if isinstance(finding.evidence, evidence)]
        ranks = [rank for finding in found for rank in finding.ranks]
        return np.isin(rank_attribute(self.run, "rank"), ranks)

    def in_named_group(self, evidence: type[Evidence]) -> Array:
        """By column: such a finding names it, or a rank that it waits for inside its compute."""
        return over_groups(np.logical_or, self.group_of, self.is_named(evidence))

    @property
    def layers(self) -> tuple[int, ...] | None:
        """On each stage. None unless its chunks share them evenly, and other work is at the model's ends."""
        placement = self.placement
        if placement is None or min(placement.layers) == 0 or placement.mtp_position != -1:
            return None
        has_equal_chunks = placement.layers == placement.layers[: placement.stages] * placement.chunks
        return placement.layers_by_stage if has_equal_chunks else None

    @property
    def explained_share(self) -> Array:
        """By step and group: the share of its compute that earlier findings put down to links or routing."""
        found = [each.evidence for each in self.findings if isinstance(each.evidence, InsideCompute)]
        return np.zeros_like(self.group_compute_ms) + sum(each.compute_share for each in found)

    @cached_property
    def group_compute_ms(self) -> Array:
        return group_compute_ms(self.run, self.rows)

    @cached_property
    def microbatch_ms(self) -> Array:
        """By step and group: the compute of one microbatch, which does not change with the batch size."""
        microbatches = microbatch_counts(self.run, self.rows)
        return np.asarray(self.group_compute_ms / np.maximum(microbatches, 1)[:, None])

    @cached_property
    def data_noise(self) -> Array:
        """By step: the relative deviation that uneven microbatches alone give to a group's compute."""
        if self.graph is None:
            return np.zeros(len(self.rows))
        graph, (events, work_ms) = self.graph, self.graph.compute
        stride = 1 + len(self.run.ranks) // _RANKS_FOR_NOISE
        chosen = (graph.kind[events] == SpanKind.BACKWARD) & (graph.column[events] % stride == 0)
        alike = group_ids(graph.column[events][chosen], graph.chunk[events][chosen])
        microbatches = np.bincount(alike).max(initial=0)
        if microbatches < 2:
            return np.zeros(len(self.rows))
        variance = ((work_ms[chosen] / group_means(alike, work_ms[chosen]) - 1) ** 2).mean(axis=0)
        # Each sampled step has few microbatches, so neighbours are pooled.
        pooled = np.convolve(np.pad(np.nan_to_num(variance), 2, mode="edge"), np.ones(5) / 5, "valid")
        return np.asarray(np.interp(self.rows, graph.rows, np.sqrt(pooled / (microbatches - 1))))

    def rough_gain(self, share: Array) -> float:
        """Without a replay: if each group's compute lost that share."""
        saved_ms = np.nan_to_num(share * mean(self.group_compute_ms, axis=0))
        return float(saved_ms.max() / self.step_ms)

    def retries_often(self, columns: Array) -> Array:
        """For each of those columns: its allocator retries in enough steps to explain slow compute."""
        return np.asarray(self.retried[:, columns].mean(axis=0) > MUCH_RETRYING)

    @cached_property
    def retried(self) -> Array:
        """By step and column: the allocator had to flush its cache, which makes compute slow."""
        return np.asarray(np.diff(self.figure("alloc_retries"), axis=0, prepend=np.nan) > 0)
