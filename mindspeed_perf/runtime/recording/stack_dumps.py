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

    def append_to(self, path: str) -> None:
        opened = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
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


class _SigtermDump:
    """Writes the stack, and then lets the signal end the process as it would have."""

    def __init__(self, descriptor: _Descriptor) -> None:
        self._output = _Output(descriptor)
        #: The address of faulthandler's own signal handler, once it is known.
        self.handler: int | None = None

    def arm(self) -> None:
        # Around a handler of the job's, ours would restart the system calls that the signal should end.
        # Process 1 ignores a signal that it does not handle.
        if hasattr(faulthandler, "register") and not _signal_handler(signal.SIGTERM) and os.getpid() != 1:
            faulthandler.unregister(signal.SIGTERM)  # An entry whose handler was replaced would stay idle.
            faulthandler.register(signal.SIGTERM, self._output, all_threads=False, chain=True)
            self.handler = _signal_handler(signal.SIGTERM)

    def disarm(self) -> bool:
        """Returns whether it was still ours. Unregistering would also remove a later handler of the job's."""
        is_ours = self._output.is_in_use() and _signal_handler(signal.SIGTERM) == self.handler
        if is_ours:
            faulthandler.unregister(signal.SIGTERM)
        return is_ours


class _TimerDump:
    """Writes every thread's stack, unless Python code arms it again in time."""

    def __init__(self, descriptor: _Descriptor, timeout_s: float) -> None:
        self._output = _Output(descriptor)
        self.timeout_s = timeout_s

    def arm(self) -> None:
        faulthandler.dump_traceback_later(self.timeout_s, file=self._output)
        if not self._output.is_in_use():  # On this Python we could not tell ours from the job's.
            faulthandler.cancel_dump_traceback_later()

    def disarm(self) -> bool:
        """Returns whether it was still ours."""
        is_ours = self._output.is_in_use()
        if is_ours:
            faulthandler.cancel_dump_traceback_later()
        return is_ours


def _job_may_use_the_timer(handler: int | None) -> bool:
    """faulthandler does not say, but it holds a file for `enable()`, each signal and the timer.

    It holds none that was given as a number, as pytest does. So any count that does not add up is a yes.
    """
    files = [held for held in gc.get_referents(faulthandler) if not isinstance(held, (dict, _Output))]
    others = signal.valid_signals() - {signal.SIGTERM}
    signals = sum(_signal_handler(number) == handler for number in others) if handler else 0
    return len(files) != faulthandler.is_enabled() + signals


class StackDumps:
    def __init__(self, stall_s: float) -> None:
        self._guard = Guard("the stacks file")
        self._descriptor = _Descriptor()
        self._sigterm = _SigtermDump(self._descriptor)
        self._timer = _TimerDump(self._descriptor, max(stall_s, _SHORTEST_TIMEOUT_S))
        self._path: str | None = None
        #: Held to arm or disarm, and over a fork.
        self._lock = threading.RLock()
        self._paused: list[_SigtermDump | _TimerDump] = []
        self._stopped = threading.Event()

    def start(self) -> None:
        """On the training thread. Dumps go nowhere until the writer has opened the file."""
        global _running
        _running = self
        with self._lock:
            self._guard.attempt(self._arm_dumps)

    def _arm_dumps(self) -> None:
        self._sigterm.arm()
        if not _job_may_use_the_timer(self._sigterm.handler):
            threading.Thread(target=self._keep_timer_away, name="mindspeed_perf-lock", daemon=True).start()
            self._timer.arm()

    def stop(self) -> None:
        global _running
        if _running is self:
            _running = None
        self._stopped.set()
        with self._lock:
            self._disarm_dumps()

    def _disarm_dumps(self) -> list[_SigtermDump | _TimerDump]:
        dumps: list[_SigtermDump | _TimerDump] = [self._timer, self._sigterm]
        return [dump for dump in dumps if dump.disarm()]

    def _keep_timer_away(self) -> None:
        """Not the writer's job, since a slow disk would then let the timer run out."""
        while not self._stopped.wait(self._timer.timeout_s / 4):
            with self._lock:
                if not self._timer.disarm():
                    return
                self._guard.attempt(self._timer.arm)

    def take_held_lock_stack(self, path: str, thread: int) -> tuple[str, ...] | None:
        """On the writer's thread, before each beat. It also makes the file, if that is missing."""
        return self._guard.attempt(self._read_and_empty, path, thread)  # type: ignore[no-any-return]

    def _read_and_empty(self, path: str, thread: int) -> tuple[str, ...] | None:
        with contextlib.suppress(OSError):  # The heartbeat reports a disk that fails.
            if self._path is None or not os.path.exists(path):
                self._descriptor.append_to(path)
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

    def before_fork(self) -> None:
        """A child inherits neither dump.

        Its SIGTERM would read as this rank's. And as it exits, it would wait for ever for the timer's
        thread, which it does not have.
        """
        self._lock.acquire()
        self._paused = self._disarm_dumps()

    def after_fork(self, in_child: bool) -> None:
        try:
            for dump in [] if in_child else self._paused:
                self._guard.attempt(dump.arm)
        finally:
            self._lock.release()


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
