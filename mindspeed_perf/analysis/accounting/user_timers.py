"""The user's own timers, by name."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.numbers import float_or_none
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable


@dataclass(frozen=True)
class UserTimer:
    """Means per step, on the rank that spends longest in it. A step in which it did not run counts as 0."""

    name: str
    rank: int
    #: How many ranks ran it.
    ranks: int
    calls: float
    host_ms: float
    device_ms: float | None


def user_timers(run: StepTable, rows: Array) -> list[UserTimer]:
    """The longest first."""
    steps = np.maximum(np.isfinite(run.table["step_ms"][rows]).sum(axis=0), 1)
    timers = []
    for name, figures in run.timers.items():
        ran = np.isfinite(figures["count"][rows])
        if not ran.any():
            continue
        calls, host_ms, device_ms = (
            np.nansum(figures[key][rows], axis=0, dtype=float) / steps
            for key in ("count", "host_ms", "device_ms")
        )
        column = int(np.argmax(np.where(ran.any(axis=0), np.maximum(host_ms, device_ms), -np.inf)))
        on_device = np.isfinite(figures["device_ms"][rows, column][ran[:, column]]).all()
        timers.append(
            UserTimer(
                name,
                run.ranks[column].rank,
                int(ran.any(axis=0).sum()),
                round(float(calls[column]), 6),
                round(float(host_ms[column]), 6),
                float_or_none(device_ms[column]) if on_device else None,
            )
        )
    return sorted(timers, key=lambda timer: -max(timer.host_ms, timer.device_ms or 0.0))
