"""Lists of CPU cores, as people type them."""

from __future__ import annotations

import re

from mindspeed_perf.schema.errors import UserError

_HIGHEST_CORE = 8191  # The most that Linux can be built for.


def parse_core_list(core_list: str) -> set[int]:
    """`"0-3_5_7-8"` gives {0, 1, 2, 3, 5, 7, 8}. Commas and spaces separate parts too."""
    parts = re.findall(r"[^\s,_]+", re.sub(r"(?<=[0-9]) *- +(?=[0-9])", "-", core_list))
    if not parts:
        raise UserError(f"the core list {core_list!r} names no core")
    cores: set[int] = set()
    for part in parts:
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", part)
        if match is None:
            raise UserError(f"{part!r} in a core list is neither a core nor a range such as 0-3")
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise UserError(f"the range {part!r} in a core list is reversed")
        if last > _HIGHEST_CORE:
            raise UserError(f"{part!r} in a core list goes beyond core {_HIGHEST_CORE}")
        cores.update(range(first, last + 1))
    return cores


def format_core_list(cores: set[int]) -> str:
    firsts = sorted(core for core in cores if core - 1 not in cores)
    lasts = sorted(core for core in cores if core + 1 not in cores)
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts))
