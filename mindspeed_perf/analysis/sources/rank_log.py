"""Reads one rank's files for one launch, keeping whatever is whole."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Dict

import numpy as np
from numpy.typing import NDArray

from mindspeed_perf.analysis.sources.records import (
    LARGEST_FIGURE,
    LARGEST_WORLD,
    Event,
    Header,
    Heartbeat,
    parse_event,
    parse_header,
    parse_heartbeat,
)
from mindspeed_perf.schema.files import FORMAT_VERSION, HEARTBEAT_SUFFIX, STEPS_SUFFIX, segment_name
from mindspeed_perf.schema.layout import Rank
from mindspeed_perf.schema.spans import COMMUNICATION_KEYS, SPAN, SPAN_FIELDS

Array = NDArray[Any]
Json = Dict[str, Any]
SPAN_DTYPE = np.dtype([(name, "<" + code) for name, code in SPAN_FIELDS])

_FIGURES = (
    "step",
    "start_s",
    "step_ms",
    "train_ms",
    "pipeline_ms",
    "loss",
    "batch_size",
    "microbatches",
    "tokens",
)
_EXTRAS = ("overhead_ms", "dropped_steps", "failed", "graph")
_DEVICE = ("forward", "backward", "data", "optimizer", "evaluate", "checkpoint", *COMMUNICATION_KEYS)
_HOST = ("data", "gc", "cleaning")
_MEMORY = (
    "allocated_bytes",
    "reserved_bytes",
    "peak_allocated_bytes",
    "peak_reserved_bytes",
    "alloc_retries",
)
#: A phase that did not occur in a step is 0; one that occurred and could not be measured is NaN.
COLUMNS = (
    *_FIGURES,
    *_EXTRAS,
    *(f"{kind}_ms" for kind in _DEVICE),
    "loss_function_ms",
    *(f"host_{kind}_ms" for kind in _HOST),
    *_MEMORY,
    *("segment", "first_span", "span_count"),
)


class UnreadableLog(Exception):
    """The file holds no header that this release understands."""


@dataclass
class RankLog:
    path: Path
    header: Header
    names: list[str]
    #: A row for each step and a column for each of COLUMNS.
    figures: Array
    events: list[Event]
    heartbeat: Heartbeat | None
    problems: list[str] = field(default_factory=list)

    @property
    def place(self) -> Rank:
        return self.header.place

    def column(self, name: str) -> Array:
        return self.figures[:, COLUMNS.index(name)]

    def spans(self, segment: float, first: float, count: float) -> Array | None:
        """One step's spans; None if they have been rotated away or are torn."""
        if not (segment >= 0 and first >= 0 and count > 0):
            return None
        path = self.path.with_name(segment_name(self.path.name[: -len(STEPS_SUFFIX)], int(segment)))
        try:
            if (first + count) * SPAN.size > path.stat().st_size:
                return None
            spans = np.fromfile(path, SPAN_DTYPE, int(count), offset=int(first) * SPAN.size)
        except OSError:
            return None
        start_ms, length_ms = spans["host_start_ms"], spans["host_ms"]
        return np.asarray(spans[np.isfinite(start_ms) & np.isfinite(length_ms) & (length_ms >= 0)])


def read_rank_log(path: Path) -> RankLog:
    header: Json | None = None
    names: list[str] = []
    rows, events, damaged = [], [], 0
    with open(path, "rb") as file:
        for text in file:
            try:
                line = json.loads(text)
                kind = line["type"]
                if kind == "step":
                    rows.append(_row(line))
                elif kind == "run":
                    header = _checked(line)
                elif kind == "names":
                    first = min(int(line["first"]), 2**16)
                    names[first:] = ["?"] * (first - len(names)) + [str(name) for name in line["names"]]
                else:
                    events.append(parse_event(line))
            except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
                damaged += bool(text.strip())
    if header is None:
        raise UnreadableLog("it has no readable header")
    figures = np.array(rows, dtype=float).reshape(len(rows), len(COLUMNS))
    figures[~(np.abs(figures) < LARGEST_FIGURE)] = math.nan
    figures[np.abs(figures) < 1 / LARGEST_FIGURE] = 0  # Dividing by these would overflow.
    whole = np.isfinite(figures[:, :2]).all(axis=1)
    damaged += int((~whole).sum())
    problems = [f"{damaged} torn or damaged record{'s' * (damaged > 1)} skipped"] if damaged else []
    return RankLog(path, parse_header(header), names, figures[whole], events, _beat(path), problems)


def _checked(header: Json) -> Json:
    if header["format"] > FORMAT_VERSION:
        raise UnreadableLog(
            f"it has format {header['format']}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade mindspeed-perf"
        )
    if not (isinstance(header["rank"], int) and 0 <= header["rank"] < LARGEST_WORLD):
        raise ValueError("rank")
    return header


def _row(line: Json) -> Array:
    device, host, memory = line.get("device_ms") or {}, line.get("host_ms") or {}, line.get("memory") or {}
    segment, first, count = line.get("spans") or (None, None, None)
    values = [
        *map(line.get, _FIGURES),
        *map(line.get, _EXTRAS),
        *[device.get(kind, 0.0) for kind in _DEVICE],
        device.get("loss", 0.0),
        *[host.get(kind, 0.0) for kind in _HOST],
        *map(memory.get, _MEMORY),
        *(segment, first, count),
    ]
    return np.array(values, dtype=float)


def _beat(path: Path) -> Heartbeat | None:
    try:
        beat = json.loads(path.with_name(path.name[: -len(STEPS_SUFFIX)] + HEARTBEAT_SUFFIX).read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return parse_heartbeat(beat) if isinstance(beat, dict) else None
