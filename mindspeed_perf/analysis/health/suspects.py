"""The ranks that a hang or a death leads back to, and the evidence for that."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class Reason(enum.Enum):
    """The values are those of `suspect_reason` in the JSON."""

    ENDED_FIRST = "ended_first"
    DEVICE_ERROR = "device_error"
    DEVICE_STUCK = "device_stuck"
    HOLDS_LOCK = "holds_lock"
    WAITS_FOR_NOBODY = "waits_for_nobody"
    #: Every rank waits, and these few are not in the collective that the others are in.
    SKIPPED_COLLECTIVE = "skipped_collective"
    STILL_RUNNING = "still_running"


@dataclass(frozen=True)
class Suspects:
    ranks: list[int]
    reason: Reason
