"""The rule that an error of ours turns off only the part that made it."""

from __future__ import annotations

from typing import Any, Callable

from mindspeed_perf.runtime import notices
from mindspeed_perf.runtime.device.errors import is_job_error

PENDING, APPLIED, SKIPPED, DISPLACED, FAILED = "pending", "applied", "skipped", "displaced", "failed"


class Guard:
    """The state and counters of one part of ours. `status()` shows those of each feature."""

    def __init__(self, name: str, state: str = APPLIED, reason: str = "") -> None:
        self.name = name
        self.counters: dict[str, float] = {}
        self.active = False
        self.set(state, reason)

    def set(self, state: str, reason: str) -> None:
        was_active = self.active
        self.state, self.reason, self.active = state, reason, state not in (SKIPPED, FAILED)
        if was_active and not self.active:
            self.release()

    def release(self) -> None:
        """Give back whatever is held. Called when anything turns this off, and possibly twice."""

    def count(self, counter: str, amount: float = 1) -> None:
        self.counters[counter] = self.counters.get(counter, 0) + amount

    def attempt(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Run our own bookkeeping, if this is on. Ctrl-C, exits and the job's device errors pass."""
        if not self.active:
            return None
        try:
            return action(*arguments)
        except Exception as error:
            self.fail(error)
            return None

    def fail(self, error: Exception) -> None:
        """Every handler of ours ends here. A device error of the job's is raised again."""
        if is_job_error(error):
            raise error
        if self.state != FAILED:
            reason = f"{type(error).__name__}: {error}"
            notices.warn(f"{self.name} turned off after an error ({reason}); training goes on")
            try:
                self.set(FAILED, reason)
            except Exception as while_releasing:
                self.fail(while_releasing)  # Only a device error gets past this.
