"""The thread that does all of a rank's file access, behind a bounded queue."""

from __future__ import annotations

import collections
import os
import threading
import time
from typing import Any, Callable

from mindspeed_perf.runtime import notices
from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.runtime.recording import naming
from mindspeed_perf.runtime.recording.figures import Encoder, Step
from mindspeed_perf.runtime.recording.files import RankFiles
from mindspeed_perf.runtime.recording.heartbeat import Heartbeat
from mindspeed_perf.runtime.recording.settings import DISK_MB
from mindspeed_perf.runtime.store import default_store
from mindspeed_perf.schema.files import FORMAT_VERSION, STEPS_SUFFIX
from mindspeed_perf.schema.spans import COMMUNICATION_KEYS

MOST_QUEUED_STEPS = 2048
_MOST_QUEUED_SPANS = 200_000
# Waking for every step of a quick job would cost more than the writing.
_BATCH_S = 0.5
CLOSE_TIMEOUT_S = 5.0
_BUSY_KINDS = ("forward", "backward", "optimizer")


class Writer:
    def __init__(
        self,
        guard: Guard,
        launch: naming.LaunchName,
        header: dict[str, Any],
        heartbeat: Heartbeat,
        on_figures: Callable[[dict[str, Any]], None],
    ) -> None:
        self._guard = guard
        #: What ended the thread. It is for the training thread to turn recording off, between steps.
        self.error: Exception | None = None
        self._launch = launch
        self._heartbeat = heartbeat
        self._on_figures = on_figures
        self._store = default_store()
        self._encoder = Encoder(time.time() - time.perf_counter())
        self._started_s = time.time()
        #: Replaced whole when more is known, and then written again.
        self.header = header
        self._written_header: dict[str, Any] | None = None
        self._written_names = 0
        self._queue: collections.deque[Step | dict[str, Any]] = collections.deque()
        # One counter for each thread, so that neither needs a lock.
        self._spans_in = self._spans_out = 0
        self._warned = False
        self._cost_s = 0.0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="mindspeed_perf-writer", daemon=True)
        self._thread.start()

    def put(self, item: Step | dict[str, Any]) -> None:
        """Never waits."""
        if len(self._queue) >= MOST_QUEUED_STEPS or self._spans_in - self._spans_out >= _MOST_QUEUED_SPANS:
            self._drop("the disk does not keep up")
            return
        self._spans_in += len(item.spans) if isinstance(item, Step) else 0
        self._queue.append(item)

    def flush(self, timeout_s: float) -> None:
        """For a process that is about to die."""
        deadline_s = time.monotonic() + timeout_s
        while self._queue and self._thread.is_alive() and time.monotonic() < deadline_s:
            time.sleep(0.01)

    def close(self, wait: bool) -> None:
        self._closing.set()
        if not wait:
            return
        self._thread.join(CLOSE_TIMEOUT_S)
        if self._thread.is_alive():
            self._drop("the disk does not answer", len(self._queue))

    def _drop(self, cause: object, count: int = 1) -> None:
        self._guard.count("dropped_steps", count)
        if not self._warned:
            self._warned = True
            notices.warn(
                f"cannot write to {self._launch.folder} ({cause}); records are dropped, training goes on"
            )

    def _dropped(self) -> int:
        return int(self._guard.counters.get("dropped_steps", 0))

    def _run(self) -> None:
        try:
            files = self._open()
            try:
                self._serve(files)
            finally:
                files.close()
        except Exception as error:
            self.error = error

    def _open(self) -> RankFiles:
        rank = self.header["rank"]
        own = self._launch
        self._launch = naming.agree(own, self._store, rank, self.header["world_size"], self._closing)
        self._store = None
        folder = os.path.join(self._launch.folder, f"rank-{rank:05d}")
        if os.path.exists(os.path.join(folder, self._launch.name + STEPS_SUFFIX)):
            self._launch = self._launch._replace(name=own.name, agreed=False)  # A stale name from the store.
        return RankFiles(folder, self._launch.name, self.header["model_name"], int(DISK_MB.read() * 2**20))

    def _serve(self, files: RankFiles) -> None:
        next_beat_s = 0.0
        spent_s = time.thread_time()
        while True:
            closing = self._closing.is_set()
            batch = list(self._queue)
            if batch:
                self._write(files, batch)
                for _ in batch:
                    self._queue.popleft()
            if closing or time.monotonic() >= next_beat_s:
                next_beat_s = time.monotonic() + self._heartbeat.interval_s
                self._beat(files)
            if closing:
                return
            self._cost_s += time.thread_time() - spent_s
            spent_s = time.thread_time()
            self._closing.wait(min(_BATCH_S, self._heartbeat.interval_s))

    def _beat(self, files: RankFiles) -> None:
        try:
            self._write_lines(files, [])
            files.write_heartbeat({**self._heartbeat.read(), "dropped_steps": self._dropped()})
        except OSError as error:
            self._drop(error, 0)

    def _write(self, files: RankFiles, batch: list[Step | dict[str, Any]]) -> None:
        steps = [item for item in batch if isinstance(item, Step)]
        # The writer's own time, which takes the interpreter's lock, is charged to the steps that follow it.
        share_s, self._cost_s = (self._cost_s / len(steps), 0.0) if steps else (0.0, self._cost_s)
        encoded = [self._encoder.encode(step) for step in steps]
        self._spans_out += sum(len(step.spans) for step in steps)
        for step, (line, packed) in zip(steps, encoded):
            line["overhead_ms"] = round((step.own_cost_s + share_s) * 1e3, 4)
            line["dropped_steps"] = self._dropped()
            try:
                line["spans"] = files.write_spans(packed)
            except OSError as error:
                self._drop(error, 0)
        lines = [line for line, _ in encoded]
        try:
            self._write_lines(files, [*lines, *(item for item in batch if isinstance(item, dict))])
            self._guard.count("steps", len(lines))
        except OSError as error:
            self._drop(error, len(lines))
        for line in lines:
            self._on_figures(line)
        try:
            files.write_metrics([_metrics_row(line) for line in lines])
        except OSError as error:
            self._drop(error, 0)

    def _write_lines(self, files: RankFiles, lines: list[dict[str, Any]]) -> None:
        header, names = self.header, self._encoder.names
        if len(names) > self._written_names:
            lines.insert(
                0, {"type": "names", "first": self._written_names, "names": names[self._written_names :]}
            )
        if header is not self._written_header:
            launch = {"launch": self._launch.name, "agreed": self._launch.agreed, "start_s": self._started_s}
            lines.insert(0, {"type": "run", "format": FORMAT_VERSION, **launch, **header})
        files.write_lines(*lines)
        self._written_header, self._written_names = header, len(names)


def _metrics_row(line: dict[str, Any]) -> list[Any]:
    host, device = line["host_ms"], line["device_ms"]
    read_ms, batch_ms = host.get("data"), host.get("batch")
    prep_ms = None if batch_ms is None else round(max(0.0, batch_ms - (read_ms or 0.0)), 3)
    parts = [device[kind] for kind in (*_BUSY_KINDS, *COMMUNICATION_KEYS) if kind in device]
    exec_ms = None if not parts or None in parts else round(sum(parts), 3)
    return [line["step"], read_ms, prep_ms, exec_ms, line["step_ms"], line["loss"]]
