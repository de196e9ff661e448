"""Parses a rank's heartbeat. A value of the wrong type reads as missing."""

from __future__ import annotations

from typing import Any

from mindspeed_perf.analysis.sources.records import (
    LARGEST_WORLD,
    Collective,
    DevicePosition,
    Ended,
    Ending,
    GroupProgress,
    Heartbeat,
    Json,
    integer,
    items,
    number,
    open_spans,
    section,
    text,
)
from mindspeed_perf.schema.profiles import Answer


def parse_heartbeat(beat: Json, written_s: float) -> Heartbeat:
    time_s, quiet_s, progress_s = (number(beat.get(key)) for key in ("time_s", "quiet_s", "progress_s"))
    if progress_s is None and time_s is not None and quiet_s is not None:
        progress_s = time_s - quiet_s
    return Heartbeat(
        state=text(beat.get("state")),
        time_s=time_s,
        step=integer(beat.get("step")),
        open_spans=open_spans(beat),
        quiet_s=quiet_s,
        stack=_stack(beat),
        dropped_steps=integer(beat.get("dropped_steps")) or 0,
        number=integer(beat.get("beat")),
        progress_s=progress_s,
        thread=beat["thread"] if isinstance(beat.get("thread"), int) else None,
        ended=_ended(section(beat, "ended")),
        collective=_collective(section(beat, "collective")),
        groups=_groups(beat),
        device=_device(section(beat, "device")),
        profiled=beat.get("profiled") is True,
        profile=_answer(section(beat, "profile")),
        written_s=written_s,
    )


def _stack(document: Json) -> tuple[str, ...]:
    return tuple(map(str, items(document, "stack")))


def _ended(ended: Json) -> Ended | None:
    if ended.get("how") not in ("return", "exit", "exception", "signal"):
        return None
    ending = Ending(
        ended["how"],
        integer(ended.get("status")),
        text(ended.get("signal")),
        text(ended.get("error")),
        bool(ended.get("peer_lost")),
    )
    time_s, step = number(ended.get("time_s")), integer(ended.get("step"))
    return Ended(ending, time_s, step, open_spans(ended), _stack(ended))


def _answer(answer: Json) -> Answer | None:
    if not answer:
        return None
    return Answer(
        state=str(answer.get("state")),
        request=text(answer.get("request")),
        reason=text(answer.get("reason")),
        folder=text(answer.get("folder")),
        first_step=integer(answer.get("first_step")),
        last_step=integer(answer.get("last_step")),
        pause_s=number(answer.get("pause_s")),
    )


def _collective(call: Json) -> Collective | None:
    return Collective(str(call.get("op")), text(call.get("group"))) if call else None


def _device(device: Json) -> DevicePosition | None:
    if not device:
        return None
    state, step = str(device.get("state")), integer(device.get("step"))
    return DevicePosition(state, step, open_spans(device), text(device.get("error")))


def _groups(beat: Json) -> tuple[GroupProgress, ...]:
    recorded = {str(one.get("group")): one for one in items(beat, "flight_recorder") if isinstance(one, dict)}
    groups = []
    for group in items(beat, "groups"):
        if isinstance(group, dict):
            name = str(group.get("name"))
            recorder, sequence = recorded.get(name, {}), _count(group.get("sequence"))
            groups.append(
                GroupProgress(
                    name,
                    tuple(range(*bounds) for bounds in items(group, "members") if _is_range(bounds)),
                    tuple(map(str, items(group, "roles"))),
                    _count(recorder.get("enqueued")) if sequence is None else sequence,
                    _count(recorder.get("started")),
                    recorder.get("enqueued") != recorder.get("completed"),
                )
            )
    return tuple(groups)


def _count(value: Any) -> int | None:
    count = integer(value)
    return None if count is None or count < 0 else count


def _is_range(bounds: Any) -> bool:
    if not (isinstance(bounds, list) and len(bounds) == 3):
        return False
    return all(isinstance(bound, int) and 0 <= bound <= LARGEST_WORLD for bound in bounds) and bounds[2] > 0
