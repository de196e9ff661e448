"""One detail step: its hooks go in before it and come out after it."""

from __future__ import annotations

import time
from typing import Any

from mindspeed_perf.runtime.features.detail.collectives import CollectiveTiming
from mindspeed_perf.runtime.features.detail.layers import LayerTiming
from mindspeed_perf.runtime.features.detail.sampling import Sampler
from mindspeed_perf.runtime.features.detail.tracker import Tracker
from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.runtime.signals import Signals, StepCall
from mindspeed_perf.schema.details import LAYERS
from mindspeed_perf.stacks import detail_limits, job_state, model_structure


class DetailStep:
    def __init__(self, guard: Guard, signals: Signals) -> None:
        self._signals = signals
        self._tracker = Tracker(guard, signals.detail_began)
        self._sampler = Sampler()
        self._collectives = CollectiveTiming(self._tracker, self._sampler)
        self._layers: LayerTiming | None = None

    def hook_collectives(self) -> None:
        self._tracker.run(self._collectives.hook)

    def hook_model(self, call: StepCall) -> str | None:
        """Under CUDA graphs it hooks nothing, and returns the argument that turns them on."""
        model = call.get("model")
        if self._layers is not None or model is None:
            return None
        began_s = time.perf_counter()
        chunks = [model_structure.read_chunk(one) for one in (model if isinstance(model, list) else [model])]
        arguments = _arguments(chunks[0].model)
        graph_argument = detail_limits.graph_argument(arguments)
        if graph_argument is not None:
            return graph_argument
        self._tracker.not_measured.update(detail_limits.hidden_by(arguments))
        if LAYERS not in self._tracker.not_measured:
            microbatches = call.kwargs.get("num_microbatches") or job_state.microbatches()
            self._sampler.choose(microbatches, layers=sum(len(chunk.layers) for chunk in chunks))
            self._layers = LayerTiming(self._tracker, self._sampler, self._signals)
            self._layers.hook(chunks)
        self._tracker.spent_s += time.perf_counter() - began_s
        return None

    def finish(self) -> None:
        began_s = time.perf_counter()
        self._collectives.note_what_bypassed_us()
        if self._layers is not None:
            self._layers.note_what_bypassed_us()
        self.unhook()
        spent_s = self._tracker.spent_s + time.perf_counter() - began_s
        self._signals.detail_step_ended.emit(self._tracker.not_measured, spent_s)

    def unhook(self) -> None:
        """It makes no device call, since an exception of the job's may be on its way out."""
        self._tracker.close()
        self._collectives.unhook()
        if self._layers is not None:
            self._layers.unhook()


def _arguments(model: Any) -> dict[str, Any]:
    """A script may set in the model's config what the arguments do not say, and the other way round."""
    sources = (job_state.arguments(), getattr(model, "config", None))
    values = (item for source in sources for item in getattr(source, "__dict__", {}).items())
    return {name: value for name, value in values if isinstance(value, (bool, str)) and value}
