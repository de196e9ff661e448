"""Steps that became quicker though no finding ended. That is no fault, but it explains the chart."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.coincidences import Occasion, coinciding
from mindspeed_perf.analysis.finding import Evidence, Finding
from mindspeed_perf.analysis.levels import stretches
from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.numbers import median


@dataclass(frozen=True)
class SpeedUp(Note):
    step: int
    before_ms: float
    after_ms: float
    coincides_with: tuple[Occasion, ...]


def largest_speed_up(context: Context, findings: Sequence[Finding[Evidence]], least: float) -> SpeedUp | None:
    if not all(finding.continues and finding.episode.is_lasting for finding in findings):
        return None
    parts = stretches(np.log(context.step_times_ms), least)
    levels_ms = np.array([median(context.step_times_ms[part]) for part in parts])
    drops = 1 - levels_ms[1:] / levels_ms[:-1]
    if not drops.max(initial=0) >= least:
        return None
    index = int(np.argmax(drops))
    step = int(context.run.steps[context.rows[parts[index + 1][0]]])
    return SpeedUp(
        step, float(levels_ms[index]), float(levels_ms[index + 1]), coinciding(context.run, [step])
    )
