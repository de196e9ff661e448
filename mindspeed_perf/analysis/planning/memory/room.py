"""How much allocated memory a stage can hold, beside what the allocator and others take."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mindspeed_perf.analysis.planning.memory.calibration import recorded_stages
from mindspeed_perf.analysis.planning.memory.observed import Observed
from mindspeed_perf.analysis.planning.memory.peaks import JITTER, Peak
from mindspeed_perf.analysis.planning.recorded_job import RecordedJob
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.stacks.configuration.choices import Configuration

# Reserved over allocated memory: the 90th percentile of the ranks that SimuMax has published.
_RESERVED_SHARE = 0.07
# Shares of the device, which the context and the communicators take: at least, and what we leave for them.
_LEAST_OUTSIDE, _OUTSIDE = 0.01, 0.04
# Of the level at which the job ran out.
_SAFE_AFTER_DEATH = 0.93
# For a tensor above the first size, the caching allocator reserves at least the second.
_SMALL_TENSOR_BYTES, _SEGMENT_BYTES = 2**20, 20 * 2**20


class Room:
    def __init__(self, job: RecordedJob, observed: Observed, now: Peak, failed: list[Peak]) -> None:
        """`failed` is what the model gives for other configurations that ran out of memory."""
        self._recorded, self._observed, self._now = job.configuration, observed, now
        # On a device of unknown size, there is room for what the fullest stage holds now.
        self._usable_bytes = (1 - _OUTSIDE) * observed.device if observed.device > 0 else now.value.max()
        steps_left = (job.options.planned_steps or 0) - observed.last_step
        # Without a known end, a leak fills any device.
        leaks = observed.leak_per_step * steps_left if steps_left > 0 else self._usable_bytes
        self._leak_bytes = np.where(np.isnan(observed.leak_per_step), 0, leaks)
        self._most_bytes = _SAFE_AFTER_DEATH * np.fmin.reduce(observed.failed_at, initial=np.inf)
        for peak in failed:  # The model may have been wrong about it, and so about all that need as much.
            self._most_bytes = min(
                self._most_bytes, max(_SAFE_AFTER_DEATH * peak.value.max(), now.high.max())
            )
        # What a rank that ran out had reserved says only how large the device is.
        self._unused_bytes = np.nan_to_num(observed.unused) * np.isnan(observed.failed_at)

    def excess_bytes(self, configuration: Configuration, peak: Peak, layers: Array) -> Array:
        """For each row of `layers`, by stage: how far the high end lies above what surely fits."""
        observed, recorded = self._observed, self._recorded
        recorded_stage = recorded_stages(recorded.stages, configuration.stages)
        has_same_stages = configuration.stages == recorded.stages
        high = peak.high + (self._leak_bytes if has_same_stages else self._leak_bytes.max())
        segment = _SEGMENT_BYTES * (
            peak.largest > np.maximum(self._now.largest[:, recorded_stage] + 1, _SMALL_TENSOR_BYTES)
        )
        unused = self._unused_bytes[recorded_stage] * np.maximum(
            high / np.maximum(self._now.value[:, recorded_stage], 1), 1
        )
        reserved = high + np.maximum(np.maximum(unused, segment), _RESERVED_SHARE * high)
        excess = np.maximum(reserved - self._usable_bytes, high - self._most_bytes)
        # What a stage has held, it can hold again, if no new communicators take their part.
        is_proven = has_same_stages and configuration.dp_size == recorded.dp_size and not observed.has_died
        if not is_proven:
            return np.asarray(excess)
        held = np.ceil((1 + JITTER) * observed.peak)
        beyond_held = np.fmin(excess, high + np.maximum(segment - self._unused_bytes, 0) - held)
        if not observed.is_short:
            return np.asarray(beyond_held)
        # A nearly full job has proven only the very configuration that it runs.
        if (
            configuration.chunks != recorded.chunks
            or replace(configuration, placement=recorded.placement) != recorded
        ):
            return np.asarray(excess)
        is_recorded = (layers == recorded.placement.layers).all(axis=1)
        return np.asarray(np.where(is_recorded[:, None], beyond_held, excess))

    def is_too_much(self, configuration: Configuration, peak: Peak) -> bool:
        """Whether it exceeds the device even halfway between its low end and its estimate."""
        observed, least = self._observed, (peak.low + peak.value) / 2
        if (
            configuration.stages == self._recorded.stages
            and (least >= observed.failed_at * (1 - JITTER)).any()
        ):
            return True
        return bool(least.max() > (1 - _LEAST_OUTSIDE) * observed.device)
