"""`memory_pressure` in words."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.analysis.causes.memory_pressure import MemoryPressure
from mindspeed_perf.analysis.finding import Finding
from mindspeed_perf.report.causes.description import Description, describe
from mindspeed_perf.report.plural import plural
from mindspeed_perf.stacks import launch_options as flags


@describe.register(MemoryPressure)
def _memory_pressure(memory: MemoryPressure, finding: Finding[Any]) -> Description:
    facts = []
    if memory.cleaning_ms is not None:
        facts.append(f"cleaning takes up to {memory.cleaning_ms:,.1f} ms a step")
    if memory.retries_recur:
        facts.append(f"the allocator flushed its cache and retried {memory.alloc_retries} times")
    if memory.filled_fraction_there > 0:
        facts.append(f"tensors fill {memory.filled_fraction_there:.0%} of the device at their peak")
    stages = sorted({place.stage for place in finding.places})
    evidence = f"On {plural('stage', len(stages))} {', '.join(map(str, stages))}, {' and '.join(facts)}."
    if finding.remedy.setting:
        setting = "=".join(finding.remedy.setting)
        advice = f"The job is not short of memory, so set {setting}, or auto on a large device."
    else:
        advice = (
            f"Free memory there: recompute more, lower {flags.MICRO_BATCH_FLAG} or give the stage fewer "
            "layers. If much is reserved but not allocated, set expandable_segments:True in the "
            "allocator's settings."
        )
    figures = {
        "alloc_retries": memory.alloc_retries,
        "filled_fraction": round(memory.filled_fraction, 4),
        "stages": stages,
    }
    where = "" if finding.stage is None else f": stage {finding.stage}"
    return Description(f"Memory pressure{where}", evidence, advice, figures)
