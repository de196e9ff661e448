"""What detail steps add to a report: its tables, its JSON and its notes."""

from __future__ import annotations

from dataclasses import asdict
from typing import NamedTuple

from mindspeed_perf.analysis.causes.blind_spots import UnexplainedSlowdown
from mindspeed_perf.analysis.details import limits
from mindspeed_perf.analysis.details.breakdown import OTHER, RECOMPUTE, Breakdown, Communication
from mindspeed_perf.analysis.sources.records import Json
from mindspeed_perf.report.plural import counted
from mindspeed_perf.report.wording import MISSING, milliseconds, number, ranks_text
from mindspeed_perf.schema.details import AXES, BYPASSED, EXPERTS, LAYERS, TOO_MANY, ModelPart
from mindspeed_perf.stacks.launch_options import flag_of

_EVERY = "MINDSPEED_PERF_DETAIL_EVERY"
_NOT_MEASURED = "not measured"
PART_TITLES = {
    ModelPart.EMBEDDING.value: "Embedding",
    ModelPart.ATTENTION.value: "Attention",
    ModelPart.MLP.value: "MLP",
    ModelPart.MOE.value: "MoE",
    ModelPart.MTP.value: "MTP",
    ModelPart.OUTPUT_LAYER.value: "Output, loss",
    RECOMPUTE: "Recompute",
    OTHER: "Other",
}
_SUBJECTS = {
    **{axis: f"{axis.upper()} communication" for axis in AXES},
    LAYERS: "layers",
    EXPERTS: "the experts' load",
}
_REASONS = {
    BYPASSED: "that work went past the hooks, as it does in compiled code",
    TOO_MANY: "the step had too many collectives",
    limits.NO_RECORDS: "no hook saw any",
    limits.NO_TIMES: "the device events ran out; raise MINDSPEED_PERF_EVENTS",
    limits.OTHER_STREAM: "it runs on another stream",
}


class DetailTable(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]
    caption: str


def detail_tables(breakdown: Breakdown | None) -> list[DetailTable]:
    if breakdown is None:
        return []
    return [table for table in (_compute(breakdown), _communication(breakdown)) if len(table.columns) > 1]


def _compute(breakdown: Breakdown) -> DetailTable:
    stages = {number: stage.compute_ms for number, stage in breakdown.stages.items()}
    names = [name for name in PART_TITLES if any(parts and parts.get(name) for parts in stages.values())]
    rows = [[str(stage), *(_part_cell(parts, name) for name in names)] for stage, parts in stages.items()]
    steps = breakdown.steps
    source = f"detail step {steps[0]}" if len(steps) == 1 else counted(len(steps), "detail step")
    caption = f"Compute without collectives, from {source}."
    return DetailTable("Compute by part", ["Stage", *(PART_TITLES[name] for name in names)], rows, caption)


def _part_cell(parts: dict[str, float | None] | None, name: str) -> str:
    if parts is None:
        return MISSING
    return milliseconds(parts[name]) if name in parts else ""


def _communication(breakdown: Breakdown) -> DetailTable:
    stages = {number: stage.communication for number, stage in breakdown.stages.items()}
    axes = [axis for axis in AXES if any(axis in by_axis for by_axis in stages.values())]
    rows = [
        [str(stage), *(_communication_cell(by_axis[axis]) if axis in by_axis else "" for axis in axes)]
        for stage, by_axis in stages.items()
    ]
    caption = "Exposed ms: transfer + wait, and bus GB/s."
    return DetailTable("Communication by group", ["Stage", *(axis.upper() for axis in axes)], rows, caption)


def _communication_cell(exposed: Communication | None) -> str:
    if exposed is None:
        return _NOT_MEASURED
    text = f"{number(exposed.transfer_ms, 1)} + {number(exposed.wait_ms, 1)} ms"
    if exposed.wait_ms is None:
        text = milliseconds(exposed.exposed_ms)
    if exposed.bus_bytes_per_second is None:
        return text
    gigabytes = exposed.bus_bytes_per_second / 1e9
    return f"{text}, {number(gigabytes, 0) if gigabytes >= 100 else format(gigabytes, '.2g')} GB/s"


def details_json(breakdown: Breakdown | None) -> Json | None:
    if breakdown is None:
        return None
    groups = [{**group._asdict(), **asdict(exposed)} for group, exposed in breakdown.groups.items()]
    return {"steps": breakdown.steps, "ranks": breakdown.ranks, "groups": groups}


def stage_json(breakdown: Breakdown | None, stage: int) -> Json:
    """The keys that detail steps add to a stage."""
    of_stage = None if breakdown is None else breakdown.stages.get(stage)
    if of_stage is None:
        return dict.fromkeys(("compute_by_part_ms", "communication_by_group", "layers", "not_measured"))
    return {
        "compute_by_part_ms": of_stage.compute_ms,
        "communication_by_group": {
            axis: exposed and asdict(exposed) for axis, exposed in of_stage.communication.items()
        },
        "layers": of_stage.layers
        and [{**asdict(layer), "part": layer.part.value} for layer in of_stage.layers],
        "not_measured": of_stage.not_measured,
    }


def not_measured(note: limits.NotMeasured) -> str:
    by_reason: dict[str, list[str]] = {}
    for key, reason in note.limits.items():
        by_reason.setdefault(reason, []).append(_SUBJECTS[key])
    parts = [
        f"{', '.join(subjects)} ({_REASONS.get(reason) or 'hidden by ' + flag_of(reason)})"
        for reason, subjects in by_reason.items()
    ]
    inside = " Such communication counts as compute." if note.limits.keys() & {"tp", "cp", "ep"} else ""
    return f"Not measured in detail steps: {'; '.join(parts)}.{inside}"


def no_detail_steps(note: limits.NoDetailSteps) -> str:
    why = f"no detail step is on disk for these steps (see {_EVERY})"
    if note.in_window:
        why += "; widen --steps to include one"
    if note.graph_argument:
        why = f"there are no detail steps under CUDA graphs ({flag_of(note.graph_argument)})"
    return f"TP, CP and EP communication is not measured and counts as compute, because {why}."


def unexplained_slowdown(note: UnexplainedSlowdown) -> str:
    slower = f"Compute on {ranks_text(note.ranks)} takes up to {note.factor:.2f} times as long"
    if note.after_step is None:
        return f"{slower} as it should, and the detail steps show no slow device, link or expert behind that."
    return (
        f"{slower} since the last detail step, {note.after_step}. The next one can tell a slow device "
        f"from a slow link or a busy expert; a lower {_EVERY} brings it sooner."
    )


SENTENCES = (not_measured, no_detail_steps, unexplained_slowdown)
