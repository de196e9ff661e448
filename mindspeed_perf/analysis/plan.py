"""What `plan` answers: the planner's predictions for one question, and what a reader must know first."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Sequence

from mindspeed_perf.analysis.diagnosis import diagnose
from mindspeed_perf.analysis.finding import Evidence, Finding
from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.planning.left_out import SplitKept
from mindspeed_perf.analysis.planning.planner import Prediction, planner_for
from mindspeed_perf.analysis.planning.search import EVERY_CHOICE, Choice, search_with_notes
from mindspeed_perf.analysis.sources.configurations import speed_changes
from mindspeed_perf.analysis.sources.launches import RecordedLaunch
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable

# The plan itself is the remedy for the first three, and a checkpoint lies outside the steps.
_NO_FAULT_TO_FIX_FIRST = ("stage_imbalance", "memory_pressure", "exposed_communication", "checkpoint")


@dataclass(frozen=True)
class Question:
    #: Megatron's flags with their values, laid over the recorded launch.
    flags: Sequence[str] = ()
    #: Flags to take away from it.
    without: Sequence[str] = ()
    devices: int | None = None

    @property
    def is_what_if(self) -> bool:
        return bool(self.flags or self.without)


@dataclass(frozen=True)
class Plan:
    question: Question
    #: The steps that the predictions are made from.
    run: StepTable
    rows: Array
    #: Below that of `current` while the batch size ramps up.
    recorded_batch_size: int
    current: Prediction
    #: The best first.
    candidates: list[Prediction]
    device_bytes: float | None
    #: Those that continue, and that no configuration cures.
    faults: list[Finding[Evidence]]
    notes: list[Note]

    @property
    def launch(self) -> RecordedLaunch:
        return self.run.latest_launch(self.rows)

    @property
    def is_of_an_earlier_launch(self) -> bool:
        """Whether the latest launch has other flags, as when it died before its first step."""
        changes = speed_changes(self.launch, self.run.launches[-1])
        return any(change.group == "arguments" for change in changes)

    def devices(self, prediction: Prediction) -> int:
        layout, configuration = self.run.layout, prediction.configuration
        return layout.tp_size * layout.cp_size * configuration.stages * configuration.dp_size


def make_plan(run: StepTable, rows: Array, question: Question) -> Plan:
    """Raises `Refusal`."""
    planner = planner_for(run, rows)
    faults = [
        finding
        for finding in diagnose(*run.latest_configuration(rows)).continuing_faults
        if finding.cause not in _NO_FAULT_TO_FIX_FIRST
    ]
    left_out: list[Note] = []
    if question.is_what_if:
        candidates = [planner.what_if(question.flags, question.devices, question.without)]
    else:
        keeps_split = _has_a_slow_stage(faults, planner.configuration.dp_size)
        vary = EVERY_CHOICE - {Choice.SPLIT} if keeps_split else EVERY_CHOICE
        candidates, left_out = search_with_notes(planner, vary, question.devices)
        left_out += [SplitKept()] if keeps_split else []
    return Plan(
        question=question,
        run=planner.job.run,
        rows=planner.job.rows,
        recorded_batch_size=planner.job.configuration.global_batch_size,
        current=planner.current,
        candidates=candidates,
        device_bytes=planner.memory.device_bytes,
        faults=faults,
        notes=[*left_out, *planner.notes, *run.notes],
    )


def _has_a_slow_stage(faults: list[Finding[Evidence]], dp_size: int) -> bool:
    """Where most replicas of a stage have a slow device, the planner takes their time for work."""
    replicas = {
        (place.stage, place.dp_rank) for each in faults if each.cause == "slow_rank" for place in each.places
    }
    return max(Counter(stage for stage, _ in replicas).values(), default=0) > dp_size / 2
