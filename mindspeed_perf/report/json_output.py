"""Reports and comparisons as JSON. Scripts read these keys, so none is ever renamed or removed."""

from __future__ import annotations

from dataclasses import asdict

from mindspeed_perf.analysis.accounting.parts import Parts
from mindspeed_perf.analysis.compared_parts import ComparedParts
from mindspeed_perf.analysis.comparison import Comparison, StageComparison
from mindspeed_perf.analysis.diagnosis import Diagnosis
from mindspeed_perf.analysis.gate import Gate
from mindspeed_perf.analysis.health import Health, OutOfMemory, RankGroup
from mindspeed_perf.analysis.numbers import float_or_none
from mindspeed_perf.analysis.sources.records import Json
from mindspeed_perf.analysis.summary import StageSummary, Summary
from mindspeed_perf.report.accounting import accounting_json
from mindspeed_perf.report.comparison.sentences import gate_sentence, headline
from mindspeed_perf.report.details import details_json, stage_json
from mindspeed_perf.report.findings import diagnosis_json
from mindspeed_perf.report.health import STACK_FRAMES, position_text, spans_text
from mindspeed_perf.report.notes import note_text
from mindspeed_perf.report.verdict import verdict_text


def report_json(summary: Summary, diagnosis: Diagnosis) -> Json:
    layout, verdict = summary.layout, verdict_text(summary, diagnosis)
    return {
        "verdict": verdict.state.value,
        "verdict_sentence": verdict.sentence,
        "ranks": summary.ranks,
        "steps": summary.steps,
        "missing_ranks": summary.missing_ranks,
        "analysed_steps": asdict(summary.analysed_steps),
        "device": summary.device,
        "schedule": layout.schedule,
        "layout": {**layout.parallel_sizes, "chunks": layout.chunks, "microbatches": summary.microbatches},
        "step_ms": {"median": summary.median_step_ms, "p95": summary.p95_step_ms},
        "samples_per_second": summary.samples_per_second,
        "tokens_per_second": summary.tokens_per_second,
        **accounting_json(summary, diagnosis),
        "theoretical_bubble_fraction": summary.theoretical_bubble_fraction,
        "measured_bubble_fraction": summary.measured_bubble_fraction,
        "overhead_fraction": summary.overhead_fraction,
        "stages": [
            {**_stage(stage), **stage_json(diagnosis.breakdown, stage.stage)} for stage in summary.stages
        ],
        "details": details_json(diagnosis.breakdown),
        "job": asdict(summary.job),
        "configuration_changes": [asdict(change) for change in summary.configuration_changes],
        "health": _health(summary.health),
        **diagnosis_json(diagnosis),
        "notes": [note_text(note) for note in (*summary.notes, *diagnosis.notes)],
    }


def _stage(stage: StageSummary) -> Json:
    return {
        "stage": stage.stage,
        "ranks": stage.ranks,
        **{f"{phase}_ms": ms for phase, ms in stage.phase_ms.items()},
        "gc_ms": stage.gc_ms,
        "idle_fraction": stage.idle_fraction,
        "peak_memory_bytes": stage.peak_memory_bytes,
        "peak_reserved_bytes": stage.peak_reserved_bytes,
        "total_memory_bytes": stage.total_memory_bytes,
    }


def _health(health: Health) -> Json:
    return {
        "state": health.state,
        "suspect_ranks": health.suspects.ranks if health.suspects else [],
        "suspect_reason": health.suspects.reason.value if health.suspects else None,
        "last_progress_s": health.last_progress_s,
        "collectives": [asdict(wait) for wait in health.waits],
        "groups": [_group(group) for group in health.groups],
        "out_of_memory": [_out_of_memory(event) for event in health.out_of_memory],
    }


def _group(group: RankGroup) -> Json:
    position = group.position
    return {
        "state": position.state,
        "step": position.step,
        "where": position_text(position),
        "waits": position.waits,
        "error": position.error,
        "quiet_s": group.quiet_s,
        "stack": list(position.stack[-STACK_FRAMES:]) or None,
        "ranks": group.ranks,
        "hosts": group.hosts,
        "differs": group.differs,
        "full_stack": list(position.stack) or None,
        "collective": position.collective,
        "holds_lock": position.holds_lock,
        "device": _device(group),
        "ended": position.ending and asdict(position.ending),
    }


def _device(group: RankGroup) -> Json | None:
    device = group.position.device
    if device is None:
        return None
    where = spans_text(device.open_spans)
    return {"state": device.state, "step": device.step, "where": where, "error": device.error}


def _out_of_memory(event: OutOfMemory) -> Json:
    return {
        "rank": event.rank,
        "launch": event.launch,
        "step": event.step,
        "where": spans_text(event.open_spans),
        "in_flight": event.microbatches_in_flight,
        "memory": event.memory,
    }


def comparison_json(comparison: Comparison, parts: ComparedParts, gate: Gate | None) -> Json:
    return {
        "sentence": headline(comparison),
        "gate": None if gate is None else _gate(comparison, gate),
        "runs": {
            label: {"title": summary.title, "analysed_steps": asdict(summary.analysed_steps)}
            for label, summary in (("a", comparison.a), ("b", comparison.b))
        },
        "settings": [asdict(change) for change in comparison.settings],
        "arguments_not_compared": comparison.arguments_not_compared,
        "step_ms": asdict(comparison.step_ms),
        "samples_per_second": asdict(comparison.samples_per_second),
        "tokens_per_second": asdict(comparison.tokens_per_second),
        "step_parts_ms": _compared_parts(*parts.step_ms),
        "time_fractions": _compared_parts(*parts.fractions),
        "all_stages": _compared_stage(comparison.all_stages),
        "stages": [{"stage": stage.stage, **_compared_stage(stage)} for stage in comparison.stages],
        "notes": [note_text(note) for note in comparison.notes],
    }


def _gate(comparison: Comparison, gate: Gate) -> Json:
    return {
        "result": gate.result.value,
        "limit_fraction": gate.limit_fraction,
        "sentence": gate_sentence(comparison, gate),
    }


def _compared_parts(a: Parts, b: Parts) -> Json:
    compared: Json = {}
    for part, before in a.items():
        after = b[part]
        change = None if before is None or after is None else after - before
        compared[part.value] = {
            "a": float_or_none(before),
            "b": float_or_none(after),
            "difference": float_or_none(change),
        }
    return compared


def _compared_stage(stage: StageComparison) -> Json:
    peak_a, peak_b = stage.peak_memory_bytes
    return {
        **{f"{phase}_ms": asdict(difference) for phase, difference in stage.phase_ms.items()},
        "peak_memory_bytes": {"a": peak_a, "b": peak_b},
    }
