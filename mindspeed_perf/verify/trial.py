"""The order of the runs, what makes one unusable, and the verdict."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any, Callable, Sequence

from mindspeed_perf import __version__
from mindspeed_perf.runtime import guard
from mindspeed_perf.schema.errors import UserError
from mindspeed_perf.verify import comparison, events, witness
from mindspeed_perf.verify.launch import Launch, launch
from mindspeed_perf.verify.training_log import WARM_UP_LINES, TrainingLog

PASSED, MISMATCH, NOT_VERIFIED = "passed", "mismatch", "not verified"
# Of three runs of a noisy job, any one is the odd one out a third of the time.
_MOST_EXTRA_RUNS = 3
# So small a difference may be noise that two runs happened to round alike.
_ROUNDING = 1e-5
_VERY_NOISY = 0.01
_ENOUGH_LINES = 10
# Wider than a quiet device needs, since this one may be shared.
_EVENT_TOLERANCE = 0.05


class _Unusable(Exception):
    """The runs can prove nothing. The message has the cause and the fix."""


class Trial:
    def __init__(self, words: Sequence[str], rounds: int, folder: Path, show: Callable[[str], None]) -> None:
        self._words, self._rounds, self._folder, self._show = words, rounds, folder, show
        self._launches: list[Launch] = []
        self._problems: list[str] = []
        self._notes: list[str] = []

    def run(self) -> dict[str, Any]:
        found: dict[str, Any] = {"losses": None, "step_time": None, "events": None}
        try:
            losses = self._compare_losses()
        except _Unusable as error:
            self._problems.append(str(error))
            verdict = NOT_VERIFIED
        else:
            times = comparison.step_times(self._logs(on=False), self._logs(on=True))
            self._judge_losses(losses)
            found.update(losses=losses._asdict(), step_time=times and times._asdict())
            found["events"] = self._check_events()
            verdict = MISMATCH if self._problems else PASSED
        self._judge_patches()
        if verdict == PASSED and self._problems:
            verdict = NOT_VERIFIED
        last, facts = self._launches[-1], self._facts()
        return {
            "verdict": verdict,
            "problems": self._problems,
            "notes": self._notes,
            "versions": facts.get("versions", {"mindspeed_perf": __version__}),
            "device": facts.get("device"),
            "settings": facts.get("settings", {}),
            "runs": [
                {"package": "on" if run.on else "off", "exit_status": run.status, "log": str(run.log_path)}
                for run in self._launches
            ],
            **found,
            "patches": {str(rank["rank"]): rank["patches"] for rank in self._ranks()},
            "log_tail": last.tail if last.status or not last.log.losses else [],
        }

    def _compare_losses(self) -> comparison.Losses:
        planned = [False, *[True, False] * self._rounds]
        for number, on in enumerate(planned, 1):
            self._launch(on, f"run {number} of {len(planned)}")
        losses = comparison.losses(self._logs(on=False), self._logs(on=True))
        for number in range(1, _MOST_EXTRA_RUNS + 1):
            if losses.match or losses.on_difference is None:
                break
            if not losses.off_difference and losses.on_difference > _ROUNDING:
                break
            self._launch(False, f"extra run {number}, to tell a difference from noise")
            losses = comparison.losses(self._logs(on=False), self._logs(on=True))
        return losses

    def _launch(self, on: bool, title: str) -> None:
        switch = "on" if on else "off"
        title += f", package {switch}"
        self._show(title)
        folder = self._folder / f"{len(self._launches) + 1}-{switch}"
        run = launch(self._words, os.environ, on, folder, lambda progress: self._show(f"{title}: {progress}"))
        self._launches.append(run)
        _check_ending(run)
        _check_package(run)
        if not on:
            _check_baseline(run.log, self._launches[0].log)

    def _logs(self, on: bool) -> list[TrainingLog]:
        return [run.log for run in self._launches if run.on == on]

    def _ranks(self) -> list[dict[str, Any]]:
        """Of the run with the package on in which most went wrong; the latest if they are alike."""
        runs = [run.ranks for run in reversed(self._launches) if run.on]
        return max(
            runs,
            key=lambda ranks: sum(len(witness.patches_in(rank, guard.FAILED)) for rank in ranks),
            default=[],
        )

    def _facts(self) -> dict[str, Any]:
        ranks = [*self._ranks(), *self._launches[0].ranks]
        return next((rank for rank in ranks if rank["at_exit"]), {})

    def _judge_losses(self, losses: comparison.Losses) -> None:
        if not losses.match:
            self._problems.append(
                "The losses differ with the package on. Set MINDSPEED_PERF=0 in your jobs, and report this."
            )
        if losses.off_difference > _VERY_NOISY:
            self._notes.append(
                "Runs with the package off differ so much that a match proves little. "
                "Fix --seed, and pass --deterministic-mode or MindSpeed-LLM's --use-deter-comp."
            )
        lines = len(self._launches[0].log.step_ms)
        if lines < _ENOUGH_LINES:
            self._notes.append(
                f"Few iterations were logged ({lines}), and the first {WARM_UP_LINES} are not timed. "
                "Pass --log-interval 1, and train for 20 iterations or more."
            )

    def _judge_patches(self) -> None:
        ranks = self._ranks()
        failed = {name: None for rank in ranks for name in witness.patches_in(rank, guard.FAILED)}
        if failed:
            self._problems.append(
                f"Turned off after an error, and so not verified: {', '.join(failed)}. Please report this."
            )
        world_size = self._facts().get("world_size", 0)
        if 0 < len(ranks) < world_size:
            self._notes.append(
                f"Only {len(ranks)} of {world_size} ranks reported their patches. "
                "The others ran on another machine, or did not load the package."
            )

    def _check_events(self) -> dict[str, Any]:
        used = self._facts().get("device")
        if used is not None and used["kind"] == "cpu":
            return events.NO_EVENTS
        self._show("checking event timers")
        try:
            checked = events.measure_in_child(os.environ, self._folder / "events.log")
        except UserError as error:
            return {"error": str(error)}
        if used is not None and not checked["spans"]:
            return {"error": f"the job used {used['kind']}, which verify's own environment does not find"}
        if any(abs(row["ratio"] - 1) > _EVENT_TOLERANCE for row in checked["spans"]):
            self._problems.append(
                f"Event timers are more than {_EVENT_TOLERANCE:.0%} off the wall clock. "
                "Try again on an idle device, and report it if it stays."
            )
        return checked


def _check_ending(run: Launch) -> None:
    if run.status:
        how = f"exit status {run.status}" if run.status > 0 else f"signal {-run.status}"
        if run.on:
            raise _Unusable(
                f"The command failed with the package on ({how}), and had not with it off. "
                "Read the log; if the cause is not a setting of yours, report this."
            )
        raise _Unusable(f"The command failed with the package off ({how}). Read the log, and mend it first.")
    if not run.log.losses and not run.on:
        raise _Unusable(
            "No losses were found in the command's output. Pass --log-interval 1, and let Megatron's "
            "`iteration N/ M | ... | lm loss: ...` lines through: the last rank prints them, and the command "
            "must neither redirect them nor run in the background. A job that resumes at its end logs none."
        )


def _check_package(run: Launch) -> None:
    if not run.ranks:
        raise _Unusable(
            "The command never loaded the package, so the runs would be the same. Add `import "
            "mindspeed_perf.patch` to the entry script, or launch it with `-m mindspeed_perf run SCRIPT`. "
            "The job must run on this machine, and inherit the environment."
        )
    applied = any(witness.patches_in(rank, guard.APPLIED) for rank in run.ranks)
    if applied and not run.on:
        raise _Unusable(
            "The package was on in a run that had it off. Stop the command from setting MINDSPEED_PERF."
        )
    if run.on and not any(rank["at_exit"] for rank in run.ranks):
        raise _Unusable(
            "No process reported its patches. Let the script end normally, and not by os._exit()."
        )
    if run.on and not applied:
        raise _Unusable(
            "The package was loaded, but applied no patch. See the reasons under Patches, "
            "and `mindspeed-perf doctor`. The command must not set MINDSPEED_PERF itself."
        )


def _check_baseline(log: TrainingLog, first: TrainingLog) -> None:
    if not log.digits:
        raise _Unusable("Every loss is zero, infinite or NaN with the package off. Mend the job first.")
    difference, label = comparison.gap(first, log)
    if math.isinf(difference):
        raise _Unusable(
            f"Two runs with the package off did not log the same things (first: {label}). If one resumed "
            "from the other's checkpoint, drop --save; if one diverged, lower the learning rate."
        )
