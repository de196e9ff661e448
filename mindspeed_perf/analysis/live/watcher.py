"""Looks at a run again and again. docs/long-runs.md says what a look reads and keeps."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from typing import Any, Sequence

from mindspeed_perf.analysis.causes.advisor import KeptAnswers
from mindspeed_perf.analysis.diagnosis import diagnose
from mindspeed_perf.analysis.health import Health, check_health
from mindspeed_perf.analysis.live.figures import extended_history, with_figures
from mindspeed_perf.analysis.live.followed_run import FollowedRun
from mindspeed_perf.analysis.live.kept_replay import KeptReplay, is_large
from mindspeed_perf.analysis.live.phase import phase_of
from mindspeed_perf.analysis.live.sample import settled_step
from mindspeed_perf.analysis.live.snapshot import Phase, Snapshot, Step
from mindspeed_perf.analysis.live.steady_findings import SteadyFindings
from mindspeed_perf.analysis.predicted_gains import KeptGains, with_predicted_gains
from mindspeed_perf.analysis.sources.rank_log import Array
from mindspeed_perf.analysis.sources.step_file import StaleIndex
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.analysis.summary import summarize
from mindspeed_perf.analysis.verdict import State, Verdict, judge
from mindspeed_perf.schema.errors import NoRunYet, UserError

_INCONCLUSIVE = Verdict(State.INCONCLUSIVE)


class Watcher:
    def __init__(
        self,
        folders: Sequence[str | os.PathLike[str]],
        launch: str | None = None,
        peak_tflops: float | None = None,
    ) -> None:
        self._folders, self._launch, self._peak_tflops = folders, launch, peak_tflops
        self._run: FollowedRun | None = None
        self._analysis = _Analysis(peak_tflops)
        #: With the launch that is in it.
        self._phase: tuple[Phase, str | None] = (Phase.WAITING, None)
        self._phase_began_s = time.monotonic()

    def refresh(self) -> Snapshot:
        """A bad or missing directory gives an inconclusive snapshot.

        Only the first look at a run can wait, as `report` does: for ranks whose heartbeats look old.
        """
        try:
            snapshot, launch = self._look()
        except (UserError, OSError) as error:
            snapshot, launch = self._without_a_run(str(error), isinstance(error, NoRunYet)), None
        except Exception as error:
            # Files that change under the reader can fail in any way, and a watch must outlast that.
            self._run, self._analysis = None, _Analysis(self._peak_tflops, self._analysis.history)
            snapshot, launch = self._without_a_run(f"the run could not be analysed: {error!r}"), None
        if (snapshot.phase, launch) != self._phase:
            self._phase, self._phase_began_s = (snapshot.phase, launch), time.monotonic()
        return replace(snapshot, phase_s=time.monotonic() - self._phase_began_s)

    def _without_a_run(self, problem: str, may_start_later: bool = False) -> Snapshot:
        is_waiting = may_start_later and self._phase[0] is Phase.WAITING and self._run is None
        phase = Phase.WAITING if is_waiting else Phase.UNREADABLE
        return Snapshot(_INCONCLUSIVE, phase, problem=problem, history=self._analysis.history)

    def _look(self) -> tuple[Snapshot, str]:
        if self._run is None:
            run = self._run = FollowedRun(self._folders, self._launch)
            health = check_health(run.launches)
            stopped = [group for group in health.groups if group.position.state == "stopped"]
            run.begin_timing_silence({rank for group in stopped for rank in group.ranks})
        else:
            run = self._run
            run.look()
            health = check_health(run.launches)
        phase = phase_of(run.launches[-1], health)
        return run.checked(lambda: self._analysis.snapshot(run, health, phase)), run.launches[-1].name


class _Analysis:
    """What follows from the steps. It is redone only when they change."""

    def __init__(self, peak_tflops: float | None, history: Sequence[Step] = ()) -> None:
        self.history = list(history)
        self._peak_tflops = peak_tflops
        self._replay, self._findings = KeptReplay(), SteadyFindings()
        self._details: dict[str, Any] = {}
        self._gains: KeptGains = {}
        self._answers = KeptAnswers()
        self._first_launch: tuple[str, float] | None = None
        self._health_state: str | None = None
        #: A table that has its graph, and its rows.
        self._prepared: tuple[StepTable, Array] | None = None
        self._latest: Snapshot | None = None

    def snapshot(self, run: FollowedRun, health: Health, phase: Phase) -> Snapshot:
        first = run.launches[0]
        if (first.name, first.first.header.start_s) != self._first_launch:  # Another run has taken its place.
            if self._first_launch is not None:
                self.history = []
            self._first_launch = first.name, first.first.header.start_s
            self._replay, self._findings, self._details = KeptReplay(), SteadyFindings(), {}
            self._answers = KeptAnswers()
            self._prepared = self._latest = None
            self._gains = {}
        run.has_news |= health.state != self._health_state or self._latest is None
        self._health_state = health.state
        cannot_wait = self._latest is None or phase is Phase.ENDED
        prepared, self._prepared = self._prepared, None
        try:
            if run.has_news and (prepared is None or cannot_wait):
                prepared = self._prepare(run, health)
                # A large job's graph and its diagnosis each take as long as a refresh may.
                if is_large(*prepared) and not cannot_wait:
                    self._prepared, prepared = prepared, None
            if prepared is not None:
                self._latest = self._diagnose(*prepared, health, phase)
        except (StaleIndex, OSError, UserError):
            run.has_news = True
            raise
        latest = self._latest
        assert latest is not None and latest.summary is not None and latest.diagnosis is not None
        summary = replace(latest.summary, health=health)
        is_running = phase is not Phase.ENDED and not health.groups
        return replace(
            latest,
            verdict=judge(summary, latest.diagnosis),
            phase=phase,
            summary=summary,
            history=self.history,
            time_left_s=latest.time_left_s if is_running else None,
        )

    def _prepare(self, run: FollowedRun, health: Health) -> tuple[StepTable, Array]:
        table = run.table()
        rows = table.rows()
        if len(rows) and health.state == "running":
            settled = rows[table.steps[rows] <= settled_step(table)]
            rows = settled if len(settled) else rows[:1]
        self.history = extended_history(self.history, table, rows)
        names = {table.launches[index].name for index in set(table.launch_of.tolist())}
        self._details = table.kept_details = {
            name: own for name, own in self._details.items() if name in names
        }
        self._replay.attach(table, rows)
        return table, rows

    def _diagnose(self, table: StepTable, rows: Array, health: Health, phase: Phase) -> Snapshot:
        summary = with_predicted_gains(summarize(table, rows, self._peak_tflops, health), table, self._gains)
        has_ended = phase is Phase.ENDED
        diagnosis = diagnose(table, rows, None if has_ended else self._answers)
        diagnosis = self._findings.steadied(diagnosis, table, rows, has_ended)
        table.graph_source = table.kept_details = None  # A snapshot that is kept should not keep these.
        snapshot = Snapshot(_INCONCLUSIVE, phase, run=table, rows=rows, summary=summary, diagnosis=diagnosis)
        return with_figures(snapshot, self._peak_tflops)
