"""The idle time that a pipeline has by design, and the accepted setting that would shrink it most."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.finding import Evidence, Finding, Remedy
from mindspeed_perf.analysis.numbers import largest, mean, median, ratio
from mindspeed_perf.analysis.simulation.schedules import Interleaved, Schedule
from mindspeed_perf.stacks import layer_splits
from mindspeed_perf.stacks.launch_options import GLOBAL_BATCH_FLAG, MICRO_BATCH_FLAG, FlagChange

_LEAST_GAIN = 0.01
# More chunks mean more transfers, which the formula does not count.
_MOST_CHUNKS = 4
# The allocator's cache and the communicators need the rest.
_MOST_FILLED = 0.9


class Change(enum.Enum):
    MORE_CHUNKS = enum.auto()
    SMALLER_MICROBATCHES = enum.auto()
    LARGER_BATCH = enum.auto()


class Option(NamedTuple):
    change: Change
    schedule: Schedule
    microbatches: int
    flags: FlagChange

    @property
    def bubble_fraction(self) -> float:
        return self.schedule.bubble_fraction(self.microbatches)


@dataclass(frozen=True)
class Bubble(Evidence):
    cause = "bubble"
    is_fault = False
    microbatches: int
    bubble_fraction: float
    advised: Option


def find(context: Context) -> list[Finding[Bubble]]:
    schedule, microbatches = context.schedule, median(context.figure("microbatches")[-1])
    if schedule is None or not microbatches >= 1:
        return []
    now = schedule.bubble_fraction(int(microbatches))
    if not now > 0:
        return []
    best = min(_options(context, schedule, int(microbatches)), key=lambda option: option.bubble_fraction)
    schedule_ms = mean(largest(context.figure("pipeline_ms"), axis=1))
    share_of_step = np.clip(ratio(schedule_ms, context.step_ms), 0, 1)
    gain = float(share_of_step * (1 - (1 - now) / (1 - best.bubble_fraction)))
    if not gain >= _LEAST_GAIN:
        return []
    convert = best.change is Change.MORE_CHUNKS and context.options.checkpoint_is_tied_to_split
    remedy = Remedy(best.flags, convert_checkpoint=convert)
    return [Finding(Bubble(int(microbatches), now, best), [], context.throughout, gain, remedy)]


def _options(context: Context, schedule: Schedule, microbatches: int) -> list[Option]:
    options = []
    for chunks in range(schedule.chunks + 1, max(_MOST_CHUNKS, 2 * schedule.chunks) + 1):
        flags = layer_splits.interleaving_flags(context.options, chunks, microbatches)
        interleaved = Interleaved(schedule.stages, chunks)
        if flags is not None and not _may_not_fit(context, schedule, interleaved, microbatches):
            options.append(Option(Change.MORE_CHUNKS, interleaved, microbatches, flags))
    size = context.options.micro_batch_size
    if size is not None and size % 2 == 0:
        flags = FlagChange((MICRO_BATCH_FLAG, str(size // 2)))
        options.append(Option(Change.SMALLER_MICROBATCHES, schedule, 2 * microbatches, flags))
    if options:
        return options
    # This changes what the model learns, so it is the last resort.
    batch_size = median(context.figure("batch_size")[-1])
    flags = FlagChange((GLOBAL_BATCH_FLAG, str(2 * int(batch_size))) if batch_size > 0 else ())
    return [Option(Change.LARGER_BATCH, schedule, 2 * microbatches, flags)]


def _may_not_fit(context: Context, current: Schedule, proposed: Schedule, microbatches: int) -> bool:
    """What a rank allocates beyond its resting memory is taken to be activations."""
    # By then the number in flight has stopped growing.
    microbatches = min(microbatches, 4 * current.stages)
    by_stage = [
        proposed.most_in_flight(stage, microbatches) / current.most_in_flight(stage, microbatches)
        for stage in range(current.stages)
    ]
    growth = np.array(by_stage)[np.minimum(context.stage_of, current.stages - 1)]
    resting = context.figure("allocated_bytes")[-1]
    peak = resting + (largest(context.figure("peak_allocated_bytes"), axis=0) - resting) * growth
    total = np.array([place.total_bytes or np.nan for place in context.run.ranks])
    return bool((peak > _MOST_FILLED * total).any())
