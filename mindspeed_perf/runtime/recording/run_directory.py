"""The sink for one rank's folder of the run directory, for one launch."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any, ClassVar, Sequence

from mindspeed_perf.runtime import notices
from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.runtime.recording import files
from mindspeed_perf.runtime.recording.segments import Segments
from mindspeed_perf.runtime.recording.settings import DISK_MB
from mindspeed_perf.runtime.recording.sink import FinishedStep
from mindspeed_perf.schema.details import Group
from mindspeed_perf.schema.files import HEARTBEAT_SUFFIX, STEPS_SUFFIX
from mindspeed_perf.schema.index import INDEX_SUFFIX, IndexBuilder
from mindspeed_perf.schema.stack_dumps import STACKS_SUFFIX


class RunDirectory:
    name: ClassVar[str] = "output to the run directory"

    def __init__(self, folder: str, launch: str, guard: Guard, trouble: files.DiskTrouble) -> None:
        self._guard = guard
        self._trouble = trouble
        self._stem = os.path.join(folder, launch)
        self._segments = Segments(folder, launch, int(DISK_MB.read() * 2**20))
        self._heartbeat = files.HeartbeatFile(self._stem + HEARTBEAT_SUFFIX)
        self.stacks_path = self._stem + STACKS_SUFFIX
        #: The `run` line. It is written again whenever it has changed.
        self.header: dict[str, Any] = {}
        self._names: Sequence[str] = ()
        self._groups: Sequence[Group] = ()
        # What the step file holds.
        self._written_header: dict[str, Any] | None = None
        self._written_names = self._written_groups = self._written_steps = 0
        self._index = _Index(self._stem + INDEX_SUFFIX)
        self._unnoted_loss: int | None = None

    def write(self, steps: Sequence[FinishedStep]) -> None:
        lines = []
        for step in steps:
            self._names, self._groups = step.names, step.groups
            line = step.figures.to_json()
            try:
                line["spans"], details = self._segments.write(step.spans, step.details)
                if details is not None:
                    line["details"] = details
            except OSError as error:
                self._trouble.report(error)
            lines.append(line)
        try:
            self._append(lines)
        except OSError as error:
            self._trouble.report(error, lost_steps=len(lines))
        else:
            self._written_steps += len(lines)
            self._guard.count("steps", len(lines))

    def write_events(self, events: list[dict[str, Any]]) -> None:
        try:
            self._append(events)
        except OSError as error:
            self._trouble.report(error)

    def write_header(self) -> None:
        """If it has changed or been deleted, since a job that hangs has no step to bring it along."""
        if self.header != self._written_header or not os.path.exists(self._heartbeat.path):
            self.write_events([])

    def write_heartbeat(self, beat: dict[str, Any]) -> None:
        try:
            self._heartbeat.write({**beat, "dropped_steps": self._trouble.dropped_steps})
        except OSError as error:
            self._trouble.report(error)

    def close(self) -> None:
        self._index.finish()

    def _append(self, lines: list[dict[str, Any]]) -> None:
        path = self._stem + STEPS_SUFFIX
        with files.appending(path, may_create=True) as (descriptor, size):
            if size == 0:
                self._begin_step_file()
            for line in lines:
                if line["type"] == "step":
                    line["dropped_steps"] = self._trouble.dropped_steps
            lines = [*self._unwritten_context(), *lines]
            texts = [files.json_line(line) for line in lines]
            offset = files.write_lines(descriptor, size, b"".join(texts))
        self._written_header, self._unnoted_loss = self.header, None
        self._written_names, self._written_groups = len(self._names), len(self._groups)
        self._index.add(offset, texts, lines)

    def _begin_step_file(self) -> None:
        if self._written_header is not None:
            self._trouble.drop(self._written_steps)
            self._unnoted_loss = self._written_steps
            notices.advise(f"the records in {self._trouble.folder} were deleted; new ones are being written")
        self._written_header = None
        self._written_names = self._written_groups = self._written_steps = 0
        self._index = _Index(self._stem + INDEX_SUFFIX)

    def _unwritten_context(self) -> list[dict[str, Any]]:
        """The lines without which the others cannot be understood."""
        lines = [] if self.header == self._written_header else [self.header]
        if len(self._names) > self._written_names:
            names = self._names[self._written_names :]
            lines.append({"type": "names", "first": self._written_names, "names": names})
        if len(self._groups) > self._written_groups:
            groups = [group._asdict() for group in self._groups[self._written_groups :]]
            lines.append({"type": "groups", "first": self._written_groups, "groups": groups})
        if self._unnoted_loss is not None:
            lines.append({"type": "lost", "time_s": round(time.time(), 3), "steps": self._unnoted_loss})
        return lines


class _Index:
    """It stops at the first surprise and costs no warning, because readers index the rest themselves."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._builder: IndexBuilder | None = IndexBuilder()
        self._indexed_bytes = self._size = 0

    def add(self, offset: int, texts: list[bytes], lines: list[dict[str, Any]]) -> None:
        if self._builder is None or offset != self._indexed_bytes:
            self._builder = None
            return
        self._indexed_bytes += sum(map(len, texts))
        entries = b"".join(map(self._builder.add, texts, lines))
        if entries or offset == 0:
            self._write(entries, is_new=offset == 0)

    def finish(self) -> None:
        if self._builder is not None and self._indexed_bytes:
            self._write(self._builder.finish(), is_new=False)

    def _write(self, entries: bytes, is_new: bool) -> None:
        builder, self._builder = self._builder, None
        with contextlib.suppress(OSError):
            if is_new:
                files.create(self._path)
            with files.appending(self._path) as (descriptor, size):
                if size != self._size:
                    return
                files.write_all(descriptor, entries)
            self._builder, self._size = builder, size + len(entries)
