"""For the causes that look inside a TP, CP and EP group. Detail steps are rare, so their age matters."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from mindspeed_perf.analysis.details import Details
from mindspeed_perf.analysis.details.pace import measure_pace
from mindspeed_perf.analysis.groups import by_group, sums
from mindspeed_perf.analysis.job_facts import compute_groups, group_compute_ms
from mindspeed_perf.analysis.noise import step_noises
from mindspeed_perf.analysis.numbers import median
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable

_RECENT_STEPS, _FEWEST_RECENT_STEPS = 5, 2
_LEAST_RISE, _LEAST_RISE_ON_CPU = np.log(1.1), np.log(1.3)
_NOISE_MULTIPLE, _STEPS_FOR_NOISE = 4, 40


class Inside:
    """A step is a place in `details.slots.steps`, and a group a number of `compute_groups`."""

    def __init__(self, run: StepTable, rows: Array, details: Details) -> None:
        self.details = details
        self.pace = measure_pace(run, details)
        self.on_cpu = run.header.device_kind == "cpu"
        self._run, self._group_of = run, compute_groups(run)
        self._rows = rows[run.launch_of[rows] == run.launch_of[details.slots.rows[0]]]
        self._groups = int(self._group_of.max()) + 1

    def share_of_compute(self, saved_ms: Array) -> Array:
        """From a time for each set of passes that run together, to its share by step and group."""
        passes, slots = self.details.passes, self.details.slots
        example = by_group(np.minimum, passes.together, np.arange(len(passes.slot)))
        # A member that starts early only waits longer.
        length_ms = by_group(np.minimum, passes.together, passes.length_ms)
        known = np.isfinite(length_ms + saved_ms)
        slot, weight = passes.slot[example][known], passes.weight[example][known]
        cell, count = slots.step[slot] * self._groups + slots.group[slot], len(slots.steps) * self._groups
        share = sums(cell, saved_ms[known] * weight, count) / sums(cell, length_ms[known] * weight, count)
        return np.asarray(share).reshape(-1, self._groups)

    def gain(self, graph: StepGraph | None, share: Array, since_step: int = 0) -> float | None:
        """If each group's compute lost that share, by detail step and group. None without a replay."""
        since_row = int(self.details.slots.rows[since_step])
        if graph is None or graph.rows[-1] < since_row:
            return None
        steps, by_step = self.details.slots.steps, np.zeros((self._groups, len(graph.rows)))
        for group in np.flatnonzero((np.abs(share) > 0).any(axis=0)):
            known = np.isfinite(share[:, group])
            by_step[group] = np.interp(self._run.steps[graph.rows], steps[known], share[known, group])
        events, work_ms = graph.compute
        return max(
            0.0, graph.gain(events, work_ms * by_step[self._group_of[graph.column[events]]], since_row)
        )

    @cached_property
    def rise(self) -> Array:
        """By group: the factor by which its compute has grown since the last detail step; 1 within noise."""
        _, usual_ms, now_ms, noise = self._since_last_step
        least = np.maximum(_LEAST_RISE_ON_CPU if self.on_cpu else _LEAST_RISE, _NOISE_MULTIPLE * noise)
        return np.where(np.log(now_ms / usual_ms) >= least, now_ms / usual_ms, 1)

    def has_ended(self, group: int, share: float, steps_seen: int) -> bool:
        """Whether the group has since won back most of the share of its compute that a fault took."""
        then_ms, usual_ms, now_ms, noise = (values[group] for values in self._since_last_step)
        # What was seen once may have lasted for that step alone.
        before_ms = then_ms if steps_seen == 1 else usual_ms
        return bool(np.log(before_ms / now_ms) > max(-np.log(1 - share / 2), 2 * noise))

    @cached_property
    def _since_last_step(self) -> tuple[Array, Array, Array, Array]:
        """By group: a microbatch's compute in the last detail step, at that time, and now; and its noise."""
        run, row = self._run, int(self.details.slots.rows[-1])

        def compute_ms(rows: Array) -> Array:
            microbatches = np.nan_to_num(median(run.table["microbatches"][rows], axis=1), nan=1)
            return np.asarray(group_compute_ms(run, rows) / microbatches[:, None])

        # The hooks lengthen a detail step, and a launch's first steps are slow too.
        nearby_ms = compute_ms(np.array([row, row - 1 if run.steps[row - 1] == run.steps[row] - 1 else row]))
        later = self._rows[self._rows > row][-_RECENT_STEPS:]
        now_ms = np.full(self._groups, np.nan)
        if len(later) >= _FEWEST_RECENT_STEPS:
            now_ms = median(compute_ms(later), axis=0)
        noise = step_noises(np.log(compute_ms(self._rows[-_STEPS_FOR_NOISE:])))
        return nearby_ms[0], np.fmin(*nearby_ms), now_ms, noise
