"""The layout, versions, arguments and settings that differ between two runs."""

from __future__ import annotations

import json
from dataclasses import dataclass

from mindspeed_perf.analysis.sources.records import Header, Json

#: Earlier formats hold a short list of arguments, and no commits.
_FIRST_FULL_FORMAT = 2


@dataclass(frozen=True)
class ChangedSetting:
    group: str
    name: str
    #: A JSON value; None if it is not set.
    a: object
    b: object


def has_every_argument(header: Header) -> bool:
    return header.format >= _FIRST_FULL_FORMAT


def changed_settings(
    a: Header, b: Header, microbatches: tuple[int | None, int | None]
) -> list[ChangedSetting]:
    """Only what both runs recorded can be said to have changed."""
    changes = _changes("layout", _layout(a, microbatches[0]), _layout(b, microbatches[1]))
    if not (a.format and b.format):  # A public trace has a layout and nothing more.
        return changes
    changes += _changes("device", _device(a), _device(b))
    changes += _changes("versions", a.versions, b.versions)
    if has_every_argument(a) and has_every_argument(b):
        changes += _changes("commits", a.commits, b.commits)
    unknown = set(arguments_not_compared(a, b))
    changes += [each for each in _changes("arguments", a.arguments, b.arguments) if each.name not in unknown]
    return changes + _changes("settings", a.settings, b.settings)


def arguments_not_compared(a: Header, b: Header) -> list[str]:
    """Those that one run has and the other's format could not hold."""
    if a.format == b.format:
        return []
    older, newer = (a, b) if a.format < b.format else (b, a)
    if has_every_argument(older):
        return []
    # An argument that was looked at and found unset is in `accepts` alone.
    looked_at = {*older.arguments, *map(str, older.accepts or ())}
    return sorted(set(newer.arguments) - looked_at)


def _layout(header: Header, microbatches: int | None) -> Json:
    layout = header.layout
    return {
        "ranks": layout.world_size,
        "schedule": layout.schedule,
        "chunks": layout.chunks,
        "microbatches": microbatches,
        **layout.parallel_sizes,
    }


def _device(header: Header) -> Json:
    return {"kind": header.device_kind, "name": header.device_name, "total_bytes": header.place.total_bytes}


def _changes(group: str, a: Json, b: Json) -> list[ChangedSetting]:
    changes = []
    for name in sorted({*a, *b}):
        before, after = _as_strict_json(a.get(name)), _as_strict_json(b.get(name))
        if before != after:
            changes.append(ChangedSetting(group, name, before, after))
    return changes


def _as_strict_json(value: object) -> object:
    """With NaN and infinity as text: JSON has no such numbers, and NaN would differ from itself."""
    return json.loads(json.dumps(value), parse_constant=str)
