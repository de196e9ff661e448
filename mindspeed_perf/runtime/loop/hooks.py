"""The hooks in Megatron's loop that several features share."""

from __future__ import annotations

import functools
from typing import Any, Callable

from mindspeed_perf.runtime.feature import Feature
from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.runtime.hooks import HookSet, hooks_at
from mindspeed_perf.runtime.loop.steps import Steps
from mindspeed_perf.runtime.loop.timer_lookup import TimerLookup
from mindspeed_perf.runtime.signals import Signals
from mindspeed_perf.stacks import hook_targets as targets
from mindspeed_perf.stacks import timer_names

Function = Callable[..., Any]


def hook_loop(
    signals: Signals,
    features: list[Feature],
    hooks: HookSet,
    upkeep: Guard,
    at_rare_lookup: Callable[[], None],
    before_step: Callable[[], None],
) -> Steps:
    """Call it after the features have connected, since it asks who listens."""
    followers = [feature for feature in features if feature.follows_steps]
    timer_users = [*followers, *(guard for guard, _ in signals.timer_found)]
    span_users = [feature for feature in features if feature.needs_every_span]
    lookup = TimerLookup(signals, upkeep, span_users, at_rare_lookup)
    steps = Steps(signals, upkeep, lookup, before_step)
    signals.timer_stopped[timer_names.LOAD_CHECKPOINT].connect(
        upkeep, lambda span: signals.job_resumed.emit()
    )
    evaluate, checkpoint = (functools.partial(steps.wrap_phase, name) for name in ("evaluate", "checkpoint"))
    set_timers = functools.partial(_wrap_set_timers, hooks, signals)
    patcher = functools.partial(_wrap_patcher, hooks)
    hooks.add(
        [
            *hooks_at(targets.TIMER_LOOKUP, timer_users, lookup.wrap),
            *hooks_at(targets.SET_TIMERS, timer_users, set_timers),
            *hooks_at(targets.TRAIN_STEP, followers, steps.wrap_train_step, late=True),
            *hooks_at(targets.EVALUATE, followers, evaluate, late=True),
            *hooks_at(targets.SAVE_CHECKPOINT, followers, checkpoint, late=True),
            # Early, since a loop on megatron.core alone may never look a timer up.
            *hooks_at(targets.SCHEDULES, followers, steps.wrap_schedule, repatched=True),
            *hooks_at(targets.FULL_ITERATION_GRAPH, followers, steps.wrap_graph, repatched=True),
            *hooks_at(targets.MINDSPEED_PATCHER, followers, patcher),
        ]
    )
    return steps


def _wrap_set_timers(hooks: HookSet, signals: Signals, original: Function) -> Function:
    @functools.wraps(original)
    def set_timers(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        hooks.install(late=True)
        signals.set_up_began.emit()
        signals.job_resumed.emit()
        return result

    return set_timers


def _wrap_patcher(hooks: HookSet, original: Function) -> Function:
    """MindSpeed's `repatch` finds its functions by identity, so it must not meet our wrappers.

    It would overwrite its own step with Megatron's, and erase the hooks that put the others back.
    """

    @functools.wraps(original)
    def change_patches(*args: Any, **kwargs: Any) -> Any:
        with hooks.stepping_aside():
            return original(*args, **kwargs)

    return change_patches
