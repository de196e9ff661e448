"""What a reader should know about missing or doubtful data."""

from __future__ import annotations


class Note:
    """Each kind is a dataclass of facts, beside the code that finds it. `report/` puts it into words."""
