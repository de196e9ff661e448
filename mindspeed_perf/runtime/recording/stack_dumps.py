"""Stacks from a rank that can run no Python: its lock is held in native code, or SIGTERM is ending it.

Both come from faulthandler, which is C and needs no lock. A Python handler for SIGTERM would keep a rank
that is blocked in native code from dying. faulthandler has one timer and one entry for each signal, so we
take only what the job leaves unused.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import os
import signal
import threading
import weakref

from mindspeed_perf.runtime.guard import Guard
from mindspeed_perf.schema import stack_dumps

# The timer reads other threads' stacks with no lock, which is safe only while they stand still.
_SHORTEST_TIMEOUT_S = 2.0
_LONGEST_FILE_BYTES = 2**20


def _signal_handler(number: int) -> int | None:
    """Its address, or None for the default action. `signal.getsignal` misses one set by native code."""
    import ctypes

    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return get(number)  # type: ignore[no-any-return]


class _Descriptor:
    """It stays open for as long as anyone, faulthandler included, could write to it."""

    def __init__(self) -> None:
        self.number = os.open(os.devnull, os.O_WRONLY)
        weakref.finalize(self, os.close, self.number).atexit = False

    def point_at(self, path: str, flags: int = 0) -> None:
        opened = os.open(path, os.O_WRONLY | flags, 0o666)
        try:
            os.dup2(opened, self.number, inheritable=False)
        finally:
            os.close(opened)


class _Output:
    """The file object for one use of faulthandler, which lets go of it when the job takes that use over."""

    def __init__(self, descriptor: _Descriptor) -> None:
        self._descriptor = descriptor

    def fileno(self) -> int:
        return self._descriptor.number

    def flush(self) -> None:
        pass

    def is_in_use(self) -> bool:
        return any(held is self for held in gc.get_referents(faulthandler))


def _job_may_use_the_timer() -> bool:
    """faulthandler does not say, but it holds a file for each use. One of them is that of `enable()`."""
    files = [held for held in gc.get_referents(faulthandler) if not isinstance(held, (dict, _Output))]
    return len(files) > faulthandler.is_enabled()


class StackDumps:
    def __init__(self, stall_s: float) -> None:
        self._timeout_s = max(stall_s, _SHORTEST_TIMEOUT_S)
        self._descriptor = _Descriptor()
        self._guard = Guard("the stacks file")
        self._timer_output, self._signal_output = _Output(self._descriptor), _Output(self._descriptor)
        self._our_handler: int | None = None
        self._path: str | None = None
        self._timer_guard = Guard("the stack of a rank that holds Python's lock")
        self._timer_lock = threading.RLock()
        self._paused_for_fork = False
        self._stopped = threading.Event()

    def start(self) -> None:
        """On the training thread. Dumps go nowhere until the writer has opened the file."""
        self._guard.attempt(self._take_what_is_free)

    def _take_what_is_free(self) -> None:
        global _running
        _running = self
        # Around a handler of the job's, ours would restart the system calls that the signal should end.
        # Process 1 ignores a signal that it does not handle.
        if hasattr(faulthandler, "register") and not _signal_handler(signal.SIGTERM) and os.getpid() != 1:
            faulthandler.unregister(signal.SIGTERM)  # An entry whose handler was replaced would stay idle.
            faulthandler.register(signal.SIGTERM, self._signal_output, all_threads=False, chain=True)
            self._our_handler = _signal_handler(signal.SIGTERM)
        if not _job_may_use_the_timer() and self._timer_guard.attempt(self._set_timer):
            threading.Thread(target=self._keep_timer_away, name="mindspeed_perf-lock", daemon=True).start()

    def stop(self) -> None:
        global _running
        if _running is self:
            _running = None
        self._stopped.set()
        with self._timer_lock:
            self._cancel_timer()
        # Unregistering restores the default action, also over a handler that the job has set since.
        if self._signal_output.is_in_use() and _signal_handler(signal.SIGTERM) == self._our_handler:
            faulthandler.unregister(signal.SIGTERM)

    def take_held_lock_stack(self, path: str, thread: int) -> tuple[str, ...] | None:
        """On the writer's thread, before each beat. It also makes the file, if that is missing."""
        return self._guard.attempt(self._tend_file, path, thread)  # type: ignore[no-any-return]

    def _tend_file(self, path: str, thread: int) -> tuple[str, ...] | None:
        with contextlib.suppress(OSError):  # The heartbeat reports a disk that fails.
            if self._path is None or not os.path.exists(path):
                self._descriptor.point_at(path, os.O_CREAT | os.O_APPEND)
                self._path = path
            elif os.fstat(self._descriptor.number).st_size:
                with open(path, errors="replace") as file:
                    dumps = stack_dumps.parse(file.read(_LONGEST_FILE_BYTES), thread)
                if dumps.sigterm is None:
                    os.ftruncate(self._descriptor.number, 0)
                    return dumps.held_lock
        return None

    def remove_empty_file(self) -> None:
        with contextlib.suppress(OSError):
            if self._path is not None and not os.path.getsize(self._path):
                os.remove(self._path)

    def _keep_timer_away(self) -> None:
        """Not the writer's job, since a slow disk would then let the timer run out."""
        while not self._stopped.wait(self._timeout_s / 4):
            with self._timer_lock:
                if not self._cancel_timer() or not self._timer_guard.attempt(self._set_timer):
                    return

    def _set_timer(self) -> bool:
        if self._stopped.is_set():
            return False
        faulthandler.dump_traceback_later(self._timeout_s, file=self._timer_output)
        if self._timer_output.is_in_use():
            return True
        faulthandler.cancel_dump_traceback_later()  # On this Python we could not tell ours from the job's.
        return False

    def _cancel_timer(self) -> bool:
        """Returns whether it was still ours."""
        is_ours = self._timer_output.is_in_use()
        if is_ours:
            faulthandler.cancel_dump_traceback_later()
        return is_ours

    def before_fork(self) -> None:
        """A child would wait for ever, as it exits, for the timer's thread, which it does not have."""
        self._timer_lock.acquire()
        self._paused_for_fork = self._cancel_timer()

    def after_fork(self, in_child: bool) -> None:
        try:
            if in_child:
                self._descriptor.point_at(os.devnull)  # A worker's SIGTERM is not this rank's.
            elif self._paused_for_fork:
                self._timer_guard.attempt(self._set_timer)
        finally:
            self._timer_lock.release()


_running: StackDumps | None = None
_forking = threading.local()


def _before_fork() -> None:
    dumps = _forking.dumps = _running
    if dumps is not None:
        dumps.before_fork()


def _after_fork(in_child: bool) -> None:
    dumps, _forking.dumps = getattr(_forking, "dumps", None), None
    if dumps is not None:
        dumps.after_fork(in_child)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(in_child=False),
        after_in_child=lambda: _after_fork(in_child=True),
    )
