"""Several jobs of real `pretrain()` on one device, which take turns of a few steps.

Each is a process of its own, with the package off or on from its start. They set up together, and
then only one runs at a time, so all meet the same state of the machine and read the same batches.
"""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import mindspeed_perf
from mindspeed_perf.demo import command
from mindspeed_perf.runtime import session
from mindspeed_perf.schema.errors import UserError

#: More steps than any job is given, so that none evaluates or ends by itself.
ENDLESS = 100_000
_TAIL_LINES = 15


class Variant(NamedTuple):
    on: bool
    flags: Sequence[str] = ()
    settings: Mapping[str, str] = {}


class Step(NamedTuple):
    """A whole iteration of Megatron's loop, with its logging."""

    wall_ms: float
    #: CPU time of the training thread.
    thread_ms: float
    #: CPU time of all other threads since the step before, the waits between turns included.
    other_threads_ms: float
    loss: float
    profiled: bool


class Job:
    def __init__(self, name: str, variant: Variant, folder: Path, cpu: bool, fork: bool) -> None:
        self.name, self.variant = name, variant
        self.run_directory, self._log = folder / "run", folder / "output.log"
        folder.mkdir(parents=True)
        context = multiprocessing.get_context("fork" if fork else "spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_train, args=(variant, folder, cpu, far_end, self._pipe))
        self._process.start()
        far_end.close()

    def receive(self, deadline_s: float) -> Any:
        if not self._pipe.poll(max(0.0, deadline_s - time.monotonic())):
            raise UserError(f"the job '{self.name}' ran out of time; its log is {self._log}")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            tail = self._log.read_text(errors="replace").splitlines() if self._log.exists() else []
            raise UserError("\n".join([f"the job '{self.name}' failed:", *tail[-_TAIL_LINES:]])) from None

    def take_turn(self, steps: int, deadline_s: float) -> list[Step]:
        self._pipe.send(steps)
        return list(self.receive(deadline_s))

    def finish(self, deadline_s: float) -> None:
        """Returns when the records are on disk. A job that did not run as its variant says is an error."""
        self._pipe.send(0)
        status = self.receive(deadline_s)
        states = {status[feature]["state"] for feature in ("timers", "recording")}
        if states != {"applied" if self.variant.on else "skipped"}:
            raise UserError(f"in the job '{self.name}' the package was not as asked: {status}")

    def kill(self) -> None:
        self._process.kill()
        self._process.join(5)


@contextlib.contextmanager
def started(
    variants: Mapping[str, Variant], folder: Path, cpu: bool, deadline_s: float, fork: bool = False
) -> Iterator[list[Job]]:
    """Yields when every job has done its first step. To `fork`, call `load_megatron` first."""
    with contextlib.ExitStack() as stack:
        jobs = []
        for number, (name, variant) in enumerate(variants.items()):
            jobs.append(Job(name, variant, folder / str(number), cpu, fork))
            stack.callback(jobs[-1].kill)
        for job in jobs:
            job.receive(deadline_s)
        yield jobs


def one_round(jobs: list[Job], number: int, steps: int, deadline_s: float) -> dict[str, list[Step]]:
    """The order rotates, so that a device which warms up or throttles favours no job."""
    shift = number % len(jobs)
    return {job.name: job.take_turn(steps, deadline_s) for job in jobs[shift:] + jobs[:shift]}


def load_megatron(cpu: bool) -> None:
    """For one rank, with the package's default settings."""
    os.environ.update(command.environment())
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    for setting in session.SETTINGS:
        os.environ.pop(setting.variable, None)
    if cpu:
        importlib.import_module("mindspeed_perf.cpu_mode").enable()
    importlib.import_module("mindspeed_perf.demo.train")


def _train(variant: Variant, folder: Path, cpu: bool, pipe: Any, parents_end: Any) -> None:
    parents_end.close()  # So that this job ends if its parent is killed.
    os.chdir(folder)
    with open("output.log", "w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    try:
        load_megatron(cpu)
        if variant.on:
            os.environ.update(variant.settings, MINDSPEED_PERF_DIR=str(folder / "run"))
            importlib.import_module("mindspeed_perf.patch")
        training = sys.modules["megatron.training.training"]
        vars(training)["training_log"] = _Turnstile(training.training_log, pipe)
        flags = command.megatron_flags(ENDLESS, stages=1)
        flags.remove("--no-barrier-with-level-1-timing")  # Stock timers are measured as they come.
        own = "--timing-log-level 0 --log-interval 10 --eval-iters 0 --lr-warmup-iters 0"
        sys.argv = ["train.py", *flags, *own.split(), *variant.flags]
        sys.modules["mindspeed_perf.demo.train"].main()
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(1)  # A process group that is left to the interpreter's exit can hang it.


class _Turnstile:
    """Wraps Megatron's `training_log`, which ends each iteration and which the package leaves alone."""

    def __init__(self, training_log: Any, pipe: Any) -> None:
        self._training_log, self._pipe = training_log, pipe
        self._steps: list[Step] = []
        self._allowed = 1
        self._wall_s = self._thread_s = self._others_s = 0.0

    def __call__(self, losses: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        result = self._training_log(losses, *args, **kwargs)
        loss = losses["lm loss"].item()  # Waits for the device, so that no work spills into another's turn.
        wall_s, thread_s = time.perf_counter(), time.thread_time()
        others_s = time.process_time() - thread_s
        spent_s = (wall_s - self._wall_s, thread_s - self._thread_s, others_s - self._others_s)
        profiled = sys.modules["torch"].autograd._profiler_enabled()
        self._steps.append(Step(spent_s[0] * 1e3, spent_s[1] * 1e3, spent_s[2] * 1e3, loss, profiled))
        if len(self._steps) == self._allowed:
            self._wait_for_turn()
        self._wall_s, self._thread_s, self._others_s = time.perf_counter(), time.thread_time(), others_s
        return result

    def _wait_for_turn(self) -> None:
        self._pipe.send(self._steps)
        self._steps, self._allowed = [], self._pipe.recv()
        if not self._allowed:
            status = mindspeed_perf.status()
            mindspeed_perf.undo()
            self._pipe.send(status)
            os._exit(0)
