"""Lets a command that waits clean up after itself, however it is told to stop."""

from __future__ import annotations

import contextlib
import signal
from typing import Iterator


@contextlib.contextmanager
def interrupted_by_signals() -> Iterator[list[int]]:
    """SIGTERM and SIGHUP act as Ctrl-C does, so that `finally` blocks run.

    Each is also noted, since Python drops an exception that is raised in a finalizer or a fork's hooks.
    """
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    previous = {
        number: signal.signal(number, interrupt)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) is not signal.SIG_IGN  # As under nohup.
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
