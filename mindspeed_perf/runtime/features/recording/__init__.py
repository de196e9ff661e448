"""Records every step. The work is in `steps.py`, which loads only once there is a loop to record."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mindspeed_perf.runtime.feature import Feature, FeatureHost
from mindspeed_perf.runtime.features.recording.missing_loop import MissingLoopNotice
from mindspeed_perf.runtime.hooks import Hook
from mindspeed_perf.runtime.recording.settings import DIR, DISK_MB, RECORD
from mindspeed_perf.runtime.signals import Signals

if TYPE_CHECKING:
    from mindspeed_perf.runtime.features.recording.steps import StepRecording


class Recording(Feature):
    key = "recording"
    settings = (RECORD, DIR, DISK_MB)
    follows_steps = needs_every_span = True

    def __init__(self, session: FeatureHost) -> None:
        super().__init__(session)
        self._missing_loop = MissingLoopNotice()
        self.steps: StepRecording | None = None

    @classmethod
    def why_off(cls) -> str | None:
        return None if RECORD.read() else "MINDSPEED_PERF_RECORD=0"

    def start(self) -> None:
        self._missing_loop.watch()

    def connect(self, signals: Signals) -> None:
        from mindspeed_perf.runtime.features.recording.steps import StepRecording

        signals.step_began.connect(self, lambda iteration: self._missing_loop.stop_watching())
        self.steps = StepRecording(self)
        self.steps.connect(signals)

    def hooks(self) -> list[Hook]:
        return [] if self.steps is None else self.steps.hooks()

    def announcement(self) -> str | None:
        folder = None if self.steps is None else self.steps.run_folder
        return None if folder is None else f"run directory {folder}"

    def release(self) -> None:
        self._missing_loop.stop_watching()
        if self.steps is not None:
            self.steps.close()
