"""The causes' way to the planner. It is built for the first question, and no failure of it ends a report."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Callable, Dict, Hashable, NamedTuple, Tuple, TypeVar

import numpy as np

from mindspeed_perf.analysis.details.breakdown import Breakdown
from mindspeed_perf.analysis.groups import by_group
from mindspeed_perf.analysis.health.out_of_memory import deaths_in
from mindspeed_perf.analysis.job_facts import rank_attribute
from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.numbers import largest, median
from mindspeed_perf.analysis.planning.planner import Planner, planner_for
from mindspeed_perf.analysis.simulation.step_graph import StepGraph
from mindspeed_perf.analysis.sources.launches import RecordedLaunch
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.summary import step_times_ms
from mindspeed_perf.stacks.configuration.choices import Refusal

# Answers are kept until the step time, or a stage's compute or memory, has moved by this share.
_MOST_DRIFT = 0.02
_LATEST_STEPS, _MOST_LAUNCHES = 64, 4
_Answer = TypeVar("_Answer")
#: By question, with its arguments.
_Answers = Dict[Tuple[Hashable, ...], Any]


class NoAnswer(NamedTuple):
    #: A refusal's own words. None for a failure, which has a note.
    reason: str | None


@dataclass(frozen=True)
class PlanningFailed(Note):
    error: str


class KeptAnswers:
    """What the planner said at earlier looks at a job that is followed."""

    def __init__(self) -> None:
        self._by_launch: dict[str, tuple[Hashable, Array, _Answers]] = {}

    def still_true(self, run: StepTable, rows: Array, inputs: Hashable) -> _Answers:
        """New answers are to be added to it. `inputs` tells what the planner has to work from."""
        launch, costs = run.latest_launch(rows).name, _costs(run, rows[-_LATEST_STEPS:])
        facts = inputs, len(costs), float(np.nan_to_num(largest(run.table["microbatches"][rows[-1]])))
        kept = self._by_launch.pop(launch, None)
        if kept is None or kept[0] != facts or not np.allclose(costs, kept[1], _MOST_DRIFT, equal_nan=True):
            kept = facts, costs, {}
        self._by_launch = dict([*self._by_launch.items(), (launch, kept)][-_MOST_LAUNCHES:])
        return kept[2]


def _costs(run: StepTable, rows: Array) -> Array:
    table, stage_of = run.table, rank_attribute(run, "stage")
    compute_ms = median(table["forward_ms"][rows] + table["backward_ms"][rows], axis=0)
    peak_bytes = largest(table["peak_allocated_bytes"][rows], axis=0)
    by_stage = by_group(np.fmin, stage_of, compute_ms), by_group(np.fmax, stage_of, peak_bytes)
    return np.concatenate([*by_stage, [median(step_times_ms(run, rows))]])


class Advisor:
    """For the steps of one configuration."""

    def __init__(
        self,
        run: StepTable,
        rows: Array,
        graph: StepGraph | None,
        breakdown: Breakdown | None = None,
        kept: KeptAnswers | None = None,
    ) -> None:
        self._run, self._rows, self._graph, self._breakdown = run, rows, graph, breakdown
        self._kept = kept
        self._planners: dict[bytes, Planner] = {}
        self.notes: list[Note] = []

    @property
    def launch(self) -> RecordedLaunch | None:
        """The one whose flags the answers start from."""
        return self._run.latest_launch(self._rows) if len(self._rows) else None

    def ask(
        self, question: Callable[..., _Answer], *arguments: Hashable, rows: Array | None = None
    ) -> _Answer | NoAnswer:
        """`question` gets the planner and the arguments. Its answer may outlive the planner.

        With `rows` the planner goes by those steps only.
        """
        rows = self._rows if rows is None else rows
        # Not the rows themselves, so that an answer survives new steps under `watch`.
        uses_all_steps = len(rows) == len(self._rows)
        key = (question, uses_all_steps, *arguments)
        try:
            if key not in self._answers:
                with np.errstate(all="ignore"):
                    self._answers[key] = self._answer(question, arguments, rows)
        except Exception as error:
            self.notes = [PlanningFailed(repr(error))]
            return NoAnswer(None)
        answer: _Answer | NoAnswer = self._answers[key]
        return answer

    def _answer(
        self, question: Callable[..., _Answer], arguments: tuple[Hashable, ...], rows: Array
    ) -> _Answer | NoAnswer:
        try:
            if (steps := rows.tobytes()) not in self._planners:
                self._planners[steps] = planner_for(self._run, rows, self._graph, self._breakdown)
            return question(self._planners[steps], *arguments)
        except Refusal as refusal:
            return NoAnswer(str(refusal))

    @cached_property
    def _answers(self) -> _Answers:
        if self._kept is None:
            return {}
        launches = self._run.launches
        inputs = self._graph is None, self._breakdown is None, len(launches), bool(deaths_in(launches[-1]))
        return self._kept.still_true(self._run, self._rows, inputs)
