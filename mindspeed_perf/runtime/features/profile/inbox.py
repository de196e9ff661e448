"""A rank's look for a request, and the limit on its traces. It all runs on the writer's thread."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import shutil
import time
from pathlib import Path

from mindspeed_perf.runtime import notices
from mindspeed_perf.runtime.recording.naming import LaunchName, rank_folder
from mindspeed_perf.schema import profiles
from mindspeed_perf.schema.files import HEARTBEAT_SUFFIX
from mindspeed_perf.schema.profiles import Request

MOST_TRACES, MOST_TRACE_BYTES = 4, 2**30
_OLDEST_REQUEST_S = 600
_REMEMBERED_REQUESTS = 64


class Inbox:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        #: None once it is withdrawn.
        self.request: Request | None = None
        #: It is for the training thread to turn the feature off, since only that can stop a profiler.
        self.error: Exception | None = None
        self.has_new_trace = False
        self._next_look_s = -math.inf
        self._file_version: tuple[int, ...] | None = None
        self._seen_ids: collections.deque[str] = collections.deque(maxlen=_REMEMBERED_REQUESTS)

    def look(self, launch: LaunchName) -> None:
        if time.monotonic() < self._next_look_s or self.error is not None:
            return
        self._next_look_s = time.monotonic() + profiles.POLL_S
        try:
            self._read(launch)
            if self.has_new_trace:
                self.has_new_trace = False
                _remove_old_traces(Path(rank_folder(launch.folder, self._rank)))
        except Exception as error:
            self.error = error

    def _read(self, launch: LaunchName) -> None:
        path = os.path.join(launch.folder, profiles.REQUEST_NAME)
        try:
            # NFS remembers for up to a minute that a file was missing, unless its folder is opened.
            os.close(os.open(launch.folder, os.O_RDONLY | os.O_DIRECTORY))
            status = os.lstat(path)
        except OSError:
            self.request = self._file_version = None
            return
        version = (status.st_ino, status.st_mtime_ns, status.st_size)
        if version != self._file_version:
            self._file_version = version
            self._accept_or_ignore(path, launch, status.st_mtime)

    def _accept_or_ignore(self, path: str, launch: LaunchName, written_s: float) -> None:
        is_named = False
        try:
            request = profiles.read_request(path)
            if request == self.request:
                return
            is_named = self._rank in request.ranks
            self._refuse_if_stale(request, launch, written_s)
        except (OSError, ValueError) as error:
            self.request = None
            if is_named or self._rank == 0:  # Not thousands of times.
                notices.warn(f"the profile request {path} is ignored: {error}")
        else:
            self._seen_ids.append(request.id)
            self.request = request

    def _refuse_if_stale(self, request: Request, launch: LaunchName, written_s: float) -> None:
        if launch.name not in request.launches:
            raise ValueError("it is stale, from another launch")
        if request.id in self._seen_ids:
            raise ValueError("it is stale, and was seen before")
        # Both times are on the file system's clock, so it does not matter what the hosts' clocks say.
        heartbeat = os.path.join(rank_folder(launch.folder, self._rank), launch.name + HEARTBEAT_SUFFIX)
        if os.path.getmtime(heartbeat) - written_s > _OLDEST_REQUEST_S:
            raise ValueError(f"it is stale, over {_OLDEST_REQUEST_S // 60} minutes old")


def _remove_old_traces(folder: Path) -> None:
    """The newest stays, whatever its size."""
    with contextlib.suppress(OSError):
        traces = [path for path in folder.iterdir() if profiles.is_trace_folder(path.name)]
        kept_bytes = 0
        for place, trace in enumerate(sorted(traces, key=lambda path: -path.lstat().st_mtime_ns)):
            kept_bytes += profiles.trace_bytes(trace)
            if place >= MOST_TRACES or (place > 0 and kept_bytes > MOST_TRACE_BYTES):
                shutil.rmtree(trace, ignore_errors=True)
