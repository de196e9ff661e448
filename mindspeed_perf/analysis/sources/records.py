"""A rank's header, events and heartbeat, typed. A value of the wrong type reads as missing."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Dict

from mindspeed_perf.schema.details import Group
from mindspeed_perf.schema.layout import Layout, Rank
from mindspeed_perf.schema.model_shape import ModelShape
from mindspeed_perf.schema.profiles import Answer
from mindspeed_perf.schema.rollups import LARGEST_FIGURE
from mindspeed_perf.stacks.memory_options import requested_bytes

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
    #: What all the ranks of its host may use together.
    host_memory_bytes: int | None = None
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
    """A line of the step file about one moment: "checkpoint", "oom", "error", "stall" and others."""

    type: str
    time_s: float | None = None
    step: int | None = None
    elapsed_ms: float | None = None
    #: How many were lost, or profiled.
    steps: int | None = None
    error: str | None = None
    memory: dict[str, int | None] = field(default_factory=dict)
    #: The size of the allocation that failed.
    requested_bytes: int | None = None
    open_spans: tuple[OpenSpan, ...] = ()
    #: How many microbatches awaited their backward.
    in_flight: int = 0
    #: None in format 1.
    peer_lost: bool | None = None
    #: A stall's length.
    quiet_s: float | None = None


@dataclass(frozen=True)
class Collective:
    """The call of `torch.distributed` that the host is in."""

    op: str
    #: The name of one of the rank's groups.
    group: str | None = None


@dataclass(frozen=True)
class GroupProgress:
    """How far a rank has come in one of its process groups."""

    name: str
    members: tuple[range, ...]
    roles: tuple[str, ...]
    #: The operations that the host has enqueued, and that the device has started.
    enqueued: int | None
    started: int | None
    #: Flight Recorder says that the last one has not completed.
    unfinished: bool = False


@dataclass(frozen=True)
class DevicePosition:
    #: "behind", "caught_up", "capturing" or "error".
    state: str
    step: int | None
    open_spans: tuple[OpenSpan, ...]
    error: str | None


@dataclass(frozen=True)
class Ending:
    #: "return", "exit", "exception", "signal" or "vanished".
    how: str
    status: int | None = None
    signal: str | None = None
    error: str | None = None
    #: The error only says that another rank has gone. None where the run does not record that.
    peer_lost: bool | None = None


@dataclass(frozen=True)
class Ended:
    ending: Ending
    time_s: float | None
    step: int | None
    open_spans: tuple[OpenSpan, ...]
    stack: tuple[str, ...] = ()


@dataclass(frozen=True)
class Heartbeat:
    state: str | None = None
    time_s: float | None = None
    step: int | None = None
    open_spans: tuple[OpenSpan, ...] = ()
    quiet_s: float | None = None
    stack: tuple[str, ...] = ()
    dropped_steps: int = 0
    number: int | None = None
    progress_s: float | None = None
    thread: int | None = None
    ended: Ended | None = None
    collective: Collective | None = None
    groups: tuple[GroupProgress, ...] = ()
    device: DevicePosition | None = None
    #: The step is a profiled one.
    profiled: bool = False
    #: None from a release that takes no requests for a trace.
    profile: Answer | None = None
    #: When the file was written, on the file system's clock.
    written_s: float | None = None


def section(document: Json, key: str) -> Json:
    value = document.get(key)
    return value if isinstance(value, dict) else {}


def number(value: Any) -> float | None:
    return float(value) if isinstance(value, (int, float)) and abs(value) < LARGEST_FIGURE else None


def integer(value: Any) -> int | None:
    return None if number(value) is None else int(value)


def text(value: Any) -> str | None:
    return None if value is None else str(value)


def items(document: Json, key: str) -> list[Any]:
    value = document.get(key)
    return value if isinstance(value, list) else []


def _bounded(value: Any, least: int, most: int = LARGEST_WORLD) -> int:
    return value if isinstance(value, int) and least <= value <= most else least


def parse_header(line: Json, neighbour: Header | None = None) -> Header:
    place, device = _place(line), section(line, "device")
    arguments = section(line, "arguments")
    accepts = line["accepts"] if isinstance(line.get("accepts"), list) else None
    # Ten thousand ranks must not hold ten thousand copies of several hundred arguments.
    if neighbour is not None and (arguments, accepts) == (neighbour.arguments, neighbour.accepts):
        arguments, accepts = neighbour.arguments, neighbour.accepts
    return Header(
        place,
        place.layout(_bounded(line.get("chunks"), 1, _MOST_CHUNKS), str(line.get("schedule"))),
        launch=str(line.get("launch")),
        agreed=bool(line.get("agreed", True)),
        start_s=number(line.get("start_s")) or 0.0,
        pid=integer(line.get("pid")),
        device_kind=text(device.get("kind")),
        device_name=text(device.get("name")),
        format=_bounded(line.get("format"), 1),
        device_uuid=text(device.get("uuid")),
        process_start_s=number(line.get("process_start_s")),
        host_memory_bytes=integer(line.get("host_memory_bytes")),
        model=ModelShape.from_header(line),
        versions=section(line, "versions"),
        commits=section(line, "commits"),
        settings=section(line, "settings"),
        arguments=arguments,
        accepts=accepts,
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
        total_bytes=integer(device.get("total_bytes")) or None,
        stage=_bounded(layout.get("pp_rank"), 0),
        stages=_bounded(layout.get("pp_size"), 1),
        prev_rank=peer("prev_rank"),
        next_rank=peer("next_rank"),
        **axes,
    )


def open_spans(document: Json) -> tuple[OpenSpan, ...]:
    return tuple(
        OpenSpan(
            str(span.get("name")),
            str(span.get("kind")),
            integer(span.get("chunk")),
            integer(span.get("microbatch")),
        )
        for span in items(document, "open_spans")
        if isinstance(span, dict)
    )


def parse_event(line: Json) -> Event:
    return Event(
        type=str(line["type"]),
        time_s=number(line.get("time_s")),
        step=integer(line.get("step")),
        elapsed_ms=number(line.get("elapsed_ms")),
        steps=integer(line.get("steps")),
        error=text(line.get("error")),
        memory={name: integer(value) for name, value in section(line, "memory").items()},
        requested_bytes=requested_bytes(str(line.get("message"))),
        open_spans=open_spans(line),
        in_flight=len(items(line, "in_flight")),
        peer_lost=bool(line["peer_lost"]) if "peer_lost" in line else None,
        quiet_s=number(line.get("quiet_s")),
    )


def parse_group(group: Json) -> Group:
    return Group(str(group.get("name")), _bounded(group.get("first_rank"), 0), _bounded(group.get("size"), 0))
