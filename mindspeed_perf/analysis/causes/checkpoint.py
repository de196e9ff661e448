"""Saves that hold up training. Each has a line of its own, so none is missed where the steps are a sample."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mindspeed_perf.analysis.causes.context import Context
from mindspeed_perf.analysis.episodes import Episode, Pattern
from mindspeed_perf.analysis.finding import Evidence, Finding, Remedy
from mindspeed_perf.analysis.numbers import mean
from mindspeed_perf.analysis.sources.job_steps import surviving_steps
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.stacks.checkpoint_flags import Saving, rarer_saves, saving_of
from mindspeed_perf.stacks.launch_options import FlagChange

# Every job must save, so a few percent are no fault.
_LEAST_SHARE, _ADVISED_SHARE = 0.05, 0.02


@dataclass(frozen=True)
class Checkpoint(Evidence):
    cause = "checkpoint"
    is_inside_steps = False
    saves: int
    save_ms: float
    #: The steps from one save to the next, and their time.
    interval: int
    interval_ms: float
    saving: Saving
    advised_interval: int
    rarer: FlagChange


def find(context: Context) -> list[Finding[Checkpoint]]:
    steps, save_ms, is_final = _saves(context)
    if is_final.all():
        return []
    first_step, last_step = context.run.steps[context.rows[[0, -1]]].tolist()
    interval = _interval(context, steps[~is_final])
    least_share = max(_LEAST_SHARE, context.least_gain)
    costly = np.flatnonzero(save_ms >= least_share * (save_ms + interval * context.step_ms))
    # One slow save among several, as the first often is, is no pattern.
    if np.count_nonzero(~is_final[costly]) < min(2, int((~is_final).sum())):
        return []
    first, last = int(costly[0]), int(costly[-1])
    # Cheap saves since, or none where one was due.
    continues = last_step - steps[last] <= 1.5 * max(interval, np.diff(steps[costly]).max(initial=0))
    is_from_the_start = first == 0 and steps[0] - first_step < interval
    begin = first_step if is_from_the_start else int(steps[first])
    end = last_step if continues else int(steps[last])
    between = _rows_between(context, begin, end)
    count = max(end - begin + 1, interval)
    step_ms = float(mean(context.step_times_ms[context.positions(between)]))
    lost_ms = float(save_ms[first : None if continues else last + 1].sum())
    gain = lost_ms / (lost_ms + count * step_ms)
    if not gain >= least_share:
        return []

    usual_ms = float(np.mean(save_ms[costly]))
    factor = max(2, math.ceil(usual_ms * (1 / _ADVISED_SHARE - 1) / (interval * step_ms)))
    advised = interval * _round_up(factor)
    saving, rarer = saving_of(context.options), rarer_saves(context.options, interval, advised)
    evidence = Checkpoint(len(costly), usual_ms, interval, interval * step_ms, saving, advised, rarer)
    is_regular = bool((np.diff(steps[costly][~is_final[costly]]) == interval).all())
    pattern = Pattern.PERIODIC if is_regular else Pattern.BURSTS
    episode = Episode(
        between,
        between,
        begin,
        None if continues else end,
        Pattern.THROUGHOUT if is_from_the_start else pattern,
        step_share=len(costly) / count,
        period=interval if is_regular else None,
    )
    remedy = Remedy(flags=saving.asynchronous_flags if saving.asynchronous_flags.add else rarer)
    return [Finding(evidence, (), episode, gain, remedy, gain, latest_gain=gain)]


def _saves(context: Context) -> tuple[Array, Array, Array]:
    """Among the analysed steps: each save's step and time, and whether its launch ended with it."""
    run, saves = context.run, []
    first_step, last_step = run.steps[context.rows[[0, -1]]]
    surviving = surviving_steps(run.launches)
    for index in np.unique(run.launch_of[context.rows]).tolist():
        launch = run.launches[index]
        if not len(surviving[index]):
            continue
        by_step: dict[int, float] = {}
        for event in launch.typical_log.events:
            if event.type == "checkpoint" and event.step is not None and (event.elapsed_ms or 0.0) > 0:
                by_step[event.step] = by_step.get(event.step, 0.0) + (event.elapsed_ms or 0.0)
        saves += [
            (step, ms, step == launch.steps[-1])
            for step, ms in sorted(by_step.items())
            if first_step <= step <= min(last_step, surviving[index][-1])
        ]
    steps, save_ms, is_final = np.array(saves).reshape(-1, 3).T
    return steps.astype(int), save_ms, is_final > 0


def _interval(context: Context, steps: Array) -> int:
    if len(steps) > 1:
        return max(1, int(np.median(np.diff(steps))))
    run = context.run
    since_the_start = int(steps[0] - run.launches[run.launch_of[context.rows[0]]].steps[0] + 1)
    return context.options.save_interval or since_the_start


def _rows_between(context: Context, first_step: int, last_step: int) -> Array:
    """In a sample that holds none of those steps, the next row stands for them."""
    steps = context.run.steps[context.rows]
    first = int(np.searchsorted(steps, first_step))
    return context.rows[first : max(first + 1, int(np.searchsorted(steps, last_step, side="right")))]


def _round_up(factor: int) -> int:
    """To 2, 5, 10, 20 and so on."""
    power = 10 ** int(math.log10(factor))
    return int(next(power * each for each in (1, 2, 5, 10) if power * each >= factor))
