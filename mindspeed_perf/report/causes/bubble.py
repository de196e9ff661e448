"""`bubble` in words."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.analysis.causes.bubble import Bubble, Change
from mindspeed_perf.analysis.finding import Finding
from mindspeed_perf.report.causes.description import Description, describe


@describe.register(Bubble)
def _bubble(bubble: Bubble, finding: Finding[Any]) -> Description:
    advised, schedule = bubble.advised, bubble.advised.schedule
    evidence = (
        f"By the formula, {schedule.stages} stages with {bubble.microbatches} microbatches are idle for "
        f"{bubble.bubble_fraction:.1%} of the schedule, "
        f"and for {advised.bubble_fraction:.1%} after the change."
    )
    how = f" with {' '.join(advised.flags.add)}" if advised.flags.add else ""
    if advised.change is Change.MORE_CHUNKS:
        convert = ", and convert the checkpoint" if finding.remedy.convert_checkpoint else ""
        advice = (
            f"Interleave {schedule.chunks} chunks{how}{convert}. It adds transfers and needs more memory."
        )
    elif advised.change is Change.SMALLER_MICROBATCHES:
        advice = f"Run {advised.microbatches} microbatches{how}. Smaller ones may compute less efficiently."
    else:
        advice = f"Run {advised.microbatches} microbatches a step{how}, if training allows; "
        advice += "the gain is per sample."
    figures = {
        "bubble_fraction": round(bubble.bubble_fraction, 4),
        "microbatches": advised.microbatches,
        "chunks": schedule.chunks,
    }
    return Description("Pipeline bubble (by design)", evidence, advice, figures)
