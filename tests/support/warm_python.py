"""Starts Python programs by forking a server that has imported torch, which is most of a short job's time.

A program gets its own arguments, environment, folder and session, and ends through Python's own exit.
Neither Megatron nor the package is imported for it. torchrun is the real one, with forked workers.
The server's objects are frozen: a test of real collections must call `gc.unfreeze()` in its job.
"""

from __future__ import annotations

import atexit
import functools
import gc
import importlib
import inspect
import os
import runpy
import subprocess
import sys
import time
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Callable, Mapping, NamedTuple, Sequence

# Of torch, only what CPU mode loads before it replaces torch's functions.
_PRELOADED = ("torch._dynamo", "torch.distributed.run", "setuptools", "tensorboard.summary")
# torch reads these as it loads. The values are CPU mode's.
_SERVER_VARIABLES = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}


class Program(NamedTuple):
    #: What follows `python`: "-c CODE", "-m MODULE" or a script, and the arguments.
    words: Sequence[str]
    env: Mapping[str, str]
    cwd: str
    #: The file that takes its output. With None, it shares its parent's.
    log: str | None = None
    #: If the program is torchrun, how many workers it will start.
    workers: int = 0


class Process:
    """The part of `subprocess.Popen` that torchrun and the tests use."""

    def __init__(self, pid: int, reap: Callable[[int], int | None]) -> None:
        self.pid, self._reap = pid, reap
        self.returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None:
            self.returncode = self._reap(self.pid)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        began_s = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - began_s > timeout:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(0.05)
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)


def start(program: Program) -> Process:
    return Process(_ask(program), reap=_ask)


def _ask(request: Program | int) -> int | None:
    """A program is answered with its process id, and a process id with its exit status so far."""
    _server().send(request)
    return _server().recv()


@functools.lru_cache(maxsize=None)
def _server() -> Connection:
    ours, theirs = Pipe()
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    server = subprocess.Popen(
        [sys.executable, "-c", f"import {__name__} as server; server.main({theirs.fileno()})"],
        env={**env, **_SERVER_VARIABLES},
        cwd=Path(__file__).resolve().parents[2],
        stdin=subprocess.DEVNULL,
        pass_fds=[theirs.fileno()],
    )
    theirs.close()
    atexit.register(server.wait)
    atexit.register(ours.close)
    return ours


def main(descriptor: int) -> None:
    """Each fork comes back here with its program, so that no frame of its parent's is left to unwind."""
    gc.disable()
    for name in _PRELOADED:
        importlib.import_module(name)
    speed_up_inspect()
    gc.freeze()
    gc.enable()
    libraries = sys.path[1:]

    program = _serve(Connection(descriptor))
    _move_in(program)
    if program.workers:
        program = _fork_workers(program)
    folders = program.env.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:] = [*filter(None, folders), *libraries]
    importlib.invalidate_caches()
    _run(program.words)


def speed_up_inspect() -> None:
    # Megatron reads its own source for the flags' help texts, each time that it parses arguments.
    inspect.getsource = functools.lru_cache(maxsize=None)(inspect.getsource)
    # Its first step asks about a frame, for which `inspect` resolves and keeps every module's path.
    inspect.getmodule(compile("", __name__, "exec"), _filename=os.devnull)


def _serve(tests: Connection) -> Program:
    while True:
        try:
            request = tests.recv()
        except EOFError:
            os._exit(0)
        if not isinstance(request, Program):
            tests.send(_reap(request))
        elif os.fork() == 0:
            os.setsid()
            tests.send(os.getpid())  # Only now can its group be signalled.
            tests.close()
            return request


def _fork_workers(torchrun: Program) -> Program:
    """Fork them before torchrun has threads. Each waits for the command that torchrun would have run."""
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    waiting = []
    for _ in range(torchrun.workers):
        orders, sender = Pipe(duplex=False)
        pid = os.fork()
        waiting.append((pid, sender))
        if pid == 0:
            os.setsid()
            for _, inherited in waiting:
                inherited.close()
            with orders:
                worker = orders.recv()
            _move_in(worker)
            return worker

    def start_worker(handler: object, command: Sequence[str], env: Mapping[str, str]) -> Process:
        pid, sender = waiting.pop(0)
        assert command[1] == "-u", command  # The server's output is unbuffered already.
        sender.send(Program(command[2:], env, torchrun.cwd))
        return Process(pid, _reap)

    SubprocessHandler._popen = start_worker
    return torchrun


def _reap(pid: int) -> int | None:
    ended, status = os.waitpid(pid, os.WNOHANG)
    if not ended:
        return None
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _move_in(program: Program) -> None:
    os.chdir(program.cwd)
    os.environ.clear()
    os.environ.update(program.env)
    if program.log is not None:
        with open(program.log, "ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)


def _run(words: Sequence[str]) -> None:
    if words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        sys.path.insert(0, "")
        exec(words[1], vars(sys.modules["__main__"]))
    elif words[0] == "-m":
        sys.argv = list(words[1:])
        sys.path.insert(0, os.getcwd())
        # torchrun's module is loaded, and runpy warns of running a loaded module.
        sys.modules.pop(words[1], None)
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = list(words)
        sys.path.insert(0, os.path.dirname(os.path.abspath(words[0])))
        runpy.run_path(words[0], run_name="__main__")
