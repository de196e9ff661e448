"""Imports torch and Megatron once, and forks each job from there: a supervisor, which forks the ranks.

It answers the lines "ready", "start FOLDER" and "end PID" with a process id, and ends with its input.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from pathlib import Path

import torch

from . import process
from .arrivals import Arrivals

_POLL_S = 0.02
_GRACE_S = 10


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    factories = process.load_megatron()
    supervisors = set()
    try:
        for line in sys.stdin:
            command, _, argument = line.rstrip("\n").partition(" ")
            if command == "ready":
                pid = os.getpid()
            elif command == "start":
                pid = _fork(_supervise, Path(argument), factories)
                supervisors.add(pid)
            else:
                pid = int(argument)
                supervisors.remove(pid)
                _end(pid)
            print(pid, file=answers)
    finally:
        for pid in supervisors:
            _end(pid)


def _fork(function, *args):
    pid = os.fork()
    if pid:
        return pid
    status = 1
    try:
        status = function(*args) or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def _end(supervisor):
    """Its id stays ours until it is reaped, so the group cannot be another's."""
    os.kill(supervisor, signal.SIGTERM)
    os.waitid(os.P_PID, supervisor, os.WEXITED | os.WNOWAIT)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(supervisor, signal.SIGKILL)  # Whatever the ranks started.
    os.waitpid(supervisor, 0)


def _supervise(folder, factories):
    """As torchrun does: hold the store, and end the other ranks when one fails."""
    os.setsid()
    job, working_folder = pickle.loads((folder / "job.pickle").read_bytes())
    os.chdir(working_folder)
    log = os.open(folder / "output.txt", os.O_WRONLY | os.O_APPEND)
    for stream, file in enumerate((os.open(os.devnull, os.O_RDONLY), log, log)):
        os.dup2(file, stream)
    listener = socket.create_server(("127.0.0.1", 0))
    address, port = listener.getsockname()
    variables = {"MASTER_ADDR": address, "MASTER_PORT": port, "WORLD_SIZE": job.ranks, **job.env}
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    arrivals = Arrivals(folder / "arrivals.jsonl", job.ranks)
    pids = [_fork(process.run_rank, job, rank, folder, arrivals, factories) for rank in range(job.ranks)]
    _publish(folder / "pids.json", pids)
    store = torch.distributed.TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    _publish(folder / "statuses.json", _wait_for_ranks(pids, arrivals, job.timeout_s))
    del store


def _wait_for_ranks(pids, arrivals, timeout_s):
    told_to_end = []
    signal.signal(signal.SIGTERM, lambda *details: told_to_end.append(True))
    deadline_s = time.monotonic() + timeout_s
    statuses = {}

    def signal_the_rest(number):
        for pid in set(pids) - set(statuses):
            os.kill(pid, number)

    while len(statuses) < len(pids):
        time.sleep(_POLL_S)
        failed_before = any(statuses.values())
        for pid in set(pids) - set(statuses):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                statuses[pid] = os.waitstatus_to_exitcode(status)
                arrivals.stop(pids.index(pid))
        if told_to_end or time.monotonic() > deadline_s:
            signal_the_rest(signal.SIGKILL)
        elif any(statuses.values()) and not failed_before:
            signal_the_rest(signal.SIGTERM)
            deadline_s = time.monotonic() + _GRACE_S
    return [statuses[pid] for pid in pids]


def _publish(path, value):
    path.with_suffix(".new").write_text(json.dumps(value))
    path.with_suffix(".new").rename(path)


if __name__ == "__main__":
    main()
