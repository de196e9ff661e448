"""The thread that does all of a rank's file access, behind a bounded queue."""

from __future__ import annotations

import collections
import math
import os
import threading
import time
from typing import Any, Callable

from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.runtime.recording import naming, process
from mindspeed_perf.runtime.recording.dashboards import TensorBoardSink, WandbSink
from mindspeed_perf.runtime.recording.figures import Encoder
from mindspeed_perf.runtime.recording.files import DiskTrouble
from mindspeed_perf.runtime.recording.heartbeat import Heartbeat
from mindspeed_perf.runtime.recording.metrics_csv import CsvSink
from mindspeed_perf.runtime.recording.run_directory import RunDirectory
from mindspeed_perf.runtime.recording.sink import Sink
from mindspeed_perf.runtime.recording.stack_dumps import StackDumps
from mindspeed_perf.runtime.recording.stall_probe import StallProbe
from mindspeed_perf.runtime.recording.step import Step
from mindspeed_perf.runtime.store import default_store
from mindspeed_perf.schema.files import FORMAT_VERSION, STEPS_SUFFIX

MOST_QUEUED_STEPS = 2048
_MOST_QUEUED_SPANS = 200_000
# Waking for every step of a quick job would cost more than the writing.
_BATCH_S = 0.5
# A signal leaves a rank no time to write, so quick steps are written sooner, in pairs. Only in a job
# that is too small to load a shared file system.
_STEPS_THAT_WAKE, _SHORTEST_BATCH_S, _SMALL_JOB_RANKS = 2, 0.05, 8
CLOSE_TIMEOUT_S = 5.0


