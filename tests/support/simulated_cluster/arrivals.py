"""The side channel on which ranks tell each other when their devices arrive at an operation.

It is one append-only file. Every rank replays the same lines in the same order, so all agree on when an
operation ends and on whether the job is deadlocked, however the machine schedules them.
"""

from __future__ import annotations

import json
import math
import os
import select
from collections import defaultdict

_STOPPED = "stopped"


class Arrivals:
    """Made before the ranks are forked. A channel runs its operations in order, as a stream does."""

    def __init__(self, path, ranks):
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self._doorbells = [os.eventfd(0) for _ in range(ranks)]
        self._offset = 0
        self._arrived = defaultdict(list)  # (channel, index) -> each member's time and duration
        self._times = {}  # (channel, index) -> start and end, once every member has arrived
        self._waiting = {}  # rank -> (channel, index) or _STOPPED
        self._released = set()

    def arrive(self, channel, index, members, ready_ms, duration_ms):
        self._post("arrive", channel, index, members, ready_ms, duration_ms)

    def wait(self, rank, channel, index):
        """The operation's start and end; None if a member will never queue it."""
        key = channel, index
        if key not in self._times:
            self._post("wait", rank, channel, index)
            while rank in self._waiting:
                select.select([self._doorbells[rank]], [], [])
                os.eventfd_read(self._doorbells[rank])
                self._replay()
        return self._times[key]

    def stop(self, rank):
        """This rank's host will queue nothing more."""
        self._post("stop", rank)

    def _post(self, *message):
        self._replay()
        self._released.clear()
        os.write(self._file, json.dumps(message).encode() + b"\n")
        self._replay()
        for rank in self._released:
            os.eventfd_write(self._doorbells[rank], 1)

    def _replay(self):
        text = os.pread(self._file, os.fstat(self._file).st_size - self._offset, self._offset)
        for line in text.split(b"\n")[:-1]:
            self._offset += len(line) + 1
            kind, *details = json.loads(line)
            getattr(self, f"_on_{kind}")(*details)

    def _on_arrive(self, channel, index, members, ready_ms, duration_ms):
        key = channel, index
        self._arrived[key].append((ready_ms, duration_ms))
        if len(self._arrived[key]) == members and key not in self._times:
            ready_ms, duration_ms = map(max, zip(*self._arrived.pop(key)))
            _, free_ms = self._times.get((channel, index - 1), (0.0, 0.0)) or (math.inf, math.inf)
            start_ms = max(ready_ms, free_ms)
            self._decide(key, (start_ms, start_ms + duration_ms))

    def _on_wait(self, rank, channel, index):
        if (channel, index) not in self._times:
            self._waiting[rank] = channel, index
            self._give_up_if_deadlocked()

    def _on_stop(self, rank):
        self._waiting[rank] = _STOPPED
        self._give_up_if_deadlocked()

    def _give_up_if_deadlocked(self):
        """On hardware these hosts would not be waiting yet, so let them run on to where they would."""
        if len(self._waiting) == len(self._doorbells):
            for key in set(self._waiting.values()) - {_STOPPED}:
                self._decide(key, None)

    def _decide(self, key, times):
        self._times[key] = times
        for rank in [rank for rank, awaited in self._waiting.items() if awaited == key]:
            del self._waiting[rank]
            self._released.add(rank)
