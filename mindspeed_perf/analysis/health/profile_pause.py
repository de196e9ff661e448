"""The pause of a trace that the user asked for is no hang."""

from __future__ import annotations

import time
from dataclasses import replace

from mindspeed_perf.analysis.health.liveness import LifeSigns, process_exists
from mindspeed_perf.analysis.sources.rank_log import RankLog
from mindspeed_perf.schema.profiles import LONGEST_PAUSE_S, TRACING
from mindspeed_perf.schema.stack_dumps import StackDumps


def without_profile_pause(signs: dict[int, LifeSigns], logs: dict[int, RankLog]) -> dict[int, LifeSigns]:
    """The same signs, or those of a job that runs well if a profiler explains every stall."""
    if not any(one.beat.profiled for one in signs.values()):
        return signs
    if not all(_may_be_paused(one, logs[rank]) for rank, one in signs.items()):
        return signs
    return {
        rank: replace(one, beat=replace(one.beat, stack=()), dumps=StackDumps(), alive=True)
        for rank, one in signs.items()
    }


def _may_be_paused(signs: LifeSigns, log: RankLog) -> bool:
    beat = signs.beat
    if beat.state != "running" or beat.ended or signs.dumps.sigterm is not None:
        return False
    if signs.alive and signs.dumps.held_lock is None:
        return (beat.quiet_s or 0.0) < LONGEST_PAUSE_S
    # Writing a trace can hold Python's lock, which stops that rank's heartbeat.
    is_tracing = beat.profile is not None and beat.profile.state == TRACING
    silent_s = log.silent_s
    if silent_s is None:
        silent_s = max(abs(time.time() - (then_s or 0.0)) for then_s in (beat.time_s, beat.written_s))
    return is_tracing and silent_s < LONGEST_PAUSE_S and process_exists(log) is not False
