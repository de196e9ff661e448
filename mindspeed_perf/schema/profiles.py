"""A request for a kernel trace, a rank's answer, and the trace's folder. See docs/run-format.md."""

from __future__ import annotations

import json
import os
import re
import stat
from pathlib import Path
from typing import Any, NamedTuple

REQUEST_NAME = "profile-request.json"
#: A rank looks for a request no more often than this.
POLL_S = 10.0
MOST_RANKS, MOST_STEPS = 8, 5
#: A longer pause in a profiled step counts as a hang.
LONGEST_PAUSE_S = 300.0
#: The states of an answer.
OFF, READY, WAITING, TRACING, DONE, REFUSED = "off", "ready", "waiting", "tracing", "done", "refused"

_LARGEST_REQUEST_BYTES = 4096
_TRACE_FOLDER = re.compile(r".*\.step-\d+\.profile")


class Request(NamedTuple):
    id: str
    #: The names under which the ranks record the launch that is meant.
    launches: list[str]
    ranks: list[int]
    first_step: int
    num_steps: int

    def to_bytes(self) -> bytes:
        return json.dumps(self._asdict()).encode() + b"\n"


class Answer(NamedTuple):
    """The heartbeat's `profile`."""

    state: str
    request: str | None = None
    reason: str | None = None
    #: The trace's, beside the heartbeat.
    folder: str | None = None
    first_step: int | None = None
    last_step: int | None = None
    #: What starting, stopping and writing took.
    pause_s: float | None = None

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value is not None}


def read_request(path: str) -> Request:
    """Raises ValueError for anything but a request. It follows no link, and waits for no pipe."""
    if not stat.S_ISREG(os.lstat(path).st_mode):
        raise ValueError("it is not a plain file")
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        text = os.read(descriptor, _LARGEST_REQUEST_BYTES + 1)
    finally:
        os.close(descriptor)
    if len(text) > _LARGEST_REQUEST_BYTES:
        raise ValueError(f"it has over {_LARGEST_REQUEST_BYTES} bytes")
    try:
        content = json.loads(text)
    except (RecursionError, ValueError):
        raise ValueError("it is not JSON") from None
    if not isinstance(content, dict):
        raise ValueError("it is not a JSON object")
    values: list[Any] = [content.get(key) for key in Request._fields]
    return _checked(Request(*values))


def _checked(request: Request) -> Request:
    if not (isinstance(request.id, str) and re.fullmatch(r"[\w-]{1,64}", request.id)):
        raise ValueError("`id` is not a short word")
    if not _is_list(request.launches, str):
        raise ValueError("`launches` is not a list of names")
    if not (_is_list(request.ranks, int) and len(request.ranks) <= MOST_RANKS and min(request.ranks) >= 0):
        raise ValueError(f"`ranks` is not a list of 1 to {MOST_RANKS} ranks")
    if type(request.first_step) is not int or not 0 <= request.first_step < 2**32:
        raise ValueError("`first_step` is not a step")
    if type(request.num_steps) is not int or not 1 <= request.num_steps <= MOST_STEPS:
        raise ValueError(f"`num_steps` is not a number from 1 to {MOST_STEPS}")
    return request


def _is_list(values: Any, kind: type) -> bool:
    return isinstance(values, list) and bool(values) and all(type(value) is kind for value in values)


def trace_folder_name(launch: str, first_step: int) -> str:
    return f"{launch}.step-{first_step}.profile"


def is_trace_folder(name: str) -> bool:
    return bool(_TRACE_FOLDER.fullmatch(name))


def trace_bytes(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*") if path.is_file())