class Writer:
    def __init__(
        self,
        guard: Guard,
        launch: naming.LaunchName,
        header: dict[str, Any],
        heartbeat: Heartbeat,
        probe: StallProbe,
    ) -> None:
        self._guard = guard
        #: What ended the thread. It is for the training thread to turn recording off, between steps.
        self.error: Exception | None = None
        #: This rank's proposal, until the ranks have agreed.
        self.launch = launch
        #: Replaced whole when more is known.
        self.header = header
        #: File access for another feature, done whenever the thread wakes. It must not raise.
        self.on_wake: Callable[[naming.LaunchName], None] | None = None
        self._heartbeat = heartbeat
        self._probe, self._probe_guard = probe, Guard("the probe of a stall")
        self._dumps = StackDumps(heartbeat.stall_s)
        self._store = default_store()
        self._encoder = Encoder(time.time() - time.perf_counter())
        self._started_s = time.time()
        self._trouble = DiskTrouble(guard, launch.folder)
        # A guard for each, so that one that fails does not take the others with it.
        self._directory_guard, self._heartbeat_guard = Guard(RunDirectory.name), Guard("the heartbeat")
        self._wandb, self._wandb_guard = WandbSink(), Guard(WandbSink.name)
        self._sinks: list[tuple[Guard, Sink]] = []
        self._queue: collections.deque[Step | dict[str, Any]] = collections.deque()
        # One counter for each thread, so that neither needs a lock.
        self._spans_in = self._spans_out = 0
        self._cost_s = 0.0
        self._next_wake_s = 0.0 if header["world_size"] <= _SMALL_JOB_RANKS else math.inf
        self._closing, self._wake = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="mindspeed_perf-writer", daemon=True)
        self._thread.start()
        self._dumps.start()

    def put(self, item: Step | dict[str, Any]) -> None:
        """A step, or the line of an event. Never waits."""
        if len(self._queue) >= MOST_QUEUED_STEPS or self._spans_in - self._spans_out >= _MOST_QUEUED_SPANS:
            self._trouble.report("the disk does not keep up", lost_steps=int(isinstance(item, Step)))
            return
        if isinstance(item, Step):
            self._spans_in += len(item.spans) + len(item.details)
        self._queue.append(item)
        if len(self._queue) >= _STEPS_THAT_WAKE and time.monotonic() >= self._next_wake_s:
            self._next_wake_s = time.monotonic() + _SHORTEST_BATCH_S
            self._wake.set()

    def beat_now(self) -> None:
        self._heartbeat.has_news = True
        self._wake.set()

    def send_to_wandb(self, iteration: int) -> None:
        self._wandb_guard.attempt(self._wandb.send, iteration)

    def flush(self, timeout_s: float) -> None:
        """For a process that is about to die."""
        self._wake.set()
        deadline_s = time.monotonic() + timeout_s
        while self._queue and self._thread.is_alive() and time.monotonic() < deadline_s:
            time.sleep(0.01)

    def close(self, wait: bool) -> None:
        self._dumps.stop()
        self._closing.set()
        self._wake.set()
        if not wait:
            return
        self._thread.join(CLOSE_TIMEOUT_S)
        if self._thread.is_alive():
            self._trouble.report("the disk does not answer", lost_steps=len(self._queue))

    def _run(self) -> None:
        try:
            directory = self._open_sinks()
            try:
                self._serve(directory)
            finally:
                self._dumps.remove_empty_file()
                for guard, sink in self._sinks:
                    guard.attempt(sink.close)
        except Exception as error:
            self.error = error

    def _open_sinks(self) -> RunDirectory:
        own, rank = self.launch, self.header["rank"]
        self.launch = naming.agree(own, self._store, rank, self.header["world_size"], self._closing)
        self._store = None
        self._trouble.folder = self.launch.folder
        folder = naming.rank_folder(self.launch.folder, rank)
        if os.path.exists(os.path.join(folder, self.launch.name + STEPS_SUFFIX)):
            self.launch = self.launch._replace(name=own.name, agreed=False)  # A stale name from the store.
        directory = RunDirectory(folder, self.launch.name, self._guard, self._trouble)
        self._sinks = [
            (self._directory_guard, directory),
            (Guard(CsvSink.name), CsvSink(folder, self.header["model_name"], self._trouble)),
            (Guard(TensorBoardSink.name), TensorBoardSink()),
            (self._wandb_guard, self._wandb),
        ]
        return directory

    def _serve(self, directory: RunDirectory) -> None:
        first_keys = {"type": "run", "format": FORMAT_VERSION, "launch": self.launch.name}
        first_keys.update(agreed=self.launch.agreed, start_s=self._started_s)
        next_beat_s = 0.0
        spent_s = time.thread_time()
        while True:
            self._wake.clear()
            closing = self._closing.is_set()
            batch = list(self._queue)
            directory.header = {**first_keys, **self.header}
            self._write_steps([item for item in batch if isinstance(item, Step)])
            events = [item for item in batch if isinstance(item, dict)]
            if events:
                self._directory_guard.attempt(directory.write_events, events)
            for _ in batch:
                self._queue.popleft()
            if closing or self._heartbeat.has_news or time.monotonic() >= next_beat_s:
                self._heartbeat.has_news = False
                next_beat_s = time.monotonic() + self._heartbeat.interval_s
                self._directory_guard.attempt(directory.write_header)
                self._heartbeat_guard.attempt(self._beat, directory)
            if closing:
                return
            if (on_wake := self.on_wake) is not None:
                on_wake(self.launch)
            self._cost_s += time.thread_time() - spent_s
            spent_s = time.thread_time()
            self._wake.wait(min(_BATCH_S, self._heartbeat.interval_s))

    def _beat(self, directory: RunDirectory) -> None:
        heartbeat = self._heartbeat
        stack = self._dumps.take_held_lock_stack(directory.stacks_path, heartbeat.thread)
        if stack is not None:
            heartbeat.note_held_lock(stack)
        beat = heartbeat.read()
        if not self._directory_guard.active and beat["state"] != "failed":
            beat["state"] = "off"
        directory.write_heartbeat({**beat, **self._probe.answers(beat)})
        if beat["stack"] is not None and beat["state"] == "running":
            self._probe_guard.attempt(self._probe.ask)
        stalls, heartbeat.recovered_stalls = heartbeat.recovered_stalls, []
        if stalls:
            self._directory_guard.attempt(directory.write_events, stalls)

    def _write_steps(self, steps: list[Step]) -> None:
        if not steps:
            return
        # The writer's own time, which takes the interpreter's lock, is charged to the steps that follow it.
        share_s, self._cost_s = self._cost_s / len(steps), 0.0
        resident_bytes = process.resident_bytes()
        for step in steps:
            step.figures.overhead_ms = round((step.own_cost_s + share_s) * 1e3, 4)
            step.figures.host_rss_bytes = resident_bytes
            self._spans_out += len(step.spans) + len(step.details)
        finished = [self._encoder.encode(step) for step in steps]
        for guard, sink in self._sinks:
            guard.attempt(sink.write, finished)
        if not self._directory_guard.active:
            self._trouble.drop(len(steps))
