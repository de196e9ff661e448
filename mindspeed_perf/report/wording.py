"""Quantities and names as plain text, for every part of the report."""

from __future__ import annotations

import json
from typing import Iterable

from mindspeed_perf.report.plural import plural
from mindspeed_perf.schema.core_list import format_core_list

MISSING = "-"
NOISE_VERDICTS = {True: "beyond noise", False: "within noise", None: "cannot tell"}
_MOST_RANGES = 8


def number(value: float | None, digits: int) -> str:
    return MISSING if value is None else f"{value:,.{digits}f}"


def milliseconds(value: float | None) -> str:
    if value is None:
        return MISSING
    return number(value, digits=1 if abs(value) < 1000 else 0) + " ms"


def percent(fraction: float | None, digits: int = 1) -> str:
    return MISSING if fraction is None else f"{fraction:.{digits}%}"


def gibibytes(value: float | None) -> str:
    return MISSING if value is None else f"{value / 2**30:.1f} GiB"


def size(count_bytes: float) -> str:
    """In the unit that suits it."""
    if count_bytes >= 0.995 * 2**30:
        return gibibytes(count_bytes)
    return f"{count_bytes / 2**20:.1f} MiB" if count_bytes >= 2**20 else f"{count_bytes / 2**10:.1f} KiB"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    if seconds < 120:
        return f"{seconds:.1f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h"


def ranks_text(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0-3, 8"."""
    ranks = set(ranks)
    ranges = format_core_list(ranks).split(",")
    if len(ranges) > _MOST_RANGES:
        ranges[_MOST_RANGES:] = [f"... ({len(ranks)} in all)"]
    return f"{plural('rank', len(ranks))} {', '.join(ranges)}"


def setting_value(value: object) -> str:
    if value is None:
        return "(unset)"
    return value if isinstance(value, str) else json.dumps(value)


def printable(text: str) -> str:
    """Names come from the run, and must not move a terminal's cursor."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
