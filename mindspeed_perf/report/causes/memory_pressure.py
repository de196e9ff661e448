"""`memory_pressure` in words."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.analysis.causes.memory.pressure import MUCH_UNUSED, MemoryPressure, Shortage, Usage
from mindspeed_perf.analysis.finding import Finding, Remedy
from mindspeed_perf.analysis.numbers import int_or_none
from mindspeed_perf.report.causes.description import Description, describe, flags_sentence, peak_sentence, who
from mindspeed_perf.report.plural import plural
from mindspeed_perf.report.wording import size
from mindspeed_perf.stacks import launch_options as flags

_TITLES = {Shortage.FRAGMENTED: "Fragmented memory", Shortage.OUTSIDE: "Less memory than the device has"}
_FREE_MEMORY = (
    f"Free memory there: recompute more, lower {flags.MICRO_BATCH_FLAG} or give the stage fewer layers."
)
_LOOK_OUTSIDE = (
    "Look for another process on that device with nvidia-smi or npu-smi. If there is none, the memory went "
    "to communication buffers or another library."
)
_WITHOUT_THE_SETTING = (
    "Keep the shapes of tensors the same from step to step, as by padding, and look for tensors that "
    "outlive their step."
)


@describe.register(MemoryPressure)
def _memory_pressure(memory: MemoryPressure, finding: Finding[Any]) -> Description:
    stages, usage = sorted({place.stage for place in finding.places}), memory.usage
    sentences = [] if memory.death is None else [_death(memory, finding)]
    if facts := _facts(memory):
        sentences.append(f"On {plural('stage', len(stages))} {', '.join(map(str, stages))}, {facts}.")
    if memory.shortage is Shortage.FRAGMENTED:
        sentences.append(
            f"The allocator holds {size(usage.reserved_bytes - usage.allocated_bytes)} that no tensor uses, "
            "in pieces too small for what is asked. That is fragmentation: the tensors would fit."
        )
    elif memory.shortage is Shortage.OUTSIDE and usage.requested_bytes > 0:
        sentences.append("That would fit, so something outside the allocator holds the rest.")
    elif memory.shortage is Shortage.OUTSIDE:
        sentences.append("Either something outside the allocator holds the rest, or a request is very large.")
    figures = {
        "alloc_retries": memory.alloc_retries,
        "filled_fraction": round(memory.filled_fraction, 4),
        "stages": stages,
        "shortage": memory.shortage and memory.shortage.value,
        "allocated_bytes": int_or_none(usage.allocated_bytes),
        "reserved_bytes": int_or_none(usage.reserved_bytes),
        "requested_bytes": int_or_none(usage.requested_bytes),
        "out_of_memory_step": memory.death and memory.death.step,
    }
    title = _TITLES.get(
        memory.shortage or Shortage.FULL, "Full device" if memory.death else "Memory pressure"
    )
    where = "" if finding.stage is None else f": stage {finding.stage}"
    return Description(title + where, " ".join(sentences), _advice(memory, finding), figures)


def _death(memory: MemoryPressure, finding: Finding[Any]) -> str:
    assert memory.death is not None
    usage, step = memory.usage, memory.death.step
    place = [place for place in finding.places if place.rank == memory.death.rank]
    asked = f" when it asked for {size(usage.requested_bytes)} more" if usage.requested_bytes > 0 else ""
    return (
        f"In {'its set-up' if step is None else f'step {step}'}, {who(place)} ran out of memory{asked}: "
        f"tensors held {size(usage.allocated_bytes)}, and the allocator had reserved "
        f"{size(usage.reserved_bytes)}{_of_total(usage)}."
    )


def _of_total(usage: Usage) -> str:
    return f" of the device's {size(usage.total_bytes)}" if usage.total_bytes > 0 else ""


def _facts(memory: MemoryPressure) -> str:
    facts, usage = [], memory.usage
    if memory.cleaning_ms is not None:
        facts.append(f"cleaning takes up to {memory.cleaning_ms:,.1f} ms a step")
    if memory.retries_recur:
        facts.append(f"the allocator flushed its cache and retried {memory.alloc_retries} times")
    if memory.death is None and usage.allocated_bytes / usage.total_bytes > 0:
        facts.append(
            f"tensors fill {usage.allocated_bytes / usage.total_bytes:.0%} of the device at their peak"
        )
    return " and ".join(facts)


def _advice(memory: MemoryPressure, finding: Finding[Any]) -> str:
    setting = "=".join(finding.remedy.setting or ())
    if memory.shortage is None:
        return f"The job is not short of memory, so set {setting}, or auto on a large device."
    if memory.shortage is Shortage.OUTSIDE:
        return _LOOK_OUTSIDE
    if memory.shortage is Shortage.FRAGMENTED:
        return _against_fragmentation(memory, setting)
    free = _to_free_memory(finding.remedy, cleans=memory.cleaning_ms is not None)
    if setting and memory.usage.unused_fraction >= MUCH_UNUSED:
        return f"{free} Much is also lost to fragmentation. {_against_fragmentation(memory, setting)}"
    return free


def _to_free_memory(remedy: Remedy, cleans: bool) -> str:
    if remedy.prediction is None:
        return _FREE_MEMORY
    gain = remedy.prediction.gain.value
    cost = (
        f"about {abs(gain):.0%} {'less' if gain > 0 else 'more'} time"
        if abs(gain) >= 0.005
        else "as long as now"
    )
    apart = ", not counting the cleaning that it saves" if cleans else ""
    return f"{flags_sentence(remedy)}{peak_sentence(remedy)} A step then takes {cost}{apart}."


def _against_fragmentation(memory: MemoryPressure, setting: str) -> str:
    allocator = memory.allocator
    if allocator.is_on:
        return f"Expandable segments are already on. {_WITHOUT_THE_SETTING}"
    if allocator.ruled_out_by:
        flag = flags.flag_of(allocator.ruled_out_by)
        return f"The allocator's expandable segments cannot be used with {flag}. {_WITHOUT_THE_SETTING}"
    advice = f"Set {setting}" + ("." if memory.knows_allocator else ", if the job does not have it yet.")
    if allocator.also_needs:
        advice += f" With CUDA graphs, also set {'='.join(allocator.also_needs)}."
    return advice
