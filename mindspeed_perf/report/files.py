"""Writing the files that a command was asked for."""

from __future__ import annotations

import os
from contextlib import contextmanager
from typing import BinaryIO, Iterator

from mindspeed_perf.schema import atomic_file
from mindspeed_perf.schema.errors import UserError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """An atomic write whose failure is one line for the user."""
    try:
        with atomic_file.replacing(path) as file:
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from error
