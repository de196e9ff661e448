"""How a rank ends: by an exception, an exit or Ctrl-C. No message is kept, since it could hold anything."""

from __future__ import annotations

import dis
import functools
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any, Callable, Dict

from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.runtime.hooks import hooks_at
from mindspeed_perf.runtime.recording.position import position
from mindspeed_perf.runtime.recording.step import Step
from mindspeed_perf.schema.stack_dumps import frame_text
from mindspeed_perf.stacks.hook_targets import EXITS, LOAD_CHECKPOINT_NAME
from mindspeed_perf.stacks.lost_peers import is_lost_peer

#: The heartbeat's `ended`.
Ending = Dict[str, Any]
_MOST_FRAMES = 100


def describe(error: BaseException | None, step: Step | None) -> Ending:
    """With None, the script has returned."""
    where = position(step)
    ending = {"time_s": round(time.time(), 3), "step": where["step"], "open_spans": where["open_spans"]}
    if error is None:
        return {"how": "return", **ending}
    ending["stack"] = _stack_of(error)
    if isinstance(error, SystemExit):
        return {"how": "exit", "status": _exit_status(error.code), **ending}
    if isinstance(error, KeyboardInterrupt):
        return {"how": "signal", "signal": "SIGINT", **ending}
    return {"how": "exception", "error": type(error).__name__, "peer_lost": is_lost_peer(error), **ending}


def is_failure(ending: Ending | None) -> bool:
    if ending is None:
        return False
    if ending["how"] != "exit":
        return bool(ending["how"] == "exception")
    if ending["status"] is None:
        return ending["step"] is None
    # Megatron exits with status 0 when it cannot load a checkpoint.
    loading = any(frame.endswith(f" in {LOAD_CHECKPOINT_NAME}\n") for frame in ending["stack"])
    return bool(ending["status"]) or loading


class ExitWatch:
    """Sees what ends the script outside a step, with no wrapper around the job and no `sys.excepthook`.

    Python leaves an uncaught exception in `sys.last_value`. An exit leaves nothing, so `sys.exit` is hooked.
    Of a bare `raise SystemExit` we learn only that the script did not return.
    """

    def __init__(self, current_step: Callable[[], Step | None]) -> None:
        self._current_step = current_step
        self._guard = Guard("noting the exit status")
        self._hooks = hooks_at(EXITS, [self._guard], self._wrap_exit)
        self._script: FrameType | None = None
        self.forget()

    def start(self) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        self._script = next(filter(_is_script, frames), None)
        for hook in self._hooks:
            self._guard.attempt(hook.install)

    def stop(self) -> None:
        self._script = None
        for hook in self._hooks:
            hook.remove()

    def forget(self) -> None:
        """The job goes on, so whatever was raised until now did not end it."""
        self._earlier_error = getattr(sys, "last_value", None)
        self._ending: Ending | None = None

    def uncaught_error(self) -> BaseException | None:
        error = getattr(sys, "last_value", None)
        if error is None or error is self._earlier_error or hasattr(sys, "ps1"):
            return None
        # An interactive prompt, and an extension that prints an error and goes on, also set that value.
        left_script = any(_is_script(frame) for frame, _ in traceback.walk_tb(error.__traceback__))
        return error if left_script else None

    def ending(self) -> Ending | None:
        """Once the script is over. None if it seems to have returned."""
        error = self.uncaught_error()
        if error is not None and (self._ending is None or "status" in self._ending):
            self._ending = describe(error, self._current_step())
        if self._ending is None and self._script is not None and not _has_returned(self._script):
            self._ending = {**describe(SystemExit(), self._current_step()), "status": None}
        return self._ending

    def ending_during_shutdown(self) -> Ending | None:
        """Python waits for the job's threads before it runs exit handlers, and that can last for ever."""
        if self._ending is None and self.uncaught_error() is None:
            return None
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        while frame is not None and frame.f_back is not None:
            frame = frame.f_back
        is_over = frame is None or frame.f_globals.get("__name__") == "threading"
        return self.ending() if is_over else None

    def _wrap_exit(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def exit_(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            except SystemExit as request:
                self._guard.attempt(self._note_exit, request)
                raise

        return exit_

    def _note_exit(self, request: SystemExit) -> None:
        """It takes no lock, since jobs exit from signal handlers."""
        if threading.get_ident() != threading.main_thread().ident:
            return  # That ends only the thread.
        status, cause = _exit_status(request.code), request.__context__
        if status and is_failure(self._ending):
            return  # multiprocessing passes a worker's status on with an exit of its own.
        ending = describe(request, self._current_step())
        # In `except Exception: sys.exit(1)`, the exception says more.
        if is_failure(ending) and isinstance(cause, Exception):
            ending = {**describe(cause, self._current_step()), "status": status}
        self._ending = ending


def _is_script(frame: FrameType) -> bool:
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("__main__", "<module>")


def _has_returned(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")


def _exit_status(code: object) -> int:
    if code is None:
        return 0
    return code % 256 if isinstance(code, int) else 1


def _stack_of(error: BaseException) -> list[str]:
    """Without source lines, since that of a `raise` holds the message."""
    trace = error.__traceback__
    caller: FrameType | None = None if trace is None else trace.tb_frame.f_back
    callers = [] if caller is None else list(traceback.walk_stack(caller))
    return [
        frame_text(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in [*reversed(callers), *traceback.walk_tb(trace)][-_MOST_FRAMES:]
        if frame.f_globals is not globals()  # Our wrapper of `sys.exit`.
    ]
