"""Where all of a job's accelerator time went. docs/time.md defines the parts."""

from __future__ import annotations

import math

from mindspeed_perf.analysis.accounting.job_time import JobTime
from mindspeed_perf.analysis.accounting.parts import Part, Parts
from mindspeed_perf.analysis.numbers import ratio


def time_fractions(job: JobTime, step_ms: Parts) -> Parts | None:
    """They sum to 1. `step_ms` splits the steps that were looked into, and stands for the others."""
    if not job.total_s > 0:
        return None
    looked_into_ms = sum(ms or 0.0 for ms in step_ms.values())
    # If the other steps were slower, the difference is unexplained.
    explained_s = min(job.steps_s, job.device_steps * looked_into_ms / 1e3)
    scale = ratio(explained_s, looked_into_ms)
    seconds = {
        **{part: None if ms is None or math.isnan(scale) else ms * scale for part, ms in step_ms.items()},
        **job.outside_steps_s,
    }
    accounted_s = sum(part_s or 0.0 for part, part_s in seconds.items() if part is not Part.UNEXPLAINED)
    seconds[Part.UNEXPLAINED] = max(0.0, job.total_s - accounted_s)
    fractions: Parts = dict.fromkeys(Part)
    for part, part_s in seconds.items():
        if part_s is not None:
            fractions[part] = part_s / job.total_s
    return fractions
