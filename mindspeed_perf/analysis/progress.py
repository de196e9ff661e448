"""Lets a command follow long loops. How that is shown is up to `report/`."""

from __future__ import annotations

import enum
from contextvars import ContextVar
from typing import Iterator, Protocol, Sequence, TypeVar

Item = TypeVar("Item")


class Work(enum.Enum):
    OPENING_RANKS = enum.auto()
    READING_RANKS = enum.auto()
    LOADING_STEPS = enum.auto()
    DRAWING_STEPS = enum.auto()
    WRITING_STEPS = enum.auto()
    WRITING_RANKS = enum.auto()


class Tracker(Protocol):
    def track(self, items: Sequence[Item], work: Work) -> Iterator[Item]: ...


TRACKER: ContextVar[Tracker | None] = ContextVar("tracker", default=None)


def tracked(items: Sequence[Item], work: Work) -> Iterator[Item]:
    tracker = TRACKER.get()
    return iter(items) if tracker is None else tracker.track(items, work)
