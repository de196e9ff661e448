"""A plan's answer, and what each candidate changes, as plain text."""

from __future__ import annotations

from itertools import groupby
from typing import Iterator

from mindspeed_perf.analysis.plan import Plan
from mindspeed_perf.analysis.planning.left_out import ListedToFit, NothingFits
from mindspeed_perf.analysis.planning.memory import Fit
from mindspeed_perf.analysis.planning.planner import Prediction
from mindspeed_perf.analysis.planning.time import TimeNote
from mindspeed_perf.report.causes import describe
from mindspeed_perf.report.plural import counted
from mindspeed_perf.report.wording import milliseconds, number, size
from mindspeed_perf.stacks.configuration.choices import (
    Configuration,
    Overlap,
    Recomputation,
    RecomputeMethod,
)
from mindspeed_perf.stacks.configuration.consequences import NumbersChange

ESTIMATES = (
    "Apart from the job as it is now, all figures are estimates, with their ranges in brackets. "
    "A gain is the share of time saved per sample. Try a change in a short run first."
)
_MOST_FAULTS = 3
_NUMBERS = {
    NumbersChange.NONE: "Losses should stay the same.",
    NumbersChange.ROUNDING: "Losses will differ by rounding or dropout.",
    NumbersChange.TRAINING: "This changes the training itself, so the losses will differ.",
}
_OTHER_LENGTH = (
    "--train-iters and the learning rate's schedule count steps, so rescale them to keep the same samples."
)
_OVERLAPS = {
    Overlap.GRADIENTS: "the gradient sync",
    Overlap.PARAMETERS: "the parameter gather",
    Overlap.TRANSFERS: "pipeline transfers",
    Overlap.TENSOR: "TP transfers",
    Overlap.EXPERT: "EP transfers",
}


def answer(plan: Plan) -> str:
    if not plan.candidates:
        return _nothing_found(plan)
    best = plan.candidates[0]
    speed, memory = _speed(plan, best), _memory(plan, best)
    if plan.question.is_what_if:
        return f"{memory} It {speed}" if best.fit in (Fit.NO, Fit.MAYBE) else f"This change {speed} {memory}"
    if plan.devices(best) != plan.devices(plan.current):
        return f"On {counted(plan.devices(best), 'device')}, the best configuration {speed} {memory}"
    if any(isinstance(note, ListedToFit) for note in plan.notes):
        return f"The job is short of memory. The best configuration with room {speed} {memory}"
    return f"The best configuration {speed} {memory}"


def _nothing_found(plan: Plan) -> str:
    if not any(isinstance(note, NothingFits) for note in plan.notes):
        if TimeNote.ONLY_FIRST_STEP in plan.notes:
            return "This run is too short to tell whether another configuration is faster."
        fits = " and fits" if plan.current.peak_bytes else ""
        return f"Keep the current configuration: no other was found that is surely faster{fits}."
    devices = plan.question.devices
    if devices in (None, plan.devices(plan.current)):
        return "The job is short of memory, and no configuration was found that surely fits."
    batch = plan.current.configuration.global_batch_size
    return (
        f"No configuration was found for {counted(devices or 0, 'device')} "
        f"that keeps the global batch of {batch:,} and surely fits."
    )


def _speed(plan: Plan, prediction: Prediction) -> str:
    gain, step_ms, now_ms = prediction.gain, prediction.step_ms, plan.current.step_ms.value
    if gain.low == gain.high == 0:
        return f"keeps the step at {milliseconds(now_ms)}."
    digits, batch = step_digits(plan), prediction.configuration.global_batch_size
    step = (
        "A step" if batch == plan.current.configuration.global_batch_size else f"A step of {batch:,} samples"
    )
    low, high, now = (number(ms, digits) for ms in (step_ms.low, step_ms.high, now_ms))
    times = f"{step} takes {low} to {high} ms, against {now} ms now."
    if gain.low > 0:
        return f"saves about {_share(gain.value)} of the time per sample. {times}"
    if gain.high < 0:
        return f"takes about {_share(-gain.value)} more time per sample. {times}"
    return f"may be faster or slower. {times}"


def step_digits(plan: Plan) -> int:
    return 1 if plan.current.step_ms.value < 100 else 0


