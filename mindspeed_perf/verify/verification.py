"""The order of the runs, what makes one unusable, and the verdict."""

from __future__ import annotations

import enum
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Sequence

from mindspeed_perf.runtime import guard
from mindspeed_perf.stacks import checkpoint_flags
from mindspeed_perf.stacks.training_log import (
    LOG_EVERY_ITERATION,
    MAKE_DETERMINISTIC,
    WARM_UP_LINES,
    TrainingLog,
)
from mindspeed_perf.verify import comparison, events
from mindspeed_perf.verify.job_run import JobRun, run_job
from mindspeed_perf.verify.rank_report import RankReport

# Of three runs of a noisy job, any one is the odd one out a third of the time.
_MOST_EXTRA_RUNS = 3
# So small a difference may be noise that two runs happened to round alike.
_ROUNDING = 1e-5
_VERY_NOISY = 0.01
_ENOUGH_LINES = 10
# Wider than a quiet device needs, since this one may be shared.
_EVENT_TOLERANCE = 0.05


class Verdict(enum.Enum):
    PASSED = "passed"
    MISMATCH = "mismatch"
    NOT_VERIFIED = "not verified"


@dataclass
class Result:
    verdict: Verdict
    problems: list[str]
    notes: list[str]
    runs: list[JobRun]
    #: The versions, device and settings that the job saw.
    job: RankReport
    ranks: list[RankReport]
    #: These three are None if the runs could not be compared.
    losses: comparison.Losses | None
    step_time: comparison.StepTimes | None
    event_timers: events.Checked | events.NotChecked | None

    @property
    def log_tail(self) -> list[str]:
        """The end of the last log, if that run went wrong."""
        last = self.runs[-1]
        return list(last.log.tail) if last.exit_status or not last.log.losses else []


class _Unusable(Exception):
    """The runs can prove nothing. The message has the cause and the fix."""


class Verification:
    def __init__(
        self, command: Sequence[str], rounds: int, folder: Path, show: Callable[[str], None]
    ) -> None:
        self._command, self._rounds, self._folder, self._show = command, rounds, folder, show
        self._runs: list[JobRun] = []
        self._problems: list[str] = []
        self._notes: list[str] = []

    def run(self) -> Result:
        losses = step_time = event_timers = None
        try:
            losses = self._compare_losses()
        except _Unusable as error:
            self._problems.append(str(error))
            verdict = Verdict.NOT_VERIFIED
        else:
            self._judge_losses(losses)
            step_time = comparison.step_times(self._logs(on=False), self._logs(on=True))
            event_timers = self._check_events()
            verdict = Verdict.MISMATCH if self._problems else Verdict.PASSED
        self._judge_patches()
        if verdict is Verdict.PASSED and self._problems:
            verdict = Verdict.NOT_VERIFIED
        job, ranks = self._job(), self._ranks()
        return Result(
            verdict, self._problems, self._notes, self._runs, job, ranks, losses, step_time, event_timers
        )

    def _compare_losses(self) -> comparison.Losses:
        planned = [False] + [True, False] * self._rounds
        for number, on in enumerate(planned, 1):
            self._run_job(on, f"run {number} of {len(planned)}")
        losses = comparison.losses(self._logs(on=False), self._logs(on=True))
        for number in range(1, _MOST_EXTRA_RUNS + 1):
            if losses.match or losses.on_difference is None:
                break
            if not losses.off_difference and losses.on_difference > _ROUNDING:
                break
            self._run_job(False, f"extra run {number}, to tell a difference from noise")
            losses = comparison.losses(self._logs(on=False), self._logs(on=True))
        return losses

    def _run_job(self, on: bool, title: str) -> None:
        switch = "on" if on else "off"
        title += f", package {switch}"
        self._show(title)
        folder = self._folder / f"{len(self._runs) + 1}-{switch}"
        run = run_job(self._command, on, folder, lambda progress: self._show(f"{title}: {progress}"))
        self._runs.append(run)
        _check_ending(run)
        _check_package(run)
        if not on:
            _check_baseline(run.log, self._runs[0].log)

    def _logs(self, on: bool) -> list[TrainingLog]:
        return [run.log for run in self._runs if run.package_on == on]

    def _ranks(self) -> list[RankReport]:
        """Of the run with the package on in which most went wrong; the latest if they are alike."""
        runs = [run.ranks for run in reversed(self._runs) if run.package_on]
        return max(runs, key=lambda ranks: len(_failed_patches(ranks)), default=[])

    def _job(self) -> RankReport:
        reports = [*self._ranks(), *self._runs[0].ranks]
        return next((report for report in reports if report.at_exit), RankReport(rank=0))

    def _judge_losses(self, losses: comparison.Losses) -> None:
        if not losses.match:
            self._problems.append(
                "The losses differ with the package on. Set MINDSPEED_PERF=0 in your jobs, and report this."
            )
        if losses.off_difference > _VERY_NOISY:
            self._notes.append(
                f"Runs with the package off differ so much that a match proves little. {MAKE_DETERMINISTIC}"
            )
        lines = len(self._runs[0].log.step_ms)
        if lines < _ENOUGH_LINES:
            self._notes.append(
                f"Few iterations were logged ({lines}), and the first {WARM_UP_LINES} are not timed. "
                f"Pass {LOG_EVERY_ITERATION}, and train for 20 iterations or more."
            )

    def _judge_patches(self) -> None:
        ranks = self._ranks()
        failed = sorted(set(_failed_patches(ranks)))
        if failed:
            self._problems.append(
                f"Turned off after an error, and so not verified: {', '.join(failed)}. Please report this."
            )
        world_size = self._job().world_size
        if 0 < len(ranks) < world_size:
            self._notes.append(
                f"Only {len(ranks)} of {world_size} ranks reported their patches. "
                "The others ran on another machine, or did not load the package."
            )

    def _check_events(self) -> events.Checked | events.NotChecked:
        used = self._job().device
        if used is not None and used.kind == "cpu":
            return events.NO_EVENTS
        self._show("checking event timers")
        checked = events.measure_in_child(os.environ, self._folder / "events.log")
        if isinstance(checked, events.NotChecked):
            return checked
        if used is not None and not checked.spans:
            return events.NotChecked(
                f"the job used {used.kind}, which verify's own environment does not find"
            )
        if any(abs(span.ratio - 1) > _EVENT_TOLERANCE for span in checked.spans):
            self._problems.append(
                f"Event timers are more than {_EVENT_TOLERANCE:.0%} off the wall clock. "
                "Try again on an idle device, and report it if it stays."
            )
        return checked


