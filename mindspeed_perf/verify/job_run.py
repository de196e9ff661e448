"""One run of the user's command, with the package off or on."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Sequence

from mindspeed_perf.runtime import settings
from mindspeed_perf.stacks.training_log import TrainingLog
from mindspeed_perf.verify import processes
from mindspeed_perf.verify.rank_report import RankReport, read_reports


@dataclass
class JobRun:
    package_on: bool
    exit_status: int
    log: TrainingLog
    log_path: Path
    ranks: list[RankReport]


def run_job(command: Sequence[str], package_on: bool, folder: Path, show: Callable[[str], None]) -> JobRun:
    """`folder` is created, and takes the log and the recording. `show` is told each logged iteration."""
    folder.mkdir()
    env = {
        **os.environ,
        settings.ENABLED.variable: "1" if package_on else "0",
        settings.VERIFY_FOLDER.variable: str(folder),
        "PYTHONUNBUFFERED": "1",
    }
    log, log_path = TrainingLog(), folder / "output.log"

    def read(line: str) -> None:
        if iteration := log.read(line):
            show(f"iteration {iteration.number}/{iteration.total}")

    exit_status = processes.run(command, env, log_path, read)
    return JobRun(package_on, exit_status, log, log_path, read_reports(folder))