def _share(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.095 else f"{fraction:.1%}"


def _memory(plan: Plan, prediction: Prediction) -> str:
    peaks = prediction.peak_bytes
    if not peaks:
        return "Memory was not checked."
    stage = max(range(len(peaks)), key=lambda stage: peaks[stage].value)
    need = f"stage {stage} needs about {size(peaks[stage].value)}"
    if plan.device_bytes:
        need += f" of {size(plan.device_bytes)}"
    return {
        Fit.YES: f"It fits: {need}.",
        Fit.MAYBE: f"It may not fit: {need}, which leaves too little room to be sure.",
        Fit.NO: f"It does not fit: {need}.",
        Fit.UNKNOWN: f"Whether it fits is not known: {need}.",
    }[prediction.fit]


def warnings(plan: Plan) -> list[str]:
    """What a reader must know before acting on the answer."""
    lines = []
    if plan.faults:
        titles = "; ".join(describe(fault.evidence, fault).title for fault in plan.faults[:_MOST_FAULTS])
        lines.append(
            f"Fix this first: {titles}. It continues, and makes these estimates less sure. "
            "`mindspeed-perf report` says what to do."
        )
    if plan.recorded_batch_size < (full := plan.current.configuration.global_batch_size):
        lines.append(
            f"The global batch is still growing, from {plan.recorded_batch_size:,} now. All figures, also "
            f"those of the job as it is, are estimates for its full size of {full:,}."
        )
    if plan.is_of_an_earlier_launch:
        lines.append(
            f"This plan starts from launch {plan.launch.name}. The latest launch has other flags, "
            "so apply the changes to the flags of the earlier one."
        )
    return lines


def about_memory(plan: Plan) -> list[str]:
    if not plan.current.peak_bytes:
        return ["The run has no memory figures, as in CPU mode, so nothing says whether a change fits."]
    if not plan.device_bytes:
        return ["The run does not give the device's size, so nothing says whether a change fits."]
    return []


def recorded_job(plan: Plan) -> str:
    configuration, steps = plan.current.configuration, plan.run.steps[plan.rows]
    sizes = [f"{axis.upper()} {size}" for axis, size in plan.run.layout.parallel_sizes.items() if size > 1]
    parts = [
        counted(plan.devices(plan.current), "device"),
        ", ".join(sizes),
        f"global batch {configuration.global_batch_size:,}",
        f"steps {steps[0]} to {steps[-1]}",
    ]
    return " | ".join(filter(None, parts))


def changes(plan: Plan, candidate: Prediction) -> str:
    """What differs from the current configuration."""
    old, new = plan.current.configuration, candidate.configuration
    parts = [*_sizes(old, new), *_layers(old, new), *_memory_options(old, new), *_overlaps(old, new)]
    if plan.devices(candidate) != plan.devices(plan.current):
        parts.insert(0, f"devices {plan.devices(plan.current)} -> {plan.devices(candidate)}")
    text = "; ".join(parts) or "The same as now"
    return text[0].upper() + text[1:]


def _sizes(old: Configuration, new: Configuration) -> Iterator[str]:
    for name, before, after in (
        ("PP", old.stages, new.stages),
        ("DP", old.dp_size, new.dp_size),
        ("chunks", old.chunks, new.chunks),
        ("micro-batch size", old.micro_batch_size, new.micro_batch_size),
        ("global batch", old.global_batch_size, new.global_batch_size),
    ):
        if before != after:
            yield f"{name} {before} -> {after}"
    if new.microbatch_group not in (None, old.microbatch_group):
        yield f"microbatches in groups of {new.microbatch_group}"


def _layers(old: Configuration, new: Configuration) -> Iterator[str]:
    before, after = old.placement.layers_by_stage, new.placement.layers_by_stage
    if before != after and (old.stages == new.stages or len(set(after)) > 1):
        yield f"layers by stage {_counts(after)}"
    elif (old.stages, old.chunks) == (new.stages, new.chunks) and old.placement != new.placement:
        yield "another split between the chunks"


def _counts(layers: tuple[int, ...]) -> str:
    """Such as "7, 8 (14 times), 6"."""
    runs = [(str(count), len(list(equal))) for count, equal in groupby(layers)]
    return ", ".join(
        f"{count} ({length} times)" if length > 4 else ", ".join([count] * length) for count, length in runs
    )


def _memory_options(old: Configuration, new: Configuration) -> Iterator[str]:
    if old.recomputation != new.recomputation:
        yield _recomputation(new.recomputation)
    if old.distributed_optimizer != new.distributed_optimizer:
        yield f"{'with' if new.distributed_optimizer else 'without'} the distributed optimizer"


def _recomputation(recomputation: Recomputation) -> str:
    return {
        RecomputeMethod.NONE: "no recomputation",
        RecomputeMethod.SELECTIVE: "selective recomputation",
        RecomputeMethod.UNIFORM: "recompute every layer",
        RecomputeMethod.BLOCK: f"recompute {counted(recomputation.layers, 'layer')} of each chunk",
    }[recomputation.method]


def _overlaps(old: Configuration, new: Configuration) -> Iterator[str]:
    # That of transfers comes and goes with interleaving.
    implied = {Overlap.TRANSFERS} if 1 in (old.chunks, new.chunks) else set()
    gained, lost = new.overlaps - old.overlaps - implied, old.overlaps - new.overlaps - implied
    for verb, overlaps in (("overlap", gained), ("no overlap of", lost)):
        if overlaps:
            yield f"{verb} {' and '.join(name for each, name in _OVERLAPS.items() if each in overlaps)}"


def consequences(candidate: Prediction) -> str:
    effects = candidate.consequences
    first = "Convert the checkpoint first." if effects.convert_checkpoint else ""
    last = _OTHER_LENGTH if effects.changes_length else ""
    return " ".join(filter(None, (first, _NUMBERS[effects.changes_numbers], last)))
