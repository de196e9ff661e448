"""A series as one line of characters."""

from __future__ import annotations

from typing import Sequence

_BLOCKS = "▁▂▃▄▅▆▇█"
_ASCII = "_.-=+*#"
# Otherwise the noise of a steady series would fill the whole height, and look like a fault.
_LEAST_RANGE = 0.2


def sparkline(values: Sequence[float | None], ascii_only: bool = False) -> str:
    """A character for each value, and a gap for a missing one."""
    levels = _ASCII if ascii_only else _BLOCKS
    known = [value for value in values if value is not None]
    low, high = min(known, default=0.0), max(known, default=0.0)
    height = max(high - low, _LEAST_RANGE * abs(low)) or 1.0
    return "".join(
        " " if value is None else levels[round((value - low) / height * (len(levels) - 1))]
        for value in values
    )
