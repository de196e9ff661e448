"""A plan as JSON. Scripts read these keys, so none is ever renamed or removed."""

from __future__ import annotations

from mindspeed_perf.analysis.plan import Plan
from mindspeed_perf.analysis.planning.memory import Fit
from mindspeed_perf.analysis.planning.planner import Prediction
from mindspeed_perf.analysis.sources.records import Json
from mindspeed_perf.report.notes import note_text
from mindspeed_perf.report.plan.sentences import about_memory, warnings

_FITS = {Fit.YES: True, Fit.NO: False}


def plan_json(plan: Plan) -> Json:
    return {
        "current": _prediction(plan, plan.current),
        "candidates": [_prediction(plan, candidate) for candidate in plan.candidates],
        "total_memory_bytes": plan.device_bytes and round(plan.device_bytes),
        "notes": [*warnings(plan), *about_memory(plan), *map(note_text, plan.notes)],
    }


def _prediction(plan: Plan, prediction: Prediction) -> Json:
    step_ms, gain, peaks = prediction.step_ms, prediction.gain, prediction.peak_bytes
    return {
        "flags": list(prediction.flags.add),
        "remove_flags": list(prediction.flags.remove),
        "step_ms": round(step_ms.value, 3),
        "step_ms_range": [round(step_ms.low, 3), round(step_ms.high, 3)],
        "gain_fraction": round(gain.value, 4),
        "gain_fraction_range": [round(gain.low, 4), round(gain.high, 4)],
        "peak_memory_bytes": peaks and [round(peak.value) for peak in peaks],
        "peak_memory_bytes_range": peaks and [[round(peak.low), round(peak.high)] for peak in peaks],
        "fits": _FITS.get(prediction.fit),
        "convert_checkpoint": prediction.consequences.convert_checkpoint,
        "numbers_change": prediction.consequences.changes_numbers.value,
        "layout": _layout(plan, prediction),
    }


def _layout(plan: Plan, prediction: Prediction) -> Json:
    configuration = prediction.configuration
    return {
        "devices": plan.devices(prediction),
        **plan.run.layout.parallel_sizes,
        "pp": configuration.stages,
        "dp": configuration.dp_size,
        "chunks": configuration.chunks,
        "layers": list(configuration.placement.layers_by_stage),
        "microbatches": configuration.microbatches,
        "micro_batch_size": configuration.micro_batch_size,
        "global_batch_size": configuration.global_batch_size,
    }
