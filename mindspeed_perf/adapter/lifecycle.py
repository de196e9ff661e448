"""Apply, inspect and undo. Kept light: the seams are imported only once Megatron is."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import wrapt

from mindspeed_perf import features, settings
from mindspeed_perf.adapter import missing_loop
from mindspeed_perf.errors import SettingError

# Concrete modules: `megatron` is a namespace package, for which import hooks never fire.
_TRIGGERS = (
    "megatron.timers",
    "megatron.microbatches",
    "megatron.global_vars",
    "megatron.core.timers",
    "megatron.core.full_cuda_graph",
    "megatron.core.num_microbatches_calculator",
    "megatron.core.pipeline_parallel.schedules",
    "megatron.training.microbatches",
    "megatron.training.global_vars",
)
_WIRING = "mindspeed_perf.adapter.wiring"
_applied = False


def switched_off() -> dict[features.Feature, str]:
    """The features that the settings turn off, each with the reason. Raises on a bad setting."""
    if not settings.ENABLED.read():
        return dict.fromkeys(features.ALL, "MINDSPEED_PERF=0")
    for setting in settings.ALL:
        try:
            setting.read()
        except SettingError as error:
            if setting is not settings.ML_VERSION:
                raise
            from mindspeed_perf.adapter import releases

            raise SettingError(f"{error}. {releases.advice(releases.installed())}") from None
    reasons = {}
    if settings.CLEAN.read() == "off":
        reasons[features.MEMORY] = "MINDSPEED_PERF_CLEAN=off"
    if not settings.RECORD.read():
        reasons[features.RECORDING] = "MINDSPEED_PERF_RECORD=0"
    if not settings.MARKERS.read():
        reasons[features.MARKERS] = "MINDSPEED_PERF_MARKERS is not 1"
    if settings.GC.read() is None:
        reasons[features.GC] = "MINDSPEED_PERF_GC names no interval"
    if settings.CORES.read() is None:
        reasons[features.CORES] = "MINDSPEED_PERF_CORES names no cores"
    elif _rank_binding().torch_npu_binds():
        reasons[features.CORES] = "CPU_AFFINITY_CONF already binds"
    return reasons


def apply() -> None:
    global _applied
    if _applied:
        return
    off = switched_off()
    for feature in features.ALL:
        feature.counters.clear()
        if feature in off:
            feature.set(features.SKIPPED, off[feature])
        else:
            feature.set(features.PENDING, "Megatron has not been imported yet")
    if features.CORES.active:
        # Now, so that the threads and memory which the job goes on to create are in the right place.
        _rank_binding().bind_this_rank()
    if settings.ENABLED.read():
        _applied = True
        features.UPKEEP.set(features.APPLIED, "")
        for name in _TRIGGERS:
            wrapt.register_post_import_hook(_megatron_loaded, name)
    if features.RECORDING.active:
        missing_loop.watch()


def undo() -> None:
    """Put back everything that the patch replaced."""
    global _applied
    if not _applied:
        return
    _applied = False
    missing_loop.stop_watching()
    try:
        if _WIRING in sys.modules:
            sys.modules[_WIRING].remove()
    finally:
        if features.CORES.active:
            features.CORES.attempt(_rank_binding().release_this_rank)
        for feature in features.ALL:
            feature.set(features.SKIPPED, "undone")


def status() -> dict[str, dict[str, Any]]:
    """Each patch's `state`, the `reason` for it, and its `counters`."""
    if _applied and _WIRING in sys.modules:
        sys.modules[_WIRING].update_states()
    return {
        feature.name: {"state": feature.state, "reason": feature.reason, "counters": dict(feature.counters)}
        for feature in features.ALL
    }


def loop() -> Any:
    """The seam that marks steps; None while the patch is off."""
    if not _applied:
        return None
    from mindspeed_perf.adapter import wiring

    return wiring.session().loop


def _rank_binding() -> Any:
    from mindspeed_perf.host import rank_binding

    return rank_binding


def _megatron_loaded(module: ModuleType) -> None:
    if not _applied:
        return
    try:
        from mindspeed_perf.adapter import wiring

        wiring.session().install(late=False)
    except SettingError:
        raise
    except Exception as error:  # An exception in an import hook would fail the user's import.
        for feature in features.ALL:
            if feature.active and feature is not features.CORES:
                feature.fail(error)
