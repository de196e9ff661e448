"""Memory cleaning: maps the points of Megatron's loop to the policy's boundaries and phase changes."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.runtime import device
from mindspeed_perf.runtime.feature import Feature, FeatureHost
from mindspeed_perf.runtime.features.cleaning import cache, policy
from mindspeed_perf.runtime.guard import SKIPPED
from mindspeed_perf.runtime.signals import Signals
from mindspeed_perf.stacks import job_state, memory_options, timer_names
from mindspeed_perf.stacks.launch_options import flag_of

# Communicators, library handles and optimizer state come into being during these.
_FIRST_STEPS = 3


class MemoryCleaning(Feature):
    key = "memory"
    settings = (policy.CLEAN, policy.SMALL_GIB, policy.FREE_GIB, policy.CACHE_GIB, cache.VIRTUAL_VRAM_SIZE)
    follows_steps = True

    def __init__(self, session: FeatureHost) -> None:
        super().__init__(session)
        self._policy: policy.CleaningPolicy | None = None
        self._resumed()

    @classmethod
    def why_off(cls) -> str | None:
        return "MINDSPEED_PERF_CLEAN=off" if policy.CLEAN.read() == "off" else None

    def describe(self) -> str:
        return f"{self.name} ({policy.CLEAN.read()})"

    def connect(self, signals: Signals) -> None:
        signals.job_started.connect(self, self._stand_aside)
        signals.job_resumed.connect(self, self._resumed)
        for name in timer_names.WORK:
            signals.timer_stopped[name].connect(self, self._boundary)
        signals.timer_stopped[timer_names.SCHEDULE].connect(self, self._schedule_ended)
        signals.step_ended.connect(self, self._step_ended)
        signals.phase_began.connect(self, self._phase_changed)
        signals.phase_ended.connect(self, self._phase_changed)

    def _stand_aside(self) -> bool:
        chosen = [name for name in memory_options.OWN_ALLOCATOR if job_state.option(name)]
        if chosen or device.current().has_pluggable_allocator():
            flag = f" ({flag_of(chosen[0])})" if chosen else ""
            self.set(SKIPPED, f"a pluggable allocator is in use{flag}")
        return not self.active

    def _ready_policy(self) -> policy.CleaningPolicy | None:
        # Made at the first boundary, when the job has certainly chosen its device.
        if self._policy is None and not self._stand_aside():
            self._policy = policy.CleaningPolicy(device.current(), self)
            if not self._policy.cleans_everywhere:  # Then a microbatch need not pay for asking.
                for name in timer_names.WORK:
                    self.session.signals.timer_stopped[name].disconnect(self)
        return self._policy

    def _resumed(self) -> None:
        self._schedules = self._steps = 0
        self._awaited_logs = list(memory_options.LOGGING_INTERVALS)

    def _boundary(self, span: Any) -> None:
        self._offer(phase_change=False)

    def _schedule_ended(self, span: Any) -> None:
        self._schedules += 1
        self._offer(phase_change=self._schedules <= _FIRST_STEPS)

    def _step_ended(self, iteration: int, loss: Any) -> None:
        """Just before Megatron logs."""
        self._steps += 1
        first_logs = [name for name in self._awaited_logs if iteration % (job_state.option(name) or 1) == 0]
        for name in first_logs:
            self._awaited_logs.remove(name)
        if self._steps <= _FIRST_STEPS or first_logs:
            self._offer(phase_change=True, collect=self._steps == 1)

    def _phase_changed(self, phase: str) -> None:
        self._offer(phase_change=True, collect=True)

    def _offer(self, phase_change: bool, collect: bool = False) -> None:
        cleaning = self._ready_policy()
        if cleaning is None:
            return
        if phase_change:
            # A collection of our own would undo a schedule that keeps the ranks' collections together.
            scheduled = job_state.option(memory_options.MANUAL_GC) or self.session.is_on("gc")
            cleaning.at_phase_change(collect and not scheduled)
        else:
            cleaning.at_boundary()