def _failed_patches(ranks: list[RankReport]) -> list[str]:
    return [name for rank in ranks for name in rank.patches_in(guard.FAILED)]


def _check_ending(run: JobRun) -> None:
    if run.exit_status:
        how = f"exit status {run.exit_status}" if run.exit_status > 0 else f"signal {-run.exit_status}"
        if run.package_on:
            raise _Unusable(
                f"The command failed with the package on ({how}), and had not with it off. "
                "Read the log; if the cause is not a setting of yours, report this."
            )
        raise _Unusable(f"The command failed with the package off ({how}). Read the log, and fix it first.")
    if not run.log.losses and not run.package_on:
        raise _Unusable(
            f"No losses were found in the command's output. Pass {LOG_EVERY_ITERATION}, and let Megatron's "
            "`iteration N/ M | ... | lm loss: ...` lines through: the last rank prints them, and the command "
            "must neither redirect them nor run in the background. A job that resumes at its end logs none."
        )


def _check_package(run: JobRun) -> None:
    if not run.ranks:
        raise _Unusable(
            "The command never loaded the package, so the runs would be the same. Add `import "
            "mindspeed_perf.patch` to the entry script, or launch it with `-m mindspeed_perf run SCRIPT`. "
            "The job must run on this machine, and inherit the environment."
        )
    applied = any(rank.patches_in(guard.APPLIED) for rank in run.ranks)
    if applied and not run.package_on:
        raise _Unusable(
            "The package was on in a run that had it off. Stop the command from setting MINDSPEED_PERF."
        )
    if run.package_on and not any(rank.at_exit for rank in run.ranks):
        raise _Unusable(
            "No process reported its patches. Let the script end normally, and not by os._exit()."
        )
    if run.package_on and not applied:
        raise _Unusable(
            "The package was loaded, but applied no patch. See the reasons under Patches, "
            "and `mindspeed-perf doctor`. The command must not set MINDSPEED_PERF itself."
        )


def _check_baseline(log: TrainingLog, first: TrainingLog) -> None:
    if not log.digits:
        raise _Unusable("Every loss is zero, infinite or NaN with the package off. Fix the job first.")
    difference, label = comparison.largest_difference(first, log)
    if math.isinf(difference):
        raise _Unusable(
            f"Two runs with the package off did not log the same things (first: {label}). If one resumed "
            f"from the other's checkpoint, drop {checkpoint_flags.SAVE}; "
            "if one diverged, lower the learning rate."
        )
