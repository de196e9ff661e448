"""Tells torch's own code, which must hear the truth about the device, from everyone else's."""

from __future__ import annotations

import sys


def called_by_torch() -> bool:
    """Whether torch called the function that is asking."""
    module = sys._getframe(2).f_globals.get("__name__") or ""
    return module.partition(".")[0] == "torch"
