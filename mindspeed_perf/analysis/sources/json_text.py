"""JSON text as values."""

from __future__ import annotations

import json
from typing import Any

import msgspec

REFUSALS = (msgspec.DecodeError, ValueError, RecursionError)


def parse(text: bytes) -> Any:
    """None if it is not JSON."""
    try:
        return msgspec.json.decode(text)
    except REFUSALS:
        pass
    try:
        return json.loads(text)  # It also takes NaN, a byte order mark and lone surrogates.
    except (ValueError, RecursionError):
        return None
