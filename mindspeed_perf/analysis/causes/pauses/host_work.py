"""The host is busy outside the schedule, as with logging, and its device and all other ranks wait."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.causes.pauses.cost import Pauses, costly_pauses, worst_columns
from mindspeed_perf.analysis.causes.pauses.host_timers import CoveringTimer, covering_timer
from mindspeed_perf.analysis.episodes import Episode, Pattern
from mindspeed_perf.analysis.finding import Evidence, Finding, Remedy, hosts_of
from mindspeed_perf.analysis.groups import over_groups
from mindspeed_perf.analysis.host_time import between_steps_ms, host_work_ms
from mindspeed_perf.analysis.numbers import dense_ids, largest, mean, median, percentile, smallest
from mindspeed_perf.analysis.recorded_step import HOST_STALL
from mindspeed_perf.analysis.simulation.step_graph import GAP, StepGraph
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.stacks import slow_defaults
from mindspeed_perf.stacks.slow_defaults import HostSetting

# Every loop takes some time between its spans, and in CPU mode no backlog hides the schedule's own Python.
# On all ranks and in all steps, this much is no fault: a share of the step, or so long for each span.
_NORMAL_SHARE, _NORMAL_MS_PER_SPAN = 0.05, 0.05
_NORMAL_SHARE_ON_CPU, _NORMAL_MS_PER_SPAN_ON_CPU = 0.2, 2.0
# A busy machine keeps a process waiting for a core about this long.
_LEAST_MS_ON_CPU = 40.0


@dataclass(frozen=True)
class HostWork(Evidence):
    cause = "host_work"
    #: In a step that has it, on the rank that takes longest.
    work_ms: float
    #: Most of it comes after `train_step` has returned.
    between_steps: bool
    on_all_ranks: bool
    single_rank: bool
    timer: CoveringTimer | None
    #: A loader that no hook sees would look the same.
    may_be_loader: bool
    #: The launch's own settings that can explain it.
    settings: list[HostSetting]

    @property
    def reaches_next_step(self) -> bool:
        return not self.on_all_ranks


def find(context: Context) -> list[Finding[HostWork]]:
    work_ms = host_work_ms(context.run, context.rows)
    if np.isnan(work_ms).all():
        return []
    usual_ms = _usual_ms(context, work_ms)
    extra_ms = np.maximum(work_ms - usual_ms, 0)
    if _lacks_its_end(context) and not largest(extra_ms[-1]) > context.least_gain * context.step_ms:
        extra_ms[-1] = np.nan

    def fix(graph: StepGraph) -> tuple[Array, Array]:
        gaps = np.flatnonzero(graph.kind == GAP)
        gap_ms = graph.baseline.take(gaps, axis=0)
        for kind, paused_ms in graph.pauses.items():
            if kind is not HOST_STALL:
                gap_ms -= paused_ms.take(gaps, axis=0)
        column = graph.column[gaps]
        total_ms = over_groups(np.add, dense_ids(column), gap_ms)
        kept = np.minimum(usual_ms[column, None].astype(np.float32) / np.maximum(total_ms, 1e-6), 1)
        return gaps, gap_ms * (1 - kept)

    least_ms = _LEAST_MS_ON_CPU if context.on_cpu else 0.0
    return [_finding(context, each) for each in costly_pauses(context, HOST_STALL, extra_ms, fix, least_ms)]


def _usual_ms(context: Context, work_ms: Array) -> Array:
    """By column: the host time that a healthy step has too."""
    # The quietest steps show it. The last step may lack its end.
    quiet_ms = np.nan_to_num(percentile(work_ms[:-1] if len(work_ms) > 1 else work_ms, axis=0, q=10))
    has_optimizer = (context.figure("optimizer_ms") > 0).any()
    if not has_optimizer:  # It runs between the spans, so only a change can be told from it.
        return np.asarray(quiet_ms + context.least_gain * context.step_ms)
    share, per_span_ms = _NORMAL_SHARE, _NORMAL_MS_PER_SPAN
    if context.on_cpu:
        share, per_span_ms = _NORMAL_SHARE_ON_CPU, _NORMAL_MS_PER_SPAN_ON_CPU
    own_code_ms = per_span_ms * np.nan_to_num(largest(context.figure("span_count")[-1]))
    shared_ms = float(smallest(quiet_ms[np.isfinite(work_ms).any(axis=0)]))
    if shared_ms > max(share * median(context.step_times_ms), own_code_ms):
        shared_ms = own_code_ms / 4
    elif shared_ms > context.least_gain * context.step_ms:
        # What the user has put a name to is not the loop's own.
        timer = covering_timer(context, context.rows, np.full(len(quiet_ms), shared_ms))
        shared_ms = max(0.0, shared_ms - (timer.ms if timer else 0.0))
    return np.asarray(np.minimum(quiet_ms, shared_ms + own_code_ms / 8))


def _lacks_its_end(context: Context) -> bool:
    """A launch's last step ends with `train_step`, so it cannot show that the work after it has stopped."""
    run, row = context.run, context.rows[-1]
    return bool(run.steps[row] == run.launches[run.launch_of[row]].steps[-1])


def _finding(context: Context, pauses: Pauses) -> Finding[HostWork]:
    rows, by_step_ms = pauses.episode.rows[pauses.current], pauses.by_rank_ms[pauses.current]
    rows = rows[np.isfinite(by_step_ms).any(axis=1)]
    by_rank_ms = np.nan_to_num(mean(by_step_ms, axis=0))
    is_between = mean(between_steps_ms(context.run, rows), axis=0) >= by_rank_ms / 2
    columns, everyone = worst_columns(by_rank_ms), len(by_rank_ms)
    timer = covering_timer(context, rows, by_rank_ms)
    if len(columns) == everyone:
        # The ranks that wait may do so in a barrier that has no span, as Megatron's log has one.
        if timer is not None:
            columns = timer.columns
        elif 0 < is_between.sum() < everyone:
            columns = np.flatnonzero(is_between if is_between.mean() <= 0.5 else ~is_between)
    places, on_all_ranks = context.places(columns), len(columns) == everyone
    work_ms, between_steps = float(mean(largest(by_step_ms, axis=1))), bool(is_between[columns].mean() > 0.5)
    settings = [] if timer else _settings(context, pauses.episode, work_ms, between_steps, on_all_ranks)
    evidence = HostWork(
        work_ms,
        between_steps,
        on_all_ranks,
        everyone == 1,
        timer,
        may_be_loader=bool(np.isnan(context.run.table["data_ms"][rows][:, columns]).all()),
        settings=settings,
    )
    remedy = Remedy(slow_defaults.flags_of(settings), hosts_to_check=() if on_all_ranks else hosts_of(places))
    return pauses.finding(evidence, places, remedy)


def _settings(
    context: Context, episode: Episode, work_ms: float, between_steps: bool, on_all_ranks: bool
) -> list[HostSetting]:
    """The launch's settings that do work at those steps and in that place."""
    if episode.period and between_steps:
        is_on_multiples = (context.run.steps[episode.rows] % episode.period == 0).mean() > 0.5
        return slow_defaults.settings_with_period(context.options, episode.period) if is_on_multiples else []
    if on_all_ranks and episode.pattern is Pattern.THROUGHOUT:
        return slow_defaults.settings_in_every_step(context.options, between_steps, work_ms)
    return []
