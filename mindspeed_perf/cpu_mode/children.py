"""Carries CPU mode into the processes that `multiprocessing` spawns. A forked one has it already."""

from __future__ import annotations

import functools
from multiprocessing import spawn
from typing import Any

# The child has not been given its parent's path yet, and may need it to find this package.
_START_UP = """
import sys
sys.path[:] = path
from mindspeed_perf import cpu_mode
cpu_mode._turn_on()
"""


def redirect() -> None:
    describe_parent = spawn.get_preparation_data

    @functools.wraps(describe_parent)
    def with_cpu_mode(name: str) -> dict[str, Any]:
        preparation = describe_parent(name)
        return {**preparation, "mindspeed_perf_cpu_mode": _StartUp(preparation["sys_path"])}

    spawn.get_preparation_data = with_cpu_mode


class _StartUp:
    """Runs as the child unpickles it, which is before the child imports the script, and so Megatron."""

    def __init__(self, path: list[str]) -> None:
        self._path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_START_UP, {"path": self._path})
