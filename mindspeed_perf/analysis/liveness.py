"""Which ranks of the latest launch have stopped, where, and which differ from the rest."""

from __future__ import annotations

import os
import socket
import time
from collections import Counter
from typing import Any, Iterable

from mindspeed_perf.analysis.numbers import int_or_none, largest
from mindspeed_perf.analysis.sources.rank_log import Json, RankLog, number
from mindspeed_perf.analysis.sources.run import Run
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
    counts = [*log.column("dropped_steps"), number((log.heartbeat or {}).get("dropped_steps")) or 0]
    return int_or_none(largest(counts)) or 0


def health(run: Run) -> Json:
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
    beat = log.heartbeat or {}
    error = next((event for event in reversed(log.events) if event["type"] in ("oom", "error")), None)
    state = beat.get("state")
    stack = beat["stack"] if isinstance(beat.get("stack"), list) else None
    if state == "running":
        if not _is_alive(log, beat):
            state = "stopped"
        elif stack:
            state = "stalled"
    elif state not in ("finished", "failed"):
        state = "unknown"
    # A rank that runs out of memory is often ended before its next heartbeat.
    last_start_s = largest(log.column("start_s"))
    if error and state != "finished" and not last_start_s > (number(error.get("time_s")) or 0.0):
        state = "failed"
    source = error if error and state == "failed" else beat
    spans = _entries(source, "open_spans")
    done = int_or_none(largest(log.column("step")))
    step = int_or_none(number(source.get("step")))
    if step is not None and done is not None and done > step:
        step, spans = done, []  # The heartbeat is older than the step file.
    return {
        "state": state,
        "step": step,
        "where": describe(spans) if spans else "set-up" if step is None else "no timed span",
        "waits": bool(spans) and any(word in str(spans[-1].get("kind")) for word in ("p2p", "sync", "param")),
        "error": str(error.get("error")) if error and state == "failed" else None,
        "quiet_s": number(beat.get("quiet_s")),
        "stack": [str(frame) for frame in stack[-_STACK_FRAMES:]] if stack else None,
    }


def describe(spans: list[Json]) -> str:
    def one(span: Json) -> str:
        microbatch, chunk = number(span.get("microbatch")), number(span.get("chunk"))
        if span.get("kind") not in ("forward", "backward") or microbatch is None or microbatch < 0:
            return str(span.get("name"))
        return f"{span.get('name')} (microbatch {microbatch:g}" + (f", chunk {chunk:g})" if chunk else ")")

    return " > ".join(
        one(span) for span in spans if span.get("name") != "forward-backward" or len(spans) == 1
    )


def _entries(source: Json, key: str) -> list[Json]:
    entries = source.get(key)
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []


def _is_alive(log: RankLog, beat: Json) -> bool:
    if time.time() - (number(beat.get("time_s")) or 0.0) > _SILENT_S:
        return False
    if log.place.host == socket.gethostname() and os.path.isdir("/proc/self"):
        return os.path.isdir(f"/proc/{int_or_none(number(log.header.get('pid')))}")
    return True


def _out_of_memory(run: Run) -> list[Json]:
    return [
        {
            "rank": rank,
            "launch": launch.name,
            "step": int_or_none(number(event.get("step"))),
            "where": describe(_entries(event, "open_spans")),
            "in_flight": len(_entries(event, "in_flight")),
            "memory": {
                str(name): int_or_none(number(value))
                for name, value in (event["memory"].items() if isinstance(event.get("memory"), dict) else ())
            },
        }
        for launch in run.launches
        for rank, log in sorted(launch.logs.items())
        for event in log.events
        if event["type"] == "oom"
    ]
