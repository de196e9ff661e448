"""What detail steps show inside TP, CP and EP groups. They are rare, so their age matters."""

from __future__ import annotations

from functools import cached_property
from typing import Sequence

import numpy as np

from mindspeed_perf.analysis.details import Details
from mindspeed_perf.analysis.details.work_times import measure_work_times
from mindspeed_perf.analysis.finding import Evidence
from mindspeed_perf.analysis.gains import Fix
from mindspeed_perf.analysis.groups import by_group, medians_by_group, sums
from mindspeed_perf.analysis.job_facts import (
    compute_groups,
    group_compute_ms,
    microbatch_counts,
    rank_attribute,
)
from mindspeed_perf.analysis.noise import step_noises
from mindspeed_perf.analysis.numbers import median
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable

_RECENT_STEPS, _FEWEST_RECENT_STEPS = 5, 2
_LEAST_SLOWDOWN, _LEAST_SLOWDOWN_ON_CPU = np.log(1.1), np.log(1.3)
_NOISE_MULTIPLE, _STEPS_FOR_NOISE = 4, 40


class InsideCompute(Evidence):
    """Of a cause that can lengthen forwards and backwards without being work."""

    #: By analysed step and group: the share of its compute that this cause explains.
    compute_share: Array | float = 0.0


class GroupView:
    """A step is a place in `details.rank_steps.steps`, and a group a number of `compute_groups`."""

    def __init__(self, run: StepTable, rows: Array, details: Details) -> None:
        self.details = details
        self.work = measure_work_times(run, details)
        self.on_cpu = run.header.device_kind == "cpu"
        self._run, self._group_of = run, compute_groups(run)
        self._rows = rows[run.launch_of[rows] == run.launch_of[details.rank_steps.rows[0]]]
        self._groups = int(self._group_of.max()) + 1

    def share_of_compute(self, saved_ms: Array) -> Array:
        """From a time for each group pass, to its share by step and group."""
        passes, rank_steps = self.details.passes, self.details.rank_steps
        example = by_group(np.minimum, passes.group_pass, np.arange(len(passes.rank_step)))
        # A member that starts early only waits longer.
        length_ms = by_group(np.minimum, passes.group_pass, passes.length_ms)
        measured = np.isfinite(length_ms + saved_ms)
        rank_step, weight = passes.rank_step[example][measured], passes.weight[example][measured]
        cell = rank_steps.step[rank_step] * self._groups + rank_steps.group[rank_step]
        count = len(rank_steps.steps) * self._groups
        total_saved_ms = sums(cell, saved_ms[measured] * weight, count)
        total_ms = sums(cell, length_ms[measured] * weight, count)
        return np.asarray(total_saved_ms / total_ms).reshape(-1, self._groups)

    def transfer_share(self, axes: Sequence[str]) -> Array:
        """By step and group: the share of its compute in which it stood still for those axes' transfers."""
        passes, collectives = self.details.passes, self.details.collectives
        chosen = np.logical_or.reduce([collectives.on_axis(axis) for axis in axes])
        chosen &= (collectives.in_pass >= 0) & ~collectives.on_another_stream
        transfer_ms = np.nan_to_num(np.minimum(collectives.transfer_ms, collectives.exposed_ms)[chosen])
        by_pass = sums(collectives.in_pass[chosen], transfer_ms, len(passes.rank_step))
        return self.share_of_compute(by_group(np.maximum, passes.group_pass, by_pass))

    def for_every_group(self, share: Array) -> Array:
        """A group that was not read is taken to be like the usual one of its stage."""
        stage_of = by_group(np.minimum, self._group_of, rank_attribute(self._run, "stage"))
        share = share.copy()
        for of_step in share:
            usual = medians_by_group(stage_of, of_step, stage_of.max() + 1)
            np.copyto(of_step, usual[stage_of], where=np.isnan(of_step))
        return share

    def in_rows(self, share: Array, rows: Array) -> Array:
        """From shares by detail step and group, to those of any steps. NaN stands for no measurement."""
        steps, by_row = self.details.rank_steps.steps, np.zeros((len(rows), self._groups))
        for group in np.flatnonzero((np.abs(share) > 0).any(axis=0)):
            measured = np.isfinite(share[:, group])
            by_row[:, group] = np.interp(self._run.steps[rows], steps[measured], share[measured, group])
        return by_row

    def fix(self, share: Array) -> Fix:
        """Each group's compute loses that share, which is by detail step and group."""

        def saved_ms(graph: StepGraph) -> tuple[Array, Array]:
            events, work_ms = graph.compute
            return events, work_ms * self.in_rows(share, graph.rows).T[self._group_of[graph.column[events]]]

        return saved_ms

    @cached_property
    def recent_slowdown(self) -> Array:
        """By group: the factor by which its compute has grown since the last detail step; 1 within noise."""
        _, usual_ms, now_ms, noise = self._since_last_step
        least = _LEAST_SLOWDOWN_ON_CPU if self.on_cpu else _LEAST_SLOWDOWN
        threshold = np.maximum(least, _NOISE_MULTIPLE * noise)
        return np.where(np.log(now_ms / usual_ms) >= threshold, now_ms / usual_ms, 1)

    def has_ended(self, group: int, share: float, steps_seen: int) -> bool:
        """Whether the group has since won back most of the share of its compute that a fault took."""
        then_ms, usual_ms, now_ms, noise = (values[group] for values in self._since_last_step)
        # What was seen once may have lasted for that step alone.
        before_ms = then_ms if steps_seen == 1 else usual_ms
        return bool(np.log(before_ms / now_ms) > max(-np.log(1 - share / 2), 2 * noise))

    @cached_property
    def _since_last_step(self) -> tuple[Array, Array, Array, Array]:
        """By group: a microbatch's compute in the last detail step, at that time, and now; and its noise."""
        run, row = self._run, int(self.details.rank_steps.rows[-1])

        def compute_ms(rows: Array) -> Array:
            microbatches = microbatch_counts(run, rows)
            return np.asarray(group_compute_ms(run, rows) / microbatches[:, None])

        # The hooks lengthen a detail step, and a launch's first steps are slow too.
        previous = row - 1 if run.steps[row - 1] == run.steps[row] - 1 else row
        nearby_ms = compute_ms(np.array([row, previous]))
        later = self._rows[self._rows > row][-_RECENT_STEPS:]
        now_ms = np.full(self._groups, np.nan)
        if len(later) >= _FEWEST_RECENT_STEPS:
            now_ms = median(compute_ms(later), axis=0)
        noise = step_noises(np.log(compute_ms(self._rows[-_STEPS_FOR_NOISE:])))
        return nearby_ms[0], np.fmin(*nearby_ms), now_ms, noise
