"""Runs the command of `watch --on-alert`: once for each alert, in order, beside the watch."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
from typing import IO, Any, Callable, Mapping

from mindspeed_perf.schema.errors import UserError

TIME_LIMIT_S = 60.0
_MOST_WAITING = 20
_SHOWN_BYTES = 400
_SHELL_OPERATORS = frozenset(("|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"))


def command_words(command: str) -> list[str]:
    """A mistake shows now, and not at the first alert."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UserError(f"--on-alert: cannot split {command!r} into words: {error}") from error
    if not words:
        raise UserError("--on-alert: the command is empty")
    if shutil.which(words[0]) is None:
        problem = "is not an executable file" if os.path.exists(words[0]) else "was not found"
        raise UserError(f"--on-alert: {words[0]!r} {problem}")
    return words


def shell_operators(words: list[str]) -> list[str]:
    return [word for word in words if word in _SHELL_OPERATORS]


class AlertCommand:
    def __init__(self, words: list[str], tell: Callable[[str], None]) -> None:
        self._words, self._tell = words, tell
        self._waiting: queue.Queue[Mapping[str, Any] | None] = queue.Queue()
        self._process: subprocess.Popen[bytes] | None = None
        self._is_abandoned = False
        self._thread = threading.Thread(target=self._work, name="on-alert", daemon=True)
        self._thread.start()

    def send(self, alert: Mapping[str, Any]) -> None:
        if self._waiting.qsize() >= _MOST_WAITING:
            with contextlib.suppress(queue.Empty):
                self._waiting.get_nowait()
                self._tell("The --on-alert command cannot keep up, so the oldest waiting alert was dropped.")
        self._waiting.put(alert)

    def close(self, patience_s: float) -> None:
        """Waits that long for the alerts that are on their way, then ends the command."""
        self._waiting.put(None)
        try:
            self._thread.join(patience_s)
        finally:
            if self._thread.is_alive():
                self._is_abandoned = True
                self._kill()
                self._tell("The watch ended before the --on-alert command had handled every alert.")

    def _work(self) -> None:
        while (alert := self._waiting.get()) is not None and not self._is_abandoned:
            try:
                failure = self._run(alert)
            except OSError as error:
                failure = f"could not start: {error}"
            if failure and not self._is_abandoned:
                self._tell(f"The --on-alert command for '{alert['event']}' {failure}")

    def _run(self, alert: Mapping[str, Any]) -> str | None:
        # Files, unlike pipes, block nobody if the command reads nothing or leaves a child behind.
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as printed:
            given.write(json.dumps(alert).encode() + b"\n")
            given.seek(0)
            self._process = process = subprocess.Popen(
                self._words, stdin=given, stdout=printed, stderr=printed, start_new_session=True
            )
            try:
                status = process.wait(TIME_LIMIT_S)
            except subprocess.TimeoutExpired:
                self._kill()
                return f"was ended after {TIME_LIMIT_S:g} s{_last_words(printed)}"
            finally:
                self._process = None
            if status == 0:
                return None
            ending = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
            return ending + _last_words(printed)

    def _kill(self) -> None:
        if (process := self._process) is not None:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait(1)


def _last_words(printed: IO[bytes]) -> str:
    printed.seek(max(0, printed.seek(0, os.SEEK_END) - _SHOWN_BYTES))
    text = " ".join(printed.read().decode(errors="replace").split())
    return f": {text}" if text else "."
