"""Keeps the page fresh. A large job's page takes seconds, so a child process writes it."""

from __future__ import annotations

import math
import multiprocessing
import signal
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Callable

from mindspeed_perf.analysis.live.snapshot import Snapshot, Step
from mindspeed_perf.report import page
from mindspeed_perf.report.verdict import VerdictText
from mindspeed_perf.report.watch.texts import verdict_sentence
from mindspeed_perf.schema.errors import UserError

# So that the page takes at most a fifth of a core. A new verdict does not wait.
_PAUSE_IN_WRITE_TIMES = 5
# Without a new step, only the page's age and that of a stall move.
_IDLE_PAUSE_S = 10.0
_LONGEST_WRITE_S = 120.0


class FreshPage:
    def __init__(self, path: str, title: str, tell: Callable[[str], None]) -> None:
        """`title` is for a page without a run. `tell` gets a sentence when a write begins to fail."""
        self._path, self._title, self._tell = path, title, tell
        self._child: tuple[BaseProcess, Connection] | None = None
        self._written: object = None
        self._last_step: Step | None = None
        self._began_s, self._cpu_s = -math.inf, 0.0
        self._error: str | None = None

    def update(self, snapshot: Snapshot) -> None:
        if not self._is_idle():
            return
        state, now_s = (snapshot.verdict, snapshot.phase), time.monotonic()
        pause_s = _PAUSE_IN_WRITE_TIMES * self._cpu_s
        if snapshot.last_step == self._last_step:
            pause_s = max(pause_s, _IDLE_PAUSE_S)
        if state == self._written and now_s - self._began_s < pause_s:
            return
        is_first = self._written is None
        self._written, self._last_step, self._began_s = state, snapshot.last_step, now_s
        if is_first:  # Here, so that a wrong path ends the command.
            self._write(snapshot)
            return
        try:
            self._start_child(snapshot)
        except OSError as error:
            self._note(f"cannot write {self._path}: {error}")

    def close(self) -> None:
        if self._child is not None:
            process, outcome = self._child
            self._child = None
            process.terminate()  # It removes its draft.
            process.join(1.0)
            process.kill()
            outcome.close()

    def _start_child(self, snapshot: Snapshot) -> None:
        outcome, sender = multiprocessing.Pipe(duplex=False)
        # A fork needs no copy of the run, and keeps it as it is while the next refresh goes on.
        fork = multiprocessing.get_context("fork")
        process = fork.Process(target=self._write_in_child, args=(snapshot, sender), daemon=True)
        with sender:
            process.start()
        self._child = process, outcome

    def _is_idle(self) -> bool:
        if self._child is None:
            return True
        _, outcome = self._child
        error = f"cannot write {self._path}: the process that writes it was killed, or took too long"
        if outcome.poll():
            with suppress(EOFError):
                self._cpu_s, error = outcome.recv()
        elif time.monotonic() - self._began_s < _LONGEST_WRITE_S:
            return False
        self.close()
        self._note(error)
        return True

    def _note(self, error: str | None) -> None:
        if error is not None and error != self._error:
            self._tell(f"The page is out of date: {error}")
        self._error = error

    def _write_in_child(self, snapshot: Snapshot, sender: Connection) -> None:
        began_s, error = time.process_time(), None
        with suppress(KeyboardInterrupt, BrokenPipeError):
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            try:
                self._write(snapshot)
            except Exception as failure:  # As when the run's files vanish. The next write may do better.
                is_worded = isinstance(failure, UserError)
                error = str(failure) if is_worded else f"cannot write {self._path}: {failure!r}"
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            sender.send((time.process_time() - began_s, error))

    def _write(self, snapshot: Snapshot) -> None:
        run, rows, summary, diagnosis = snapshot.run, snapshot.rows, snapshot.summary, snapshot.diagnosis
        if run is None or rows is None or summary is None or diagnosis is None:
            verdict = VerdictText(snapshot.verdict.state, verdict_sentence(snapshot))
            page.write_without_run(self._path, self._title, verdict)
        else:
            page.write(self._path, run, rows, summary, diagnosis, is_live=True)
