"""What every cause looks at."""

from __future__ import annotations

from functools import cached_property
from typing import Iterable

import numpy as np

from mindspeed_perf.analysis.finding import Evidence, Finding
from mindspeed_perf.analysis.groups import by_group
from mindspeed_perf.analysis.job_facts import compute_groups, launch_options, rank_attribute, schedule_of
from mindspeed_perf.analysis.numbers import mean, median
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.summary import step_times_ms
from mindspeed_perf.schema.layout import Rank
from mindspeed_perf.stacks.layer_splits import layers_per_stage

_LEAST_GAIN = 0.025
# Ranks on CPUs share their cores with each other and with the system, and that shows in every figure.
_LEAST_GAIN_ON_CPU = 0.08


class Context:
    """A column is a rank's place in `run.ranks`. A group is the ranks of one TP, CP and EP group."""

    def __init__(self, run: StepTable, rows: Array, graph: StepGraph | None) -> None:
        self.run = run
        self.rows = rows
        #: None if the steps cannot be replayed.
        self.graph = graph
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
        self.stage_of = rank_attribute(run, "stage")
        self.group_of = compute_groups(run)
        self.stage_of_group = by_group(np.minimum, self.group_of, self.stage_of)
        #: On each stage, where that is known.
        self.layers = layers_per_stage(self.options) if self.stage_of.max() < self.options.stages else None

    def figure(self, name: str) -> Array:
        """By step and column."""
        return np.asarray(self.run.table[name][self.rows])

    def places(self, columns: Iterable[int]) -> list[Rank]:
        return [self.run.ranks[column] for column in sorted(columns)]

    def is_named(self, evidence: type[Evidence]) -> Array:
        """By column: an earlier finding of that cause names it."""
        found = [finding for finding in self.findings if isinstance(finding.evidence, evidence)]
        ranks = [rank for finding in found for rank in finding.ranks]
        return np.isin(rank_attribute(self.run, "rank"), ranks)

    @cached_property
    def group_compute_ms(self) -> Array:
        """By step and group, without pauses and the loss function, where replicas may wait for each other.

        A group's ranks sit out each other's pauses, so the least of their times is the truest.
        """
        own_ms = self.figure("forward_ms") + self.figure("backward_ms")
        waits_ms = np.nan_to_num(self.figure("loss_function_ms")) + np.nan_to_num(self.figure("host_gc_ms"))
        # A host pause that a backlog hid took nothing from the span, hence the floor.
        net_ms = np.where(own_ms > 0, np.maximum(own_ms - waits_ms, 0.05 * own_ms), np.nan)
        return by_group(np.fmin, self.group_of, net_ms.T).T

    @cached_property
    def allocator_retries_often(self) -> Array:
        """By column. That explains slow compute."""
        return np.asarray(mean(np.diff(self.figure("alloc_retries"), axis=0) > 0, axis=0) > 0.25)


def step_noise(series: Array) -> float:
    """The deviation from one step to the next, which neither a few outliers nor a lasting shift inflates."""
    noise = median(np.abs(np.diff(series[np.isfinite(series)]))) * 1.4826 / np.sqrt(2)
    return float(noise) if np.isfinite(noise) else 0.0
