"""Takes a kernel trace when `mindspeed-perf profile` asks for one. It never starts by itself."""

from __future__ import annotations

import atexit
import sys
from typing import TYPE_CHECKING, Any

from mindspeed_perf.runtime import settings
from mindspeed_perf.runtime.feature import Feature, FeatureHost
from mindspeed_perf.runtime.guard import SKIPPED
from mindspeed_perf.runtime.recording.settings import RECORD
from mindspeed_perf.runtime.signals import Signals
from mindspeed_perf.stacks import job_state

if TYPE_CHECKING:
    from mindspeed_perf.runtime.features.profile.requests import Requests
    from mindspeed_perf.runtime.recording.recorder import Recorder

PROFILE = settings.switch("MINDSPEED_PERF_PROFILE", True)
# Newer releases keep `--profile` under the second name.
_PROFILE_OPTIONS = ("profile", "use_nsys_profiler")


class ProfileOnRequest(Feature):
    key = "profile"
    settings = (PROFILE,)
    follows_steps = True

    def __init__(self, session: FeatureHost) -> None:
        super().__init__(session)
        self._requests: Requests | None = None

    @classmethod
    def why_off(cls) -> str | None:
        return next((f"{setting.variable}=0" for setting in (PROFILE, RECORD) if not setting.read()), None)

    def connect(self, signals: Signals) -> None:
        signals.recording_began.connect(self, self._take_requests)
        signals.step_began.connect(self, self._start_if_due)
        signals.step_ended.connect(self, self._stop_if_due)
        signals.phase_began.connect(self, self._stop_early)
        signals.forward_only_called.connect(self, self._stop_early)

    def describe(self) -> str:
        return "profile on request"

    def release(self, at_exit: bool = False) -> None:
        atexit.unregister(self._at_exit)
        requests, self._requests = self._requests, None
        if requests is not None:
            requests.close(self.reason if not self.active else "the launch has ended", at_exit)

    def _take_requests(self, recorder: Recorder) -> None:
        from mindspeed_perf.runtime.features.profile.requests import Requests

        self.release()  # Of the launch before an in-process restart.
        self._requests = Requests(self, recorder)
        atexit.register(self._at_exit)
        if any(job_state.option(name) is True for name in _PROFILE_OPTIONS):
            self.set(SKIPPED, "the job was started with --profile")

    def _start_if_due(self, iteration: int) -> None:
        if self._requests is not None:
            self._requests.step_began(iteration)

    def _stop_if_due(self, iteration: int, loss: Any) -> None:
        if self._requests is not None:
            self._requests.step_ended()

    def _stop_early(self, cause: object) -> None:
        """An evaluation or a checkpoint would swell the trace."""
        # Stopping waits for the device, which could hide an error that the job is handling.
        if self._requests is not None and sys.exc_info()[1] is None:
            self._requests.finish_trace()

    def _at_exit(self) -> None:
        """A profiler that is left running crashes the interpreter, or waits for a device that may hang."""
        self.release(at_exit=True)
