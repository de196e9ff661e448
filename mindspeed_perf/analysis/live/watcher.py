"""Looks at a run again and again."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from typing import Sequence

from mindspeed_perf.analysis.diagnosis import diagnose
from mindspeed_perf.analysis.live.figures import latest_steps, with_figures
from mindspeed_perf.analysis.live.phase import phase_of
from mindspeed_perf.analysis.live.snapshot import Phase, Snapshot
from mindspeed_perf.analysis.sources.run import Run
from mindspeed_perf.analysis.summary import summarize
from mindspeed_perf.analysis.verdict import State, Verdict, judge
from mindspeed_perf.schema.errors import UserError


class Watcher:
    def __init__(
        self,
        folders: Sequence[str | os.PathLike[str]],
        launch: str | None = None,
        peak_tflops: float | None = None,
    ) -> None:
        self._folders, self._launch, self._peak_tflops = folders, launch, peak_tflops
        self._latest = Snapshot(Verdict(State.INCONCLUSIVE), Phase.WAITING)
        self._phase_began_s = time.monotonic()

    def refresh(self) -> Snapshot:
        """A bad or missing directory gives an inconclusive snapshot."""
        try:
            snapshot = self._look()
        except (UserError, OSError) as error:
            phase = Phase.WAITING if self._latest.phase is Phase.WAITING else Phase.UNREADABLE
            snapshot = Snapshot(
                Verdict(State.INCONCLUSIVE), phase, problem=str(error), history=self._latest.history
            )
        if snapshot.phase is not self._latest.phase:
            self._phase_began_s = time.monotonic()
        self._latest = replace(snapshot, phase_s=time.monotonic() - self._phase_began_s)
        return self._latest

    def _look(self) -> Snapshot:
        run = Run(self._folders, self._launch).overview()
        rows = run.rows()
        summary, diagnosis = summarize(run, rows, self._peak_tflops), diagnose(run, rows)
        snapshot = Snapshot(
            judge(summary, diagnosis),
            phase_of(run.launches[-1], summary.health),
            run=run,
            rows=rows,
            summary=summary,
            diagnosis=diagnosis,
            history=latest_steps(run),
        )
        return with_figures(snapshot, self._peak_tflops)
