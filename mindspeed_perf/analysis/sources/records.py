"""A rank's header, events and heartbeat, typed. A value of the wrong type reads as missing."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Dict

from mindspeed_perf.schema.details import Group
from mindspeed_perf.schema.layout import Layout, Rank
from mindspeed_perf.schema.model_shape import ModelShape
from mindspeed_perf.schema.rollups import LARGEST_FIGURE

Json = Dict[str, Any]
LARGEST_WORLD = 2**20
_MOST_CHUNKS = 127  # A span stores its chunk in one signed byte.


@dataclass(frozen=True)
class Header:
    place: Rank
    layout: Layout
    launch: str = ""
    #: False if the rank did not hear the launch's name from rank 0.
    agreed: bool = True
    start_s: float = 0.0
    pid: int | None = None
    device_kind: str | None = None
    device_name: str | None = None
    device_uuid: str | None = None
    process_start_s: float | None = None
    model: ModelShape = field(default_factory=ModelShape)
    #: 0 for a trace file, which has no header of its own.
    format: int = 0
    versions: Json = field(default_factory=dict)
    commits: Json = field(default_factory=dict)
    settings: Json = field(default_factory=dict)
    arguments: Json = field(default_factory=dict)
    #: The arguments that the stack knows, set or not. None if the header does not say.
    accepts: list[str] | None = None


@dataclass(frozen=True)
class OpenSpan:
    name: str
    kind: str
    chunk: int | None
    microbatch: int | None


@dataclass(frozen=True)
class Event:
    """A line of the step file about one moment: "checkpoint", "oom", "error", "lost" or "restart"."""

    type: str
    time_s: float | None = None
    step: int | None = None
    elapsed_ms: float | None = None
    #: How many were lost.
    steps: int | None = None
    error: str | None = None
    memory: dict[str, int | None] = field(default_factory=dict)
    open_spans: tuple[OpenSpan, ...] = ()
    #: How many microbatches awaited their backward.
    in_flight: int = 0


@dataclass(frozen=True)
class Heartbeat:
    state: str | None = None
    time_s: float | None = None
    step: int | None = None
    open_spans: tuple[OpenSpan, ...] = ()
    quiet_s: float | None = None
    stack: tuple[str, ...] = ()
    dropped_steps: int = 0


def section(document: Json, key: str) -> Json:
    value = document.get(key)
    return value if isinstance(value, dict) else {}


def number(value: Any) -> float | None:
    return float(value) if isinstance(value, (int, float)) and abs(value) < LARGEST_FIGURE else None


def _integer(value: Any) -> int | None:
    return None if number(value) is None else int(value)


def _text(value: Any) -> str | None:
    return None if value is None else str(value)


def _items(document: Json, key: str) -> list[Any]:
    value = document.get(key)
    return value if isinstance(value, list) else []


def _bounded(value: Any, least: int, most: int = LARGEST_WORLD) -> int:
    return value if isinstance(value, int) and least <= value <= most else least


def parse_header(line: Json) -> Header:
    place, device = _place(line), section(line, "device")
    return Header(
        place,
        place.layout(_bounded(line.get("chunks"), 1, _MOST_CHUNKS), str(line.get("schedule"))),
        launch=str(line.get("launch")),
        agreed=bool(line.get("agreed", True)),
        start_s=number(line.get("start_s")) or 0.0,
        pid=_integer(line.get("pid")),
        device_kind=_text(device.get("kind")),
        device_name=_text(device.get("name")),
        format=_bounded(line.get("format"), 1),
        device_uuid=_text(device.get("uuid")),
        process_start_s=number(line.get("process_start_s")),
        model=ModelShape.from_header(line),
        versions=section(line, "versions"),
        commits=section(line, "commits"),
        settings=section(line, "settings"),
        arguments=section(line, "arguments"),
        accepts=line["accepts"] if isinstance(line.get("accepts"), list) else None,
    )


def _place(line: Json) -> Rank:
    layout, device = section(line, "layout"), section(line, "device")

    def peer(key: str) -> int | None:
        return _bounded(layout[key], 0) if isinstance(layout.get(key), int) else None

    axes = {}
    for axis in ("dp", "tp", "cp", "ep"):
        axes[f"{axis}_rank"] = _bounded(layout.get(f"{axis}_rank"), 0)
        axes[f"{axis}_size"] = _bounded(layout.get(f"{axis}_size"), 1)
    index = device.get("index")
    return Rank(
        rank=line["rank"],
        world_size=_bounded(line.get("world_size"), 1),
        host=str(line.get("host")),
        node=f"{line.get('host')}/{line.get('node')}",
        device=f"{device.get('kind')}" + ("" if index is None else f":{index}"),
        total_bytes=_integer(device.get("total_bytes")) or None,
        stage=_bounded(layout.get("pp_rank"), 0),
        stages=_bounded(layout.get("pp_size"), 1),
        prev_rank=peer("prev_rank"),
        next_rank=peer("next_rank"),
        **axes,
    )


def _open_spans(document: Json) -> tuple[OpenSpan, ...]:
    return tuple(
        OpenSpan(
            str(span.get("name")),
            str(span.get("kind")),
            _integer(span.get("chunk")),
            _integer(span.get("microbatch")),
        )
        for span in _items(document, "open_spans")
        if isinstance(span, dict)
    )


def parse_event(line: Json) -> Event:
    return Event(
        type=str(line["type"]),
        time_s=number(line.get("time_s")),
        step=_integer(line.get("step")),
        elapsed_ms=number(line.get("elapsed_ms")),
        steps=_integer(line.get("steps")),
        error=_text(line.get("error")),
        memory={name: _integer(value) for name, value in section(line, "memory").items()},
        open_spans=_open_spans(line),
        in_flight=len(_items(line, "in_flight")),
    )


def parse_group(group: Json) -> Group:
    return Group(str(group.get("name")), _bounded(group.get("first_rank"), 0), _bounded(group.get("size"), 0))


def parse_heartbeat(beat: Json) -> Heartbeat:
    return Heartbeat(
        state=_text(beat.get("state")),
        time_s=number(beat.get("time_s")),
        step=_integer(beat.get("step")),
        open_spans=_open_spans(beat),
        quiet_s=number(beat.get("quiet_s")),
        stack=tuple(map(str, _items(beat, "stack"))),
        dropped_steps=_integer(beat.get("dropped_steps")) or 0,
    )
