"""What a benchmark's job left on disk, read as docs/run-format.md describes it, for any revision."""

from __future__ import annotations

import json
import math
import struct
from pathlib import Path
from typing import Any

_KIND_AND_DEVICE_MS = struct.Struct("<6xB17xf4x")
_FORWARD_AND_BACKWARD = (2, 3)
_DETAIL_KIND_DEVICE_MS_AND_BYTES = struct.Struct("<6xB17xf20xq16x")


def steps(run: Path) -> list[dict[str, Any]]:
    files = sorted(run.glob("rank-00000/*.steps.jsonl"))
    lines = [json.loads(line) for path in files for line in path.read_text().splitlines()]
    return [line for line in lines if line["type"] == "step"]


def timed_spans(run: Path) -> int:
    """How many forwards and backwards have a device time."""
    return sum(
        kind in _FORWARD_AND_BACKWARD and not math.isnan(device_ms)
        for path in run.glob("rank-00000/*.spans")
        for kind, device_ms in _KIND_AND_DEVICE_MS.iter_unpack(path.read_bytes())
    )


def details(run: Path, step: dict[str, Any]) -> list[tuple[int, float, int]]:
    """The kind, the device time and the bytes of each detail span in a step's line."""
    segment, first, count = step["details"]
    (path,) = run.glob(f"rank-00000/*.{segment:06d}.details")
    return list(_DETAIL_KIND_DEVICE_MS_AND_BYTES.iter_unpack(path.read_bytes()))[first : first + count]
