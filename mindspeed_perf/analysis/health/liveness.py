"""Whether a rank that says that it runs still does, without trusting that two machines' clocks agree."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from dataclasses import dataclass

from mindspeed_perf.analysis.sources.rank_log import RankLog, read_heartbeat, read_stack_dumps
from mindspeed_perf.analysis.sources.records import Heartbeat
from mindspeed_perf.schema.stack_dumps import STACKS_SUFFIX, StackDumps

#: Two beats and a little more.
BEAT_GAP_S = 5.0
_LONGEST_WAIT_S, _POLL_S = BEAT_GAP_S, 0.2
# Many heartbeats: a long collection or a slow disk holds up a few.
_SILENT_S = 60
# For a rank that was seen to beat, and whose last beat is old by the clocks too.
_SILENT_AND_OLD_S = 15


@dataclass
class LifeSigns:
    beat: Heartbeat
    dumps: StackDumps
    alive: bool = False
    #: When SIGTERM came, on the file system's clock.
    sigterm_s: float | None = None


def life_signs(logs: dict[int, RankLog]) -> dict[int, LifeSigns]:
    """Ranks in doubt share one wait, which ends once each has beaten again. Followed ranks need none."""
    signs = {rank: _first_look(log) for rank, log in logs.items()}
    some_failed = any(one.beat.state == "failed" for one in signs.values())
    troubled = some_failed or any(one.beat.stack or any(one.dumps) for one in signs.values())
    in_doubt = []
    for rank, one in signs.items():
        if one.beat.state != "running" or one.beat.ended or one.dumps.sigterm is not None:
            continue
        # Beside ranks in trouble, one that seems well may have died some seconds ago, and be the cause.
        oldest_s = BEAT_GAP_S if troubled and not one.beat.stack else _SILENT_S
        exists, recent = process_exists(logs[rank]), _is_recent(one.beat, oldest_s)
        silent_s = logs[rank].silent_s
        if one.dumps.held_lock is not None:
            one.alive = bool(exists)
        elif exists is False and (some_failed or not recent):
            continue
        # A recent beat without a process may come from a container that shares this host's name.
        elif recent and exists is not False:
            one.alive = True
        elif silent_s is not None:
            one.alive = silent_s <= (BEAT_GAP_S if exists is False else min(oldest_s, _SILENT_AND_OLD_S))
        else:
            in_doubt.append(rank)
    _wait_for_beats(in_doubt, logs, signs)
    return signs


def _first_look(log: RankLog) -> LifeSigns:
    beat = log.heartbeat or Heartbeat()
    dumps = read_stack_dumps(log, beat.thread) if beat.state == "running" else StackDumps()
    return LifeSigns(beat, dumps, sigterm_s=None if dumps.sigterm is None else _dump_time_s(log, beat))


def _dump_time_s(log: RankLog, beat: Heartbeat) -> float | None:
    """None if the files have lost their times, as in a copy."""
    if abs((beat.written_s or 0.0) - (beat.time_s or 0.0)) <= BEAT_GAP_S:
        with contextlib.suppress(OSError):
            return min(map(os.path.getmtime, log.files_named(STACKS_SUFFIX)))
    return None


def _is_recent(beat: Heartbeat, oldest_s: float) -> bool:
    """By the job's clock and the file system's: a clock that is ahead makes an old beat look new."""
    now_s = time.time()
    return all(-BEAT_GAP_S <= now_s - (then_s or 0.0) <= oldest_s for then_s in (beat.time_s, beat.written_s))


def process_exists(log: RankLog) -> bool | None:
    """None if it ran elsewhere."""
    if log.place.host == socket.gethostname() and os.path.isdir("/proc/self"):
        return os.path.isdir(f"/proc/{log.header.pid}")
    return None


def _wait_for_beats(ranks: list[int], logs: dict[int, RankLog], signs: dict[int, LifeSigns]) -> None:
    deadline_s = time.monotonic() + _LONGEST_WAIT_S
    while ranks:
        is_last_look = time.monotonic() >= deadline_s
        for rank in ranks:
            old, new = signs[rank].beat, read_heartbeat(logs[rank])
            if new is not None and (new.number, new.time_s) != (old.number, old.time_s):
                signs[rank].beat, signs[rank].alive = new, True
        ranks = [rank for rank in ranks if not (signs[rank].alive or is_last_look)]
        if ranks:
            time.sleep(_POLL_S)
