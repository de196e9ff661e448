"""Progress for work that turns out to be long."""

from __future__ import annotations

import sys
import time
from typing import Iterator, Sequence, TypeVar

Item = TypeVar("Item")
_QUIET_S = 2.0


def tracked(items: Sequence[Item], doing: str) -> Iterator[Item]:
    """On stderr, so that JSON on stdout stays whole."""
    in_place = sys.stderr.isatty()
    next_s, shown = time.monotonic() + _QUIET_S, False
    for done, item in enumerate(items):
        if time.monotonic() >= next_s:
            next_s, shown = time.monotonic() + (0.2 if in_place else _QUIET_S), True
            print(f"{doing}: {done} of {len(items)}", end="\r" if in_place else "\n", file=sys.stderr)
        yield item
    if shown and in_place:
        print("\033[K", end="", file=sys.stderr)
