"""Asks torch about a stall, on a thread of its own, so that a call that hangs cannot stop the heartbeat."""

from __future__ import annotations

import threading
from typing import Any, Callable

from mindspeed_perf.runtime.device.errors import is_job_error
from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.runtime.recording import process_groups
from mindspeed_perf.runtime.recording.captures import Captures
from mindspeed_perf.runtime.recording.device_position import DevicePosition
from mindspeed_perf.runtime.recording.heartbeat import Heartbeat
from mindspeed_perf.runtime.recording.step import Step

_CLOSE_TIMEOUT_S = 1.0


class StallProbe:
    """Its thread starts at the first stall."""

    def __init__(self, heartbeat: Heartbeat, captures: Captures, unread: Callable[[], list[Step]]) -> None:
        self._heartbeat = heartbeat
        self._unread_steps = unread
        self._device = DevicePosition(captures)
        self._groups_guard = Guard("reading the process groups in a stall")
        self._recorder_guard = Guard("reading Flight Recorder in a stall")
        self._device_guard = Guard("asking the device in a stall")
        #: For the training thread to raise. An NPU reports an error only once, to whoever calls next.
        self._device_error: Exception | None = None
        #: Each stall has a dictionary of its own, so that a late answer cannot land in the next one's.
        self._answers: dict[str, Any] = {}
        self._stall: object = None
        self._asked = threading.Event()
        self._closed = False
        self._thread: threading.Thread | None = None

    def answers(self, beat: dict[str, Any]) -> dict[str, Any]:
        stall = None if beat["stack"] is None else beat["progress_s"]
        if stall != self._stall:
            self._stall, self._answers = stall, {}
        return dict(self._answers)

    def ask(self) -> None:
        """After the beat of a stall has been written."""
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="mindspeed_perf-stall", daemon=True)
            thread.start()
            self._thread = thread
        self._asked.set()

    def raise_device_error(self) -> None:
        if self._device_error is not None:
            error, self._device_error = self._device_error, None
            raise error

    def close(self) -> None:
        self._closed = True
        self._asked.set()
        if self._thread is not None:
            # A thread that is inside torch while Python shuts down can abort the process.
            self._thread.join(_CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        while not self._closed and self._asked.wait():
            self._asked.clear()
            if not self._closed:
                self._answer(self._answers)

    def _answer(self, answers: dict[str, Any]) -> None:
        earlier_answers = len(answers)
        answers["groups"] = self._groups_guard.attempt(process_groups.read_groups) or []
        answers["flight_recorder"] = self._recorder_guard.attempt(process_groups.read_flight_recorder) or []
        # Not in the first round: a query that hangs holds Python's lock, and the groups would be lost.
        if earlier_answers and (answers.get("device") or {}).get("state") != "error":
            answers["device"] = self._device_guard.attempt(self._ask_device)
        if len(answers) > earlier_answers:
            self._heartbeat.has_news = True

    def _ask_device(self) -> dict[str, Any] | None:
        try:
            return self._device.read(self._unread_steps())
        except Exception as error:
            if not is_job_error(error):
                raise
            self._device_error = self._device_error or error
            return {"state": "error", "error": type(error).__name__}
