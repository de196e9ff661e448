"""What the planner assumed or could not measure, in words."""

from __future__ import annotations

from typing import Any, Callable

#: A function for each kind of note, which its argument's annotation names.
SENTENCES: tuple[Callable[[Any], str], ...] = ()
