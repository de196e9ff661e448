"""Notes in words. Each part of the report registers the sentences for its own kinds of note."""

from __future__ import annotations

import functools


@functools.singledispatch
def note_text(note: object) -> str:
    return str(note)
