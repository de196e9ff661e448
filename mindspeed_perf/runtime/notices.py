"""What we say in a job's log. Plain prints, since the job owns logging and the warning filters."""

from __future__ import annotations

import os
import sys
from typing import Any, TextIO

_said: set[str] = set()


def initialized_distributed() -> Any:
    """`torch.distributed` once the ranks have met, and None before."""
    module = sys.modules.get("torch.distributed")
    return module if module is not None and module.is_available() and module.is_initialized() else None


def rank() -> int:
    if distributed := initialized_distributed():
        return int(distributed.get_rank())
    text = os.environ.get("RANK", "")
    return int(text) if text.isdecimal() else 0


def announce(message: str) -> None:
    """Say something that holds for the whole job, from rank 0."""
    if rank() == 0:
        _write(sys.stdout, message)


def advise(message: str) -> None:
    """Warn once, from rank 0, of something that holds for the whole job."""
    if message not in _said and rank() == 0:
        _said.add(message)
        _write(sys.stderr, f"warning: {message}")


def warn(message: str) -> None:
    """Warn of something that happened on this rank."""
    _write(sys.stderr, f"warning on rank {rank()}: {message}")


def forget() -> None:
    _said.clear()


def _write(stream: TextIO | None, message: str) -> None:
    if stream is None:
        return
    try:
        stream.write(f"[mindspeed_perf] {message}\n")
        stream.flush()
    except (OSError, ValueError):
        return  # A closed or full log is no reason to stop training.
