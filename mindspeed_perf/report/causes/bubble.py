"""`bubble` in words."""

from __future__ import annotations

import shlex
from typing import Any

from mindspeed_perf.analysis.causes.bubble import Bubble
from mindspeed_perf.analysis.finding import Finding
from mindspeed_perf.analysis.simulation.schedules import Interleaved
from mindspeed_perf.report.causes.description import Description, describe, flags_sentence, peak_sentence


@describe.register(Bubble)
def _bubble(bubble: Bubble, finding: Finding[Any]) -> Description:
    schedule, remedy = bubble.schedule, finding.remedy
    chunks, microbatches = bubble.advised_chunks, bubble.advised_microbatches
    now = schedule.bubble_fraction(bubble.microbatches)
    advised = Interleaved(schedule.stages, chunks) if chunks > schedule.chunks else schedule
    after = advised.bubble_fraction(microbatches)
    evidence = (
        f"By the formula, {schedule.stages} stages with {bubble.microbatches} microbatches are idle for "
        f"{now:.1%} of the schedule" + (f", and for {after:.1%} after the change." if after < now else ".")
    )
    if chunks > schedule.chunks:
        advice = f"Interleave {chunks} chunks. {flags_sentence(remedy)}{peak_sentence(remedy)}"
    elif bubble.grows_by_itself:
        advice = (
            f"Nothing needs to change: the batch grows by itself, to {microbatches} microbatches a step. "
            "`mindspeed-perf plan` plans for that size."
        )
    elif microbatches > bubble.microbatches:
        how = f" with {shlex.join(remedy.flags.add)}" if remedy.flags.add else ""
        how += f" and without {' and '.join(remedy.flags.remove)}" if remedy.flags.remove else ""
        advice = f"Run {microbatches} microbatches a step{how}, if training allows; the gain is per sample."
    else:
        advice = (
            "More microbatches may not fit in memory. `mindspeed-perf plan` tries them with recomputation."
        )
    figures = {"bubble_fraction": round(now, 4), "microbatches": microbatches, "chunks": chunks}
    return Description("Pipeline bubble (by design)", evidence, advice, figures)
