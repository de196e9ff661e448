"""JSON text as values. Most of the time of reading step lines goes here."""

from __future__ import annotations

import json
from typing import Any, Callable

_quick_loads: Callable[[bytes], Any]
try:
    import msgspec

    _quick_loads = msgspec.json.Decoder().decode
    _REFUSALS: tuple[type[Exception], ...] = (msgspec.DecodeError, ValueError, RecursionError)
except ImportError:  # It only adds speed, and a cluster without a network may lack it.
    _quick_loads, _REFUSALS = json.loads, (ValueError, RecursionError)


def parse(text: bytes) -> Any:
    """None if it is not JSON."""
    try:
        return _quick_loads(text)
    except _REFUSALS:
        pass
    try:
        return json.loads(text)  # It also takes NaN, a byte order mark and lone surrogates.
    except (ValueError, RecursionError):
        return None
