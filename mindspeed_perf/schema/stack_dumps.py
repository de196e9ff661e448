"""The stacks file, which Python's faulthandler writes for a rank that can run no Python."""

from __future__ import annotations

import re
from typing import NamedTuple

STACKS_SUFFIX = ".stacks.txt"
_SIGTERM_HEADING = "Stack (most recent call first):"
_THREAD_HEADING = re.compile(r"(?:Current thread|Thread) (0x[0-9a-f]+)")
_FRAME = re.compile(r'  File "(.*)", line (\S+) in (.*)')


class StackDumps(NamedTuple):
    """Each stack has the outermost frame first, and is None if there was no such dump."""

    #: The training thread's, while native code held Python's lock.
    held_lock: tuple[str, ...] | None = None
    #: Where SIGTERM ended the process.
    sigterm: tuple[str, ...] | None = None


def frame_text(file: str, line: object, function: str) -> str:
    """As the first line of a frame in the heartbeat's `stack`."""
    return f'  File "{file}", line {line}, in {function}\n'


def parse(text: str, thread: int | None) -> StackDumps:
    """`thread` is the heartbeat's."""
    stacks: dict[str, list[str]] = {}
    frames: list[str] = []
    for line in text.splitlines():
        if line.startswith("Timeout ("):
            stacks["held_lock"] = []
        elif line.endswith(_SIGTERM_HEADING):
            frames = stacks["sigterm"] = []
        elif heading := _THREAD_HEADING.match(line):
            frames = []
            if int(heading[1], 16) == thread:
                stacks["held_lock"] = frames
        elif frame := _FRAME.match(line):
            frames.append(frame_text(*frame.groups()))
    return StackDumps(**{name: tuple(reversed(stack)) for name, stack in stacks.items()})
