"""A device that is full or fragmented, or time that goes to cleaning its allocator's cache."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace

import numpy as np

from mindspeed_perf.analysis.causes.advisor import Advisor
from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.memory.leak import MemoryLeak
from mindspeed_perf.analysis.causes.memory.pools import device_bytes
from mindspeed_perf.analysis.causes.memory.relief import cheapest_relief
from mindspeed_perf.analysis.causes.pauses.cost import worst_columns
from mindspeed_perf.analysis.episodes import Episode
from mindspeed_perf.analysis.finding import Evidence, Finding, Remedy
from mindspeed_perf.analysis.health.out_of_memory import OutOfMemory
from mindspeed_perf.analysis.levels import without_spikes
from mindspeed_perf.analysis.numbers import largest, median, ratio
from mindspeed_perf.analysis.planning.planner import Prediction
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.records import Header
from mindspeed_perf.schema.spans import SpanKind
from mindspeed_perf.stacks.memory_options import ExpandableSegments, expandable_segments

_FULL = 0.97
#: Shares of the device: so much is reserved and in no tensor; the allocator needs less than so much.
MUCH_UNUSED, _ROOMY = 0.1, 0.8
# One retry, as after the first evaluation, is no pattern. Rare ones count only if they cost time.
_FEWEST_RETRYING_STEPS, _OFTEN = 2, 0.05
_FEWEST_CALM_STEPS, _NEAR_STEPS = 3, 5


class Shortage(str, enum.Enum):
    """Why memory is short. The value is the name in JSON."""

    FULL = "full"
    FRAGMENTED = "fragmented"
    #: Another process holds it, or a library that takes memory straight from the driver.
    OUTSIDE = "outside_allocator"


@dataclass(frozen=True)
class Usage:
    """Of one device, at its peak or at an allocation that failed. What is not known is NaN."""

    allocated_bytes: float
    reserved_bytes: float
    total_bytes: float
    requested_bytes: float = np.nan

    @property
    def unused_fraction(self) -> float:
        size_bytes = float(np.fmax(self.total_bytes, self.reserved_bytes))
        return ratio(self.reserved_bytes - self.allocated_bytes, size_bytes)

    @property
    def shortage(self) -> Shortage:
        requested_bytes = np.nan_to_num(self.requested_bytes)
        if self.allocated_bytes + requested_bytes >= _FULL * self.total_bytes:
            return Shortage.FULL
        if self.unused_fraction >= MUCH_UNUSED:
            return Shortage.FRAGMENTED
        is_roomy = self.reserved_bytes + requested_bytes < _ROOMY * self.total_bytes
        return Shortage.OUTSIDE if is_roomy else Shortage.FULL


@dataclass(frozen=True)
class MemoryPressure(Evidence):
    cause = "memory_pressure"
    explains_slow_compute = True
    varies_by_step = True
    #: None if only cleaning costs time.
    shortage: Shortage | None
    #: On the fullest of the finding's ranks.
    usage: Usage
    allocator: ExpandableSegments
    #: Format 1 does not hold the allocator's settings.
    knows_allocator: bool
    #: The peak of allocated memory over the device's size, on the job's fullest device.
    filled_fraction: float
    #: In a step, on the rank that cleans longest. None if cleaning costs little.
    cleaning_ms: float | None = None
    alloc_retries: int = 0
    retries_recur: bool = False
    death: OutOfMemory | None = None


def pressure(header: Header, usage: Usage, shortage: Shortage | None, filled: float) -> MemoryPressure:
    allocator = expandable_segments(header.device_kind, header.settings, header.arguments)
    return MemoryPressure(shortage, usage, allocator, header.format > 1, float(np.nan_to_num(filled)))


def remedy_for(evidence: MemoryPressure) -> Remedy:
    if evidence.shortage is None:
        return Remedy(setting=("MINDSPEED_PERF_CLEAN", "off"))
    allocator = evidence.allocator
    helps = evidence.usage.unused_fraction >= MUCH_UNUSED and not (allocator.is_on or allocator.ruled_out_by)
    return Remedy(setting=allocator.setting if helps else None)


def with_flags_that_fit(finding: Finding[MemoryPressure], advisor: Advisor) -> Finding[MemoryPressure]:
    if finding.evidence.shortage is not Shortage.FULL or not finding.continues:
        return finding
    relief = advisor.ask(cheapest_relief, tuple(sorted({place.stage for place in finding.places})))
    if not isinstance(relief, Prediction):
        return finding
    return replace(finding, remedy=replace(Remedy.of(relief), setting=finding.remedy.setting))


def find(context: Context) -> list[Finding[MemoryPressure]]:
    signs = _Signs(context)
    is_active = signs.is_cleaning | (signs.is_full | (signs.retries > 0)).any(axis=1)
    findings = [_finding(context, signs, episode) for episode in context.episodes(1.0 * is_active, 1.0)]
    return [with_flags_that_fit(finding, context.advisor) for finding in findings if finding is not None]


class _Signs:
    """By analysed step and column. A device that a leak has filled shows none: the leak is what to fix."""

    def __init__(self, context: Context) -> None:
        self.total_bytes = device_bytes(context)
        self.filled = np.nan_to_num(context.figure("peak_allocated_bytes") / self.total_bytes)
        counts = ~_filled_by_leak(context, self.total_bytes)
        self.is_full = (self.filled >= _FULL) & counts
        so_far = context.figure("alloc_retries")
        self.retries = np.maximum(np.nan_to_num(np.diff(so_far, axis=0, prepend=so_far[:1])), 0) * counts
        # A launch counts anew, and its first retries fall in the warm-up.
        self.retries[1:][np.diff(context.run.launch_of[context.rows]) != 0] = 0
        self.cleaning_ms = np.nan_to_num(context.figure("host_cleaning_ms")) * counts
        #: By step: in an episode of cleaning that costs enough to name.
        self.is_cleaning = np.zeros(len(context.rows), dtype=bool)
        worst_ms = self.cleaning_ms.max(axis=1)
        for episode in context.episodes(worst_ms, context.least_gain * context.step_ms / 4):
            cost = context.finding(Evidence(), [], episode, fix=_without_cleaning, lost_ms=worst_ms)
            if len(episode.rows) >= min(_FEWEST_RETRYING_STEPS, len(worst_ms)) and context.matters(cost):
                self.is_cleaning[context.positions(episode.rows)] = True


def _filled_by_leak(context: Context, total_bytes: Array) -> Array:
    filled = np.zeros((len(context.rows), len(total_bytes)), dtype=bool)
    for finding in context.findings:
        leak = finding.evidence
        if isinstance(leak, MemoryLeak) and not leak.on_host:
            is_named = np.isin([place.rank for place in context.run.ranks], finding.ranks)
            is_much = leak.grown_bytes >= (1 - _FULL) * total_bytes
            filled[context.positions(finding.episode.between)] = is_named & is_much
            filled |= finding.continues and leak.has_ended_the_job
    return filled


def _without_cleaning(graph: StepGraph) -> tuple[slice, Array]:
    return slice(None), graph.pauses.get(SpanKind.CLEANING, np.zeros(1))


def _finding(context: Context, signs: _Signs, episode: Episode) -> Finding[MemoryPressure] | None:
    steps = context.positions(episode.between)
    retrying = (signs.retries[steps] > 0).sum(axis=0) >= _FEWEST_RETRYING_STEPS
    is_full, cleans = signs.is_full[steps].any(axis=0), signs.is_cleaning[steps].any()
    named, by_rank_ms = retrying | is_full, signs.cleaning_ms[steps].mean(axis=0)
    is_short = named.any()
    if cleans:
        named[worst_columns(by_rank_ms)] = True
    if not named.any():
        return None
    columns, filled = np.flatnonzero(named), signs.filled[steps].max(axis=0)
    fullest = columns[filled[columns].argmax()]
    usage = Usage(
        float(largest(context.figure("peak_allocated_bytes")[steps, fullest])),
        float(largest(context.figure("peak_reserved_bytes")[steps, fullest])),
        float(signs.total_bytes[fullest]),
    )
    evidence = replace(
        pressure(context.run.header, usage, usage.shortage if is_short else None, filled.max()),
        cleaning_ms=float(by_rank_ms.max()) if cleans else None,
        alloc_retries=int(signs.retries[steps].sum()),
        retries_recur=bool(retrying.any()),
    )
    finding = context.finding(
        evidence,
        context.places(columns),
        episode,
        fix=_without_cleaning if cleans else None,
        lost_ms=signs.cleaning_ms.max(axis=1),
        remedy=remedy_for(evidence),
    )
    if not cleans and retrying.any():
        finding = _with_cost_of_retries(context, finding, signs.retries.any(axis=1), steps)
    is_a_risk = is_full.any() or (retrying.any() and episode.continues and episode.step_share >= _OFTEN)
    return finding if is_a_risk or context.matters(finding) else None


def _with_cost_of_retries(
    context: Context, finding: Finding[MemoryPressure], has_retry: Array, steps: Array
) -> Finding[MemoryPressure]:
    """Retries are no spans, so their cost is what the steps with one take beyond those without."""
    # The first step's retries are not known, nor in a sample those of a step that follows a gap.
    is_known = np.diff(context.run.steps[context.rows], prepend=-1) == 1
    calm = np.flatnonzero(is_known & ~has_retry & np.isfinite(context.step_times_ms))
    if len(calm) < _FEWEST_CALM_STEPS:
        return finding
    # Only neighbours are compared, since other faults come and go.
    retried = steps[(is_known & has_retry)[steps]]
    near = retried[np.isin(retried, calm[:, None] + np.arange(-_NEAR_STEPS, _NEAR_STEPS + 1))]
    usual_ms = np.interp(near, calm, without_spikes(context.step_times_ms[calm]))
    lost_ms = median(context.step_times_ms[near] - usual_ms) * len(retried)
    share = ratio(lost_ms, np.nansum(context.step_times_ms[steps[is_known[steps]]]))
    if np.isnan(share):
        return finding
    gain = float(np.clip(share, 0, 1))
    return replace(finding, gain_fraction=gain, latest_gain=gain)
