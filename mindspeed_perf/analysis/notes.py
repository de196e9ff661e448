"""What a reader should know about missing or doubtful data."""

from __future__ import annotations

import enum


class Note:
    """Each kind is a dataclass of facts, beside the code that finds it. `report/` puts it into words."""


class PlainNote(Note, enum.Enum):
    """The notes that have no facts to carry."""

    NO_STEPS = enum.auto()
    GRAPHED_STEPS = enum.auto()
    MISSING_DEVICE_TIMES = enum.auto()
    MISSING_DATA_WAIT = enum.auto()
    LATEST_CONFIGURATION = enum.auto()
    STAGE_COUNTS_DIFFER = enum.auto()
    BATCH_SIZES_DIFFER = enum.auto()
