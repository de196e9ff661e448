"""What every cause looks at."""

from __future__ import annotations

from functools import cached_property
from typing import Iterable, NamedTuple

import numpy as np

from mindspeed_perf.analysis.causes.group_view import GroupView
from mindspeed_perf.analysis.details import Details
from mindspeed_perf.analysis.finding import Evidence, Finding
from mindspeed_perf.analysis.groups import by_group, over_groups
from mindspeed_perf.analysis.job_facts import (
    compute_groups,
    group_compute_ms,
    launch_options,
    rank_attribute,
    schedule_of,
)
from mindspeed_perf.analysis.numbers import mean
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.figures import Figure
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.summary import step_times_ms
from mindspeed_perf.schema.layout import Rank
from mindspeed_perf.stacks.layer_splits import layers_per_stage

_LEAST_GAIN = 0.025
# Ranks on CPUs share their cores with each other and with the system, and that shows in every figure.
_LEAST_GAIN_ON_CPU = 0.08


class Unexplained(NamedTuple):
    """A group's slowdown."""

    factor: float
    #: It came after the last detail step.
    is_newer: bool


class Context:
    """A column is a rank's place in `run.ranks`. A group is the ranks of one TP, CP and EP group."""

    def __init__(self, run: StepTable, rows: Array, graph: StepGraph | None, details: Details | None) -> None:
        self.run = run
        self.rows = rows
        #: None if the steps cannot be replayed.
        self.graph = graph
        #: None without detail steps, or where each rank computes alone.
        self.group_view = None
        if details is not None and details.rank_steps.group_size > 1 and len(details.passes.rank_step):
            self.group_view = GroupView(run, rows, details)
        #: Those of the causes that have already looked.
        self.findings: list[Finding[Evidence]] = []
        self.options = launch_options(run)
        #: A trace that does not say how its job was launched.
        self.is_bare_trace = run.trace is not None and not run.trace.job
        self.schedule = schedule_of(run)
        self.step_ms = float(mean(step_times_ms(run, rows)))
        on_cpu = run.header.device_kind == "cpu"
        self.least_gain = _LEAST_GAIN_ON_CPU if on_cpu else _LEAST_GAIN
        self.has_experts = self.options.has_experts or run.ranks[0].ep_size > 1
        #: Uneven routing could explain slow compute, since nothing counted the experts' tokens.
        self.may_be_routing = self.has_experts and (details is None or not (details.parts.tokens >= 0).any())
        self.stage_of = rank_attribute(run, "stage")
        self.group_of = compute_groups(run)
        self.stage_of_group = by_group(np.minimum, self.group_of, self.stage_of)
        #: By group: the share of its compute that earlier findings put down to its links or its routing.
        self.explained_share = np.zeros(len(self.stage_of_group))
        #: Groups that are slow, for a reason that the detail steps do not give.
        self.unexplained: dict[int, Unexplained] = {}
        #: On each stage, where that is known.
        self.layers = layers_per_stage(self.options) if self.stage_of.max() < self.options.stages else None

    def figure(self, name: Figure) -> Array:
        """By step and column."""
        return np.asarray(self.run.table[name][self.rows])

    def columns_of(self, group: int) -> Array:
        return np.flatnonzero(self.group_of == group)

    def places(self, columns: Iterable[int]) -> list[Rank]:
        return [self.run.ranks[column] for column in sorted(columns)]

    def is_named(self, evidence: type[Evidence]) -> Array:
        """By column: an earlier finding of that cause names it."""
        found = [finding for finding in self.findings if isinstance(finding.evidence, evidence)]
        ranks = [rank for finding in found for rank in finding.ranks]
        return np.isin(rank_attribute(self.run, "rank"), ranks)

    def in_named_group(self, evidence: type[Evidence]) -> Array:
        """By column: such a finding names it, or a rank that it waits for inside its compute."""
        return over_groups(np.logical_or, self.group_of, self.is_named(evidence))

    @cached_property
    def group_compute_ms(self) -> Array:
        return group_compute_ms(self.run, self.rows)

    def rough_gain(self, share: Array) -> float:
        """Without a replay: if each group's compute lost that share."""
        saved_ms = np.nan_to_num(share * mean(self.group_compute_ms, axis=0))
        return float(saved_ms.max() / self.step_ms)

    @cached_property
    def allocator_retries_often(self) -> Array:
        """By column. That explains slow compute."""
        return np.asarray(mean(np.diff(self.figure("alloc_retries"), axis=0) > 0, axis=0) > 0.25)
