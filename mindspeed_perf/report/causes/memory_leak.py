"""`memory_leak` in words, and the notes on memory that changed."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.analysis.causes.memory.leak import MemoryLeak, SlowGrowth
from mindspeed_perf.analysis.causes.memory.shifts import MemoryShift
from mindspeed_perf.analysis.finding import Finding
from mindspeed_perf.report.causes.description import Description, describe, who
from mindspeed_perf.report.coincidences import occasions_text
from mindspeed_perf.report.notes import note_text
from mindspeed_perf.report.wording import ranks_text, size
from mindspeed_perf.stacks.launch_options import LOADER_WORKERS_FLAG

_ON_DEVICE = (
    "Find what keeps tensors from one step to the next, such as a list of losses or outputs that are not "
    "detached, a hook or a cache. torch's memory snapshot shows where they were allocated. If only reference "
    "cycles hold them, collecting garbage more often frees them."
)
_ON_HOST = (
    "Find what the training process keeps from one step to the next, such as logged values, batches or a "
    "cache. tracemalloc or memray shows where it was allocated."
)


def _memory(on_host: bool) -> str:
    return "host" if on_host else "device"


@describe.register(MemoryLeak)
def _memory_leak(leak: MemoryLeak, finding: Finding[Any]) -> Description:
    memory, up_to = _memory(leak.on_host), "up to " if len(finding.places) > 1 else ""
    evidence = (
        f"The {memory} memory of {who(finding.places)} {'grows' if finding.continues else 'grew'} by {up_to}"
        f"{size(leak.bytes_per_step)} a step, {size(leak.grown_bytes)} in all."
    )
    if leak.out_of_memory_step is not None:
        evidence += f" The job ran out of memory in step {leak.out_of_memory_step} because of it."
    if finding.continues and (leak.full_step or 0) > 0 and not leak.has_ended_the_job:
        evidence += f" {_forecast(leak)}"
    elif finding.continues and leak.full_step is None:
        evidence += f" The run does not record the {memory}'s limit, so it cannot say when memory runs out."
    advice = _ON_HOST if leak.on_host else _ON_DEVICE
    if leak.may_be_mapped_data:
        advice += (
            f" With {LOADER_WORKERS_FLAG} 0, the pages read from mapped data files count too, and are "
            "harmless: check that RssAnon grows in /proc/PID/status."
        )
    advice += " Until it is fixed, save checkpoints and restart before memory runs out."
    figures = {
        "memory": memory,
        "bytes_per_step": round(leak.bytes_per_step),
        "grown_bytes": round(leak.grown_bytes),
        "limit_bytes": leak.limit_bytes,
        "full_step": leak.out_of_memory_step if leak.has_ended_the_job else leak.full_step,
        "out_of_memory_step": leak.out_of_memory_step,
    }
    title = f"{memory.capitalize()} memory leak: {ranks_text(finding.ranks)}"
    return Description(title, evidence, advice, figures)


def _forecast(leak: MemoryLeak) -> str:
    limit = size(leak.limit_bytes or 0)
    what = f"the ranks of one host fill its {limit}" if leak.on_host else f"a step's peak fills all {limit}"
    sentence = f"At this rate {what} near step {leak.full_step}"
    if leak.planned_steps is not None and leak.planned_steps < (leak.full_step or 0):
        sentence += f", after the job's planned end at step {leak.planned_steps}"
    return f"{sentence}."


@note_text.register
def _slow_growth(note: SlowGrowth) -> str:
    leak = note.leak
    sentence = (
        f"The {_memory(leak.on_host)} memory of {ranks_text(note.ranks)} grows slowly, by up to "
        f"{size(leak.bytes_per_step)} a step."
    )
    return sentence if leak.full_step is None else f"{sentence} {_forecast(leak)}"


@note_text.register
def _shift(note: MemoryShift) -> str:
    sentence = (
        f"In step {note.step}, the {'peak of ' if note.is_peak else ''}{_memory(note.on_host)} memory of "
        f"{ranks_text(note.ranks)} {'rose' if note.change_bytes > 0 else 'fell'} by "
        f"{'up to ' if len(note.ranks) > 1 else ''}{size(abs(note.change_bytes))}."
    )
    if note.coincides_with:
        sentence += f" That coincides with {occasions_text(note.coincides_with)}."
    return sentence
