"""Writing a file without ever leaving half of one."""

from __future__ import annotations

import os
from contextlib import contextmanager, suppress
from typing import BinaryIO, Iterator


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the path's place only once it is complete."""
    if os.path.exists(path) and not os.path.isfile(path):  # A pipe must be written to, not replaced.
        with open(path, "wb") as file:
            yield file
        return
    target = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(target), f".mindspeed-perf-{os.urandom(6).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            yield file
        os.replace(draft, target)
    finally:
        with suppress(OSError):
            os.unlink(draft)
