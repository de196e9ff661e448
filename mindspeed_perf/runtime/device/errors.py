"""Tells the job's device errors, which must reach the job, from errors of our own.

A device reports a failed operator in whichever call comes next, which may be ours. torch_npu reports it
only once, and then drops every later operator: a rank that swallowed the error would compute nothing.
"""

from __future__ import annotations

import functools
import re
from typing import Any, Callable, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_MARK = "_mindspeed_perf_from_device"
# After these the device is lost, even if the text also names an event.
_FATAL = re.compile(r"The Inner error is reported|FORCE STOP|\bUCE\b")
_FROM_A_RUNTIME = re.compile(r"\b(CUDA|NPU|HIP) (error|function error)|ERR\d{5}")
_KNOWN_TO_BE_OURS = re.compile(
    r"both events|event device .* does not match|event last recorded in a capturing stream"
    r"|device not ready|invalid resource handle|NVTX functions not installed"
    # CANN: no event left, unfinished, invalid or reversed timestamp, captured stream or event.
    r"|(?<!PID:)\b(207007|507006|107006|107007|107027|107028)\b",
    re.IGNORECASE,
)


def mark_job_error(error: BaseException) -> None:
    """For an error that came out of a device call. It is the job's, unless it is known to be ours."""
    # The other classes mean that we called wrongly, and such a call never reaches the device.
    from_runtime = isinstance(error, (RuntimeError, OSError))
    if not from_runtime or isinstance(error, (NotImplementedError, RecursionError)):
        return
    if not _KNOWN_TO_BE_OURS.search(str(error)):
        setattr(error, _MARK, True)


def is_job_error(error: BaseException | None) -> bool:
    """Whether a guard must let this error pass. The text decides where no device call of ours raised it."""
    if getattr(error, _MARK, False):
        return True
    if not isinstance(error, RuntimeError):
        return False
    text = str(error)
    return bool(_FATAL.search(text) or (_FROM_A_RUNTIME.search(text) and not _KNOWN_TO_BE_OURS.search(text)))


def device_call(function: Function) -> Function:
    """Decorates a function that calls the device's runtime and does little else."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            mark_job_error(error)
            raise

    return cast(Function, call)
