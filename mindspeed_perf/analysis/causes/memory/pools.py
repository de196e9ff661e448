"""The two memories that a rank uses: its device's, and its host's, which it shares with other ranks."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.groups import by_group
from mindspeed_perf.analysis.growth import without_gaps
from mindspeed_perf.analysis.job_facts import rank_attribute
from mindspeed_perf.analysis.numbers import largest, smallest
from mindspeed_perf.analysis.sources.rank_log import Array

_LEAST_OF_DEVICE, _MUCH_OF_DEVICE = 0.005, 0.05
# A process's resident memory moves by itself, and settles later than its tensors do.
_LEAST_OF_PROCESS, _MUCH_OF_PROCESS = 0.03, 0.2
_LEAST_HOST_BYTES, _MUCH_HOST_BYTES = 64 * 2**20, 256 * 2**20
_FEWEST_DEVICE_STEPS, _FEWEST_HOST_STEPS = 10, 16


@dataclass(frozen=True)
class Pool:
    on_host: bool
    #: By row of the table and column: what is held between steps, and what has to fit.
    used_bytes: Array
    peak_bytes: Array
    #: By column: the device or the host, as a number from 0, and its size, which may be NaN.
    owner: Array
    limit_bytes: Array
    #: By column: the smallest change that counts, and one that is large whatever the room.
    least_bytes: Array
    much_bytes: Array
    #: Growth over fewer may be warm-up.
    fewest_steps: int

    def steps_left(self, row: int, bytes_per_step: Array) -> tuple[float, float]:
        """Until the first device or host is full, and its size. Both are NaN if that is not known."""
        peak_bytes = np.nan_to_num(without_gaps(self.peak_bytes[: row + 1])[-1])
        limit_bytes = by_group(np.fmin, self.owner, self.limit_bytes)
        room_bytes = limit_bytes - np.bincount(self.owner, peak_bytes)
        rate = np.bincount(self.owner, bytes_per_step)
        steps = np.where(rate > 0, np.maximum(room_bytes / rate, 1), math.nan)
        if np.isnan(steps).all():
            return math.nan, math.nan
        first = np.nanargmin(steps)
        return float(steps[first]), float(limit_bytes[first])


def pools(context: Context) -> list[Pool]:
    """Those that the run has figures for."""
    return [pool for pool in (_device(context), _host(context)) if np.isfinite(pool.used_bytes).any()]


def device_bytes(context: Context) -> Array:
    return np.array([place.total_bytes or math.nan for place in context.run.ranks])


def _device(context: Context) -> Pool:
    used_bytes, total_bytes = context.run.table["allocated_bytes"], device_bytes(context)
    peak_bytes = np.fmax(context.run.table["peak_allocated_bytes"], used_bytes)
    scale_bytes = np.where(np.isnan(total_bytes), largest(peak_bytes, axis=0), total_bytes)
    return Pool(
        on_host=False,
        used_bytes=used_bytes,
        peak_bytes=peak_bytes,
        owner=np.arange(len(total_bytes)),
        limit_bytes=total_bytes,
        least_bytes=np.maximum(_LEAST_OF_DEVICE * scale_bytes, 1),
        much_bytes=_MUCH_OF_DEVICE * scale_bytes,
        fewest_steps=_FEWEST_DEVICE_STEPS,
    )


def _host(context: Context) -> Pool:
    run = context.run
    used_bytes, logs = run.table["host_rss_bytes"], run.latest_launch(context.rows).logs
    limits = [
        logs[place.rank].header.host_memory_bytes if place.rank in logs else None for place in run.ranks
    ]
    settled_bytes = smallest(used_bytes[context.rows], axis=0)
    return Pool(
        on_host=True,
        used_bytes=used_bytes,
        peak_bytes=used_bytes,
        owner=np.unique(rank_attribute(run, "node"), return_inverse=True)[1],
        limit_bytes=np.array([limit or math.nan for limit in limits]),
        least_bytes=np.fmax(_LEAST_OF_PROCESS * settled_bytes, _LEAST_HOST_BYTES),
        much_bytes=np.fmax(_MUCH_OF_PROCESS * settled_bytes, _MUCH_HOST_BYTES),
        fewest_steps=_FEWEST_HOST_STEPS,
    )
