"""What every cause looks at, and what it reports."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Iterable

import numpy as np

from mindspeed_perf.analysis.health import ranks_text
from mindspeed_perf.analysis.numbers import mean, median, smallest
from mindspeed_perf.analysis.simulation.model import Model
from mindspeed_perf.analysis.sources.rank_log import Array, Json
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.summary import step_times_ms
from mindspeed_perf.analysis.units import attribute, unit_of
from mindspeed_perf.schema.spans import SpanKind

_LEAST_GAIN = 0.025
# Ranks on CPUs share their cores with each other and with the system, and that shows in every figure.
_LEAST_GAIN_ON_CPU = 0.08
_MOST_NAMED = 4


@dataclass
class Finding:
    cause: str
    ranks: list[int]
    stage: int | None
    #: None where there is no price that can be trusted.
    gain_fraction: float | None
    evidence: str
    advice: str
    #: The evidence in numbers.
    figures: Json = field(default_factory=dict)
    flags: list[str] | None = None
    #: Orders a finding that has no price.
    rough_gain: float = 0.0


class Case:
    def __init__(self, run: StepTable, rows: Array, model: Model | None) -> None:
        self.run = run
        self.rows = rows
        self.model = model
        self.step_ms = float(mean(step_times_ms(run, rows)))
        on_cpu = run.header.device_kind == "cpu"
        self.least_gain = _LEAST_GAIN_ON_CPU if on_cpu else _LEAST_GAIN
        self.stage_of = attribute(run, "stage")
        self.unit_of = unit_of(run)
        self.unit_stage = self.stage_of[np.unique(self.unit_of, return_index=True)[1]]

    def column(self, name: str) -> Array:
        """By step and rank."""
        return np.asarray(self.run.table[name][self.rows])

    @cached_property
    def unit_compute_ms(self) -> Array:
        """By step and unit, without pauses and the loss function, in which replicas may wait for each other.

        A unit's ranks sit out each other's pauses, so the least of their times is the truest.
        """
        own = self.column("forward_ms") + self.column("backward_ms")
        waits = (self.column(name) for name in ("loss_function_ms", "host_gc_ms"))
        # A host pause that a backlog hid took nothing from the span, hence the floor.
        net = np.maximum(own - sum(np.nan_to_num(wait) for wait in waits), 0.05 * own)
        net = np.where(own > 0, net, np.nan)
        return np.stack(
            [smallest(net[:, self.unit_of == unit], axis=1) for unit in range(len(self.unit_stage))], 1
        )

    @cached_property
    def retrying(self) -> Array:
        """By rank: its allocator retries often, which explains slow compute."""
        return np.asarray(mean(np.diff(self.column("alloc_retries"), axis=0) > 0, axis=0) > 0.25)

    @cached_property
    def baseline(self) -> Array:
        assert self.model is not None
        return self.model.typical()

    @cached_property
    def baseline_ms(self) -> Array:
        assert self.model is not None
        return self.model.step_ms(self.baseline)

    @cached_property
    def compute(self) -> tuple[Array, Array]:
        """The replay's forwards and backwards, and their times without pauses."""
        assert self.model is not None
        events = np.flatnonzero(np.isin(self.model.kind, (SpanKind.FORWARD, SpanKind.BACKWARD)))
        return events, np.maximum(self.model.delays[events] - self.model.paused()[events], 0)

    def price(self, events: Array | slice, saved_ms: Array, since_row: int = 0) -> float:
        """The share of step time that is saved if those events take that much less."""
        assert self.model is not None
        delays = self.baseline.copy()
        delays[events] = np.maximum(delays[events] - saved_ms, 0)
        counted = self.model.rows >= since_row
        counted = counted if counted.any() else ~counted
        before_ms = self.baseline_ms[counted].sum()
        return float(1 - self.model.step_ms(delays)[counted].sum() / before_ms) if before_ms > 0 else 0.0

    def ranks(self, columns: Iterable[int]) -> list[int]:
        return sorted(self.run.ranks[column].rank for column in columns)

    def stage(self, columns: Iterable[int]) -> int | None:
        stages = {self.run.ranks[column].stage for column in columns}
        return stages.pop() if len(stages) == 1 else None

    def hosts(self, columns: Iterable[int]) -> list[str]:
        return sorted({self.run.ranks[column].host for column in columns} - {""})

    def who(self, columns: Array | list[int]) -> str:
        """Ranks with their hosts, and for a single rank its device."""
        where = self.hosts(columns)
        where = where[:_MOST_NAMED] + ["..."] * (len(where) > _MOST_NAMED)
        if len(columns) == 1 and where:
            where.append(self.run.ranks[columns[0]].device)
        return ranks_text(self.ranks(columns)) + (f" ({', '.join(where)})" if where else "")

    @property
    def is_moe(self) -> bool:
        return bool(self.run.arguments.get("num_experts")) or self.run.ranks[0].ep_size > 1


def step_noise(series: Array) -> float:
    """The deviation from one step to the next, which neither a few outliers nor a lasting shift inflates."""
    noise = median(np.abs(np.diff(series[np.isfinite(series)]))) * 1.4826 / np.sqrt(2)
    return float(noise) if np.isfinite(noise) else 0.0
