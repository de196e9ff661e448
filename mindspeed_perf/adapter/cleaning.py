"""Maps the points of Megatron's loop to the cleaning policy's boundaries and phase changes."""

from __future__ import annotations

from typing import Any

from mindspeed_perf import device
from mindspeed_perf.adapter import job, signals
from mindspeed_perf.features import MEMORY, SKIPPED
from mindspeed_perf.memory.policy import CleaningPolicy

# Communicators, library handles and optimizer state come into being during these.
_FIRST_STEPS = 3
_STEADY_BOUNDARIES = ("forward-compute", "backward-compute", "optimizer")
_LOGGING_INTERVALS = ("log_interval", "tensorboard_log_interval")
# Each of these makes MindSpeed install an allocator of its own, which torch_npu does not report.
_OWN_ALLOCATOR_OPTIONS = (
    "smart_swap",
    "memory_fragmentation",
    "adaptive_recompute_device_swap",
    "adaptive_memory_optimization",
)


class Cleaner:
    def __init__(self) -> None:
        self._policy: CleaningPolicy | None = None
        self._resumed()

    def connect(self) -> None:
        signals.job_started.connect(MEMORY, self._stand_aside)
        signals.job_resumed.connect(MEMORY, self._resumed)
        for name in _STEADY_BOUNDARIES:
            signals.timer_stopped[name].connect(MEMORY, self._boundary)
        signals.timer_stopped["forward-backward"].connect(MEMORY, self._schedule_ended)
        signals.step_ended.connect(MEMORY, self._step_ended)
        signals.phase_began.connect(MEMORY, self._phase_changed)
        signals.phase_ended.connect(MEMORY, self._phase_changed)

    def _stand_aside(self) -> bool:
        chosen = [name for name in _OWN_ALLOCATOR_OPTIONS if job.option(name)]
        if chosen or device.current().has_pluggable_allocator():
            flag = f" (--{chosen[0].replace('_', '-')})" if chosen else ""
            MEMORY.set(SKIPPED, f"a pluggable allocator is in use{flag}")
        return not MEMORY.active

    def _ready_policy(self) -> CleaningPolicy | None:
        # Made at the first boundary, when the job has certainly chosen its device.
        if self._policy is None and not self._stand_aside():
            self._policy = CleaningPolicy(device.current(), may_collect=not job.option("manual_gc"))
            if not self._policy.cleans_everywhere:  # Then a microbatch need not pay for asking.
                for name in _STEADY_BOUNDARIES:
                    signals.timer_stopped[name].disconnect(MEMORY)
        return self._policy

    def _resumed(self) -> None:
        self._schedules = self._steps = 0
        self._awaited_logs = list(_LOGGING_INTERVALS)

    def _boundary(self, span: Any) -> None:
        self._offer(phase_change=False)

    def _schedule_ended(self, span: Any) -> None:
        self._schedules += 1
        self._offer(phase_change=self._schedules <= _FIRST_STEPS)

    def _step_ended(self, iteration: int, loss: Any) -> None:
        """Just before Megatron logs."""
        self._steps += 1
        first_logs = [name for name in self._awaited_logs if iteration % (job.option(name) or 1) == 0]
        for name in first_logs:
            self._awaited_logs.remove(name)
        if self._steps <= _FIRST_STEPS or first_logs:
            self._offer(phase_change=True, collect=self._steps == 1)

    def _phase_changed(self, phase: str) -> None:
        self._offer(phase_change=True, collect=True)

    def _offer(self, phase_change: bool, collect: bool = False) -> None:
        policy = self._ready_policy()
        if policy is None:
            return
        if phase_change:
            policy.at_phase_change(collect)
        else:
            policy.at_boundary()
