"""Whether B lost more throughput than a limit allows. Passing is a claim, and needs evidence like failing."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from mindspeed_perf.analysis.comparison import Comparison, SharedSteps, Throughput, Unit
from mindspeed_perf.analysis.difference import BETWEEN_LAUNCHES, FEWEST_STEPS


class Result(str, enum.Enum):
    """The value is the word in JSON."""

    PASSED = "passed"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"


class Doubt(enum.Enum):
    B_IS_DOWN = enum.auto()
    B_HAS_NOT_TRAINED = enum.auto()
    SHARED_STEPS = enum.auto()
    FEW_STEPS = enum.auto()
    NO_THROUGHPUT = enum.auto()
    NOISE = enum.auto()
    BETWEEN_LAUNCHES = enum.auto()
    MAY_BE_PADDING = enum.auto()


@dataclass(frozen=True)
class Gate:
    limit_fraction: float
    result: Result
    #: For Result.INCONCLUSIVE.
    doubt: Doubt | None = None


def judge_gate(comparison: Comparison, limit_fraction: float) -> Gate:
    throughput = comparison.throughput
    if throughput is not None and throughput.figure.exceeds_noise and throughput.loss > limit_fraction:
        return Gate(limit_fraction, Result.FAILED)
    doubt = _doubt(comparison, limit_fraction)
    return Gate(limit_fraction, Result.PASSED if doubt is None else Result.INCONCLUSIVE, doubt)


def _doubt(comparison: Comparison, limit: float) -> Doubt | None:
    a, b, throughput = comparison.a, comparison.b, comparison.throughput
    if b.reaches_the_end and b.health.groups:
        return Doubt.B_IS_DOWN
    if min(a.analysed_steps.count, b.analysed_steps.count) < FEWEST_STEPS:
        return Doubt.FEW_STEPS
    if b.reaches_the_end and not comparison.latest_launch_of_b_trained:
        return Doubt.B_HAS_NOT_TRAINED
    if any(isinstance(note, SharedSteps) for note in comparison.notes):
        return Doubt.SHARED_STEPS
    if throughput is None:
        return Doubt.NO_THROUGHPUT
    if throughput.figure.noise is None:
        return Doubt.FEW_STEPS
    # A smaller limit could never be met, not even by the same job twice.
    if throughput.largest_loss > max(limit, BETWEEN_LAUNCHES):
        return Doubt.NOISE
    if throughput.loss - throughput.margin > limit:
        return Doubt.BETWEEN_LAUNCHES
    if _may_be_padding(comparison, throughput, limit):
        return Doubt.MAY_BE_PADDING
    return None


def _may_be_padding(comparison: Comparison, throughput: Throughput, limit: float) -> bool:
    """Tokens include padding, so a job that pads more keeps its tokens a second and gets less done."""
    if throughput.unit is not Unit.TOKENS or comparison.sequence_lengths_differ:
        return False
    samples = comparison.samples_per_second
    return bool(samples.exceeds_noise) and -(samples.change_fraction or 0.0) > limit
