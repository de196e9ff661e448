"""Times the collectives and layers of a few steps. The iteration number decides, so all ranks agree."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from mindspeed_perf.runtime import settings
from mindspeed_perf.runtime.feature import Feature, FeatureHost
from mindspeed_perf.runtime.guard import SKIPPED
from mindspeed_perf.runtime.recording.settings import DISK_MB, RECORD
from mindspeed_perf.runtime.signals import Signals, StepCall
from mindspeed_perf.schema.details import DEFAULT_DETAIL_EVERY, DETAIL_EVERY_VARIABLE

if TYPE_CHECKING:
    from mindspeed_perf.runtime.features.detail.step import DetailStep

DETAIL_EVERY = settings.number(DETAIL_EVERY_VARIABLE, DEFAULT_DETAIL_EVERY, int, 0, 1e9, "steps")
# By then the optimizer has its state and the communicators are open.
EARLY_STEP = 3


class DetailSteps(Feature):
    key = "detail"
    settings = (DETAIL_EVERY,)
    follows_steps = True

    def __init__(self, session: FeatureHost) -> None:
        super().__init__(session)
        self._every = 0
        self._steps_of_launch = 0
        #: The call that is about to begin a step. It has the model.
        self._call: StepCall | None = None
        self._step: DetailStep | None = None

    @classmethod
    def why_off(cls) -> str | None:
        for setting in (DETAIL_EVERY, RECORD, DISK_MB):
            if not setting.read():
                return f"{setting.variable}=0"
        return None

    def start(self) -> None:
        self._every = DETAIL_EVERY.read()

    def connect(self, signals: Signals) -> None:
        signals.set_up_began.connect(self, self._launch_began)
        signals.step_called.connect(self, self._note_call)
        signals.step_began.connect(self, self._hook_if_due)
        signals.step_ended.connect(self, self._finish_step)
        signals.graph_replayed.connect(self, self._stand_aside_for_graph)
        signals.raised.connect(self, lambda error: self.release())

    def describe(self) -> str:
        return f"detail every {self._every} steps"

    def release(self) -> None:
        step, self._step, self._call = self._step, None, None
        if step is not None:
            step.unhook()

    def _launch_began(self) -> None:
        self._steps_of_launch = 0

    def _note_call(self, call: StepCall) -> None:
        if self._step is not None:  # The job marks its own steps, and this one has begun.
            self._hook_model(self._step, call)
        else:
            self._call = call
            call.at_end.callback(setattr, self, "_call", None)

    def _hook_if_due(self, iteration: int) -> None:
        self._steps_of_launch += 1
        is_due = iteration % self._every == 0 or self._steps_of_launch == EARLY_STEP
        if is_due and self.session.is_on("recording"):
            from mindspeed_perf.runtime.features.detail.step import DetailStep

            step = self._step = DetailStep(self, self.session.signals)
            step.hook_collectives()
            if self._call is not None:
                self._hook_model(step, self._call)

    def _hook_model(self, step: DetailStep, call: StepCall) -> None:
        graph_argument = step.hook_model(call)
        if graph_argument is not None:
            self.set(SKIPPED, f"CUDA graphs are on ({graph_argument})")

    def _finish_step(self, iteration: int, loss: Any) -> None:
        if self._step is not None:
            self._step.finish()
            self._step = None
            self.count("steps")

    def _stand_aside_for_graph(self, microbatches: int | None) -> None:
        self.set(SKIPPED, "steps replay as one CUDA graph")
