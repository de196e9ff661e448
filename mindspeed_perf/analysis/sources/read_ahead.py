"""Asks the system for parts of files before they are read.

A run is thousands of small reads. Unless they are cached, waiting for each in turn takes most of the time.
"""

from __future__ import annotations

import os
from typing import Iterable


def ask_for(descriptor: int, ranges: Iterable[tuple[int, int]]) -> None:
    """Each range is an offset and a length."""
    if hasattr(os, "posix_fadvise"):
        try:
            for offset, length in ranges:
                os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_WILLNEED)
        except OSError:
            return  # It is only a hint.


def ask_for_file(path: str | os.PathLike[str], ranges: Iterable[tuple[int, int]]) -> None:
    if hasattr(os, "posix_fadvise"):
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except OSError:
            return  # Whoever reads the file reports that.
        ask_for(descriptor, ranges)
        os.close(descriptor)
