"""Each feature's state, and the rule that a fault of ours turns off only that feature."""

from __future__ import annotations

from typing import Any, Callable

from mindspeed_perf import device_errors, notices

PENDING, APPLIED, SKIPPED, DISPLACED, FAILED = "pending", "applied", "skipped", "displaced", "failed"
NOT_IMPORTED = "mindspeed_perf.patch has not been imported"


class Feature:
    def __init__(self, name: str) -> None:
        self.name = name
        self.counters: dict[str, float] = {}
        #: For a feature that holds something which must be given back, whatever turns it off. Called once.
        self.when_turned_off: Callable[[], None] | None = None
        self.set(SKIPPED, NOT_IMPORTED)

    def set(self, state: str, reason: str) -> None:
        self.state = state
        self.reason = reason
        self.active = state not in (SKIPPED, FAILED)
        if not self.active and self.when_turned_off is not None:
            give_back, self.when_turned_off = self.when_turned_off, None
            give_back()

    def count(self, counter: str, amount: float = 1) -> None:
        self.counters[counter] = self.counters.get(counter, 0) + amount

    def fail(self, error: Exception) -> None:
        """Every guard ends here. A device error that is the job's own is raised again."""
        if device_errors.is_the_jobs(error):
            raise error
        if self.state != FAILED:
            self.set(FAILED, f"{type(error).__name__}: {error}")
            notices.warn(f"{self.name} turned off after an error ({self.reason}); training goes on")

    def attempt(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Run our own bookkeeping, if the feature is on. Ctrl-C, exits and the job's errors pass."""
        if not self.active:
            return None
        try:
            return action(*arguments)
        except Exception as error:
            self.fail(error)
            return None


MICROBATCHES = Feature("microbatches")
TIMERS = Feature("timers")
MEMORY = Feature("memory")
CORES = Feature("cores")
RECORDING = Feature("recording")
MARKERS = Feature("markers")
GC = Feature("gc")
ALL = (MICROBATCHES, TIMERS, MEMORY, RECORDING, MARKERS, GC, CORES)
#: Checks before each step that the hooks are in place. It is no patch, so `status()` leaves it out.
UPKEEP = Feature("hook upkeep")
