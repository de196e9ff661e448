"""The idle time that a pipeline has by design, and the change that the planner finds against it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from mindspeed_perf.analysis.causes.advisor import NoAnswer
from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.memory.pressure import MemoryPressure
from mindspeed_perf.analysis.causes.splits import rows_without_a_slow_stage
from mindspeed_perf.analysis.finding import Evidence, Finding, Remedy
from mindspeed_perf.analysis.health.out_of_memory import deaths_in
from mindspeed_perf.analysis.numbers import largest, mean, median, ratio
from mindspeed_perf.analysis.planning.planner import Planner, Prediction
from mindspeed_perf.analysis.planning.search import Choice, search
from mindspeed_perf.analysis.simulation.schedules import Schedule
from mindspeed_perf.stacks.configuration.growing_batch import batch_size_varies
from mindspeed_perf.stacks.launch_options import GLOBAL_BATCH_FLAG, FlagChange

_LEAST_GAIN = 0.01


@dataclass(frozen=True)
class Bubble(Evidence):
    cause = "bubble"
    is_fault = False
    schedule: Schedule
    microbatches: int
    #: One of the two is advised to grow, unless neither would fit.
    advised_chunks: int
    advised_microbatches: int
    #: The job's own ramp-up leads to those microbatches.
    grows_by_itself: bool = False


def find(context: Context) -> list[Finding[Bubble]]:
    schedule, microbatches = context.schedule, median(context.figure("microbatches")[-1])
    if schedule is None or not microbatches >= 1:
        return []
    bubble = Bubble(schedule, int(microbatches), schedule.chunks, int(microbatches))
    schedule_ms = mean(largest(context.figure("pipeline_ms"), axis=1))
    share_of_step = float(np.clip(ratio(schedule_ms, context.step_ms), 0, 1))
    if not share_of_step * schedule.bubble_fraction(bubble.microbatches) >= _LEAST_GAIN:
        return []
    if batch_size_varies(context.options) and (growing := _with_full_batch(context, bubble, share_of_step)):
        return growing
    if (interleaved := _interleaved(context)) is not None:
        bubble = replace(bubble, advised_chunks=interleaved.configuration.chunks)
        return [Finding(bubble, [], context.throughout, interleaved.gain.value, Remedy.of(interleaved))]
    # This changes what the model learns, so it is the last resort.
    return _with_larger_batch(context, bubble, share_of_step)


def _interleaved(context: Context) -> Prediction | None:
    """Where layers are advised to move, more chunks must move them too, and gain more than that alone."""
    rows = rows_without_a_slow_stage(context)
    if _is_short_of_memory(context) or not len(rows):
        return None
    split = next(
        (each.remedy.prediction for each in context.findings if each.cause == "stage_imbalance"), None
    )
    best = context.advisor.ask(_more_chunks, split is not None, rows=rows)
    if best is None or isinstance(best, NoAnswer):
        return None
    return best if best.gain.value >= _LEAST_GAIN + (split.gain.value if split else 0) else None


def _is_short_of_memory(context: Context) -> bool:
    evidence = [finding.evidence for finding in context.findings if finding.continues]
    is_short = any(isinstance(each, MemoryPressure) and each.shortage is not None for each in evidence)
    return is_short or bool(deaths_in(context.run.latest_launch(context.rows)))


def _more_chunks(planner: Planner, moves_layers: bool) -> Prediction | None:
    current = planner.configuration
    is_uneven = moves_layers or len(set(current.placement.layers)) > 1
    vary = (Choice.INTERLEAVING, Choice.SPLIT) if is_uneven else (Choice.INTERLEAVING,)
    found = search(planner, vary, most=1)
    return next(
        (each for each in found if each.configuration.chunks > current.chunks and each.gain.low > 0), None
    )


def _with_full_batch(context: Context, bubble: Bubble, share_of_step: float) -> list[Finding[Bubble]]:
    """Empty unless the batch size is still growing."""
    full = context.advisor.ask(_full_microbatches)
    if isinstance(full, NoAnswer) or full <= bubble.microbatches:
        return []
    later = replace(bubble, advised_microbatches=full, grows_by_itself=True)
    return [Finding(later, [], context.throughout, share_of_step * _gain_by_formula(later))]


def _full_microbatches(planner: Planner) -> int:
    return planner.configuration.microbatches


def _gain_by_formula(bubble: Bubble) -> float:
    now, then = map(bubble.schedule.bubble_fraction, (bubble.microbatches, bubble.advised_microbatches))
    return 1 - (1 - now) / (1 - then)


def _with_larger_batch(context: Context, bubble: Bubble, share_of_step: float) -> list[Finding[Bubble]]:
    larger = replace(bubble, advised_microbatches=2 * bubble.microbatches)
    by_formula = share_of_step * _gain_by_formula(larger)
    if by_formula < _LEAST_GAIN:
        return []
    doubled = context.advisor.ask(_double_batch)
    if doubled is None:
        return [Finding(bubble, [], context.throughout, None, rough_gain=by_formula)]
    if isinstance(doubled, NoAnswer):
        batch_size = median(context.figure("batch_size")[-1])
        can_set = batch_size > 0 and not batch_size_varies(context.options)
        flags = FlagChange((GLOBAL_BATCH_FLAG, str(2 * int(batch_size))) if can_set else ())
        return [Finding(larger, [], context.throughout, by_formula, Remedy(flags))]
    if doubled.gain.value < _LEAST_GAIN:
        return []
    return [Finding(larger, [], context.throughout, doubled.gain.value, Remedy.of(doubled))]


def _double_batch(planner: Planner) -> Prediction | None:
    """None if it may not fit: with fewer microbatches than stages, more of them are then in flight."""
    current = planner.configuration
    (doubled,) = planner.predict([replace(current, global_batch_size=2 * current.global_batch_size)])
    peaks = zip(doubled.peak_bytes or (), planner.current.peak_bytes or ())
    return (
        doubled if planner.is_safe(doubled) or all(then.value <= now.value for then, now in peaks) else None
    )
