"""Which launches ran alike: with the same layout, hosts, devices, versions, arguments and settings."""

from __future__ import annotations

from typing import Sequence

from mindspeed_perf.analysis.changed_settings import ChangedSetting, changed_settings
from mindspeed_perf.analysis.sources.launches import RecordedLaunch
from mindspeed_perf.analysis.sources.records import Header
from mindspeed_perf.schema.layout import Rank
from mindspeed_perf.stacks.neutral_arguments import can_affect_speed

# Our own release, and the settings that only say what is recorded.
_NEUTRAL_NAMES = frozenset(
    (
        "mindspeed_perf",
        "ML_VERSION",
        "MINDSPEED_PERF",
        *(f"MINDSPEED_PERF_{name}" for name in ("DIR", "DISK_MB", "EVENTS", "PROFILE", "RECORD", "STALL_S")),
    )
)


def configuration_numbers(launches: Sequence[RecordedLaunch]) -> list[int]:
    """By launch, rising from 0. A launch that did no step has the number of the one before it."""
    numbers, number, previous = [], 0, None
    for launch in launches:
        if len(launch.steps):
            if previous is not None and (speed_changes(previous, launch) or moved_ranks(previous, launch)):
                number += 1
            previous = launch
        numbers.append(number)
    return numbers


def speed_changes(earlier: RecordedLaunch, later: RecordedLaunch) -> list[ChangedSetting]:
    """Those that can affect the job's speed."""
    changes = changed_settings(earlier.first.header, later.first.header, (None, None))
    return [change for change in changes if _matters(change)]


def moved_ranks(earlier: RecordedLaunch, later: RecordedLaunch) -> list[int]:
    """Those that run on another host or device."""
    both = sorted(earlier.logs.keys() & later.logs.keys())
    return [rank for rank in both if _has_moved(earlier.logs[rank].header, later.logs[rank].header)]


def places(launches: Sequence[RecordedLaunch]) -> list[Rank]:
    """Each rank as the last of those launches that has it knows it."""
    by_rank = {rank: log.place for launch in launches for rank, log in launch.logs.items()}
    return [by_rank[rank] for rank in sorted(by_rank)]


def _matters(change: ChangedSetting) -> bool:
    if change.group == "arguments":
        return can_affect_speed(change.name)
    if change.group in ("device", "versions", "commits") and None in (change.a, change.b):
        return False  # One of the launches could not find it out.
    return change.name not in _NEUTRAL_NAMES


def _has_moved(before: Header, after: Header) -> bool:
    if (before.place.host, before.place.device) != (after.place.host, after.place.device):
        return True
    devices = ((before.device_uuid, after.device_uuid), (before.device_name, after.device_name))
    return any(old and new and old != new for old, new in devices)
