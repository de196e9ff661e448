"""Every feature. Listeners are called in this order."""

from __future__ import annotations

from mindspeed_perf.runtime.feature import Feature
from mindspeed_perf.runtime.features.calculator import Calculator
from mindspeed_perf.runtime.features.cleaning import MemoryCleaning
from mindspeed_perf.runtime.features.cores import CoreBinding
from mindspeed_perf.runtime.features.detail import DetailSteps
from mindspeed_perf.runtime.features.garbage import GarbageCollection
from mindspeed_perf.runtime.features.markers import Markers
from mindspeed_perf.runtime.features.profile import ProfileOnRequest
from mindspeed_perf.runtime.features.recording import Recording
from mindspeed_perf.runtime.features.timers import EventTimers

FEATURES: tuple[type[Feature], ...] = (
    Calculator,
    EventTimers,
    GarbageCollection,  # Before cleaning, which can then release what a collection frees.
    MemoryCleaning,
    Recording,
    DetailSteps,  # After recording, which opens the step that the details join.
    ProfileOnRequest,  # After recording too, whose step it marks.
    Markers,
    CoreBinding,
)
