"""Our hooks must be invisible to `torch.compile`, or they would break its graphs."""

from __future__ import annotations

import sys
from typing import Callable


def check() -> Callable[[], bool]:
    """torch's function that is true only while the compiler traces its caller."""
    torch = sys.modules.get("torch")
    newer = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", None)
    return newer or getattr(getattr(torch, "_utils", None), "is_compiling", bool)
