"""One run of a command, with the package off or on."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from mindspeed_perf.runtime import settings
from mindspeed_perf.verify import processes, witness
from mindspeed_perf.verify.log_tail import LogTail
from mindspeed_perf.verify.training_log import TrainingLog

_TAIL_LINES = 15


class Launch(NamedTuple):
    on: bool
    status: int
    log: TrainingLog
    log_path: Path
    tail: list[str]
    #: What each rank said of itself; see `witness`.
    ranks: list[dict[str, Any]]


def launch(
    words: Sequence[str],
    env: Mapping[str, str],
    on: bool,
    folder: Path,
    show: Callable[[str], None] | None = None,
    timeout_s: float | None = None,
) -> Launch:
    """`folder` is created, and takes the log and the recording. `show` is told each logged iteration."""
    folder.mkdir()
    ours = {settings.ENABLED.variable: str(int(on)), settings.VERIFY_FOLDER.variable: str(folder)}
    log, log_path = TrainingLog(), folder / "output.log"
    tail = LogTail(_TAIL_LINES)

    def read(line: str) -> None:
        tail.read(line)
        shown = log.progress
        log.read(line)
        if show is not None and log.progress != shown:
            show(log.progress)

    status = processes.run(words, {**env, **ours, "PYTHONUNBUFFERED": "1"}, log_path, read, timeout_s)
    return Launch(on, status, log, log_path, list(tail.lines), witness.read(folder))
