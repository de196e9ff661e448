"""Which ranks of the latest launch have stopped, where, and which differ from the rest."""

from __future__ import annotations

import os
import socket
import time
from collections import Counter
from typing import Any, Iterable

from mindspeed_perf.analysis.numbers import int_or_none, largest
from mindspeed_perf.analysis.sources.rank_log import Json, RankLog
from mindspeed_perf.analysis.sources.records import Event, Heartbeat, OpenSpan
from mindspeed_perf.analysis.sources.step_table import StepTable
from mindspeed_perf.schema.core_list import format_core_list

# Many heartbeats, and more than hosts' clocks usually differ.
_SILENT_S = 60
_TROUBLE = ("failed", "stalled", "stopped")
_MOST_RANGES = 8
_STACK_FRAMES = 6


def ranks_text(ranks: Iterable[int]) -> str:
    ranks = set(ranks)
    ranges = format_core_list(ranks).split(",")
    more = f", ... ({len(ranks)} in all)" if len(ranges) > _MOST_RANGES else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(ranges[:_MOST_RANGES])}{more}"


def dropped_steps(log: RankLog) -> int:
    counts = [*log.column("dropped_steps"), (log.heartbeat or Heartbeat()).dropped_steps]
    return int_or_none(largest(counts)) or 0


def health(run: StepTable) -> Json:
    """`groups` lists the ranks that are in trouble by where they are, the likeliest culprits first."""
    logs = [log for _, log in sorted(run.launches[-1].logs.items())]
    positions = [_position(log) for log in logs]
    states = Counter(position["state"] for position in positions)
    groups: dict[tuple[Any, ...], Json] = {}
    for log, position in zip(logs, positions):
        if position["state"] in _TROUBLE:
            key = tuple(position[name] for name in ("state", "step", "where", "error"))
            group = groups.setdefault(key, {**position, "ranks": [], "hosts": []})
            group["ranks"].append(log.place.rank)
            group["hosts"] = sorted({*group["hosts"], log.place.host})
    # Ranks in a transfer wait for someone else; of the others, the few stand out from the many.
    ordered = sorted(groups.values(), key=lambda g: (g["state"] != "failed", g["waits"], len(g["ranks"])))
    ranks = [len(group["ranks"]) for group in ordered]
    for index, group in enumerate(ordered):
        rest = ordered[1:]
        unlike = bool(rest) and (
            (all(other["waits"] for other in rest) and not group["waits"]) or 2 * ranks[0] < sum(ranks)
        )
        group["differs"] = index == 0 and (unlike or (not rest and ranks[0] < len(logs)))
    state = next(state for state in (*_TROUBLE, "running", "finished", "unknown") if states[state])
    return {"state": state, "groups": ordered, "out_of_memory": _out_of_memory(run)}


def _position(log: RankLog) -> Json:
    beat = log.heartbeat or Heartbeat()
    error = next((event for event in reversed(log.events) if event.type in ("oom", "error")), None)
    state = beat.state
    stack = beat.stack
    if state == "running":
        if not _is_alive(log, beat):
            state = "stopped"
        elif stack:
            state = "stalled"
    elif state not in ("finished", "failed"):
        state = "unknown"
    # A rank that runs out of memory is often ended before its next heartbeat.
    last_start_s = largest(log.column("start_s"))
    if error and state != "finished" and not last_start_s > (error.time_s or 0.0):
        state = "failed"
    source: Event | Heartbeat = error if error and state == "failed" else beat
    spans = source.open_spans
    done = int_or_none(largest(log.column("step")))
    step = source.step
    if step is not None and done is not None and done > step:
        step, spans = done, ()  # The heartbeat is older than the step file.
    return {
        "state": state,
        "step": step,
        "where": describe(spans) if spans else "set-up" if step is None else "no timed span",
        "waits": bool(spans) and any(word in spans[-1].kind for word in ("p2p", "sync", "param")),
        "error": str(error.error) if error and state == "failed" else None,
        "quiet_s": beat.quiet_s,
        "stack": [str(frame) for frame in stack[-_STACK_FRAMES:]] if stack else None,
    }


def describe(spans: tuple[OpenSpan, ...]) -> str:
    def one(span: OpenSpan) -> str:
        microbatch, chunk = span.microbatch, span.chunk
        if span.kind not in ("forward", "backward") or microbatch is None or microbatch < 0:
            return span.name
        return f"{span.name} (microbatch {microbatch:g}" + (f", chunk {chunk:g})" if chunk else ")")

    return " > ".join(one(span) for span in spans if span.name != "forward-backward" or len(spans) == 1)


def _is_alive(log: RankLog, beat: Heartbeat) -> bool:
    if time.time() - (beat.time_s or 0.0) > _SILENT_S:
        return False
    if log.place.host == socket.gethostname() and os.path.isdir("/proc/self"):
        return os.path.isdir(f"/proc/{log.header.pid}")
    return True


def _out_of_memory(run: StepTable) -> list[Json]:
    return [
        {
            "rank": rank,
            "launch": launch.name,
            "step": event.step,
            "where": describe(event.open_spans),
            "in_flight": event.in_flight,
            "memory": event.memory,
        }
        for launch in run.launches
        for rank, log in sorted(launch.logs.items())
        for event in log.events
        if event.type == "oom"
    ]
