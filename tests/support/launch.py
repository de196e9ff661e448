"""Starts fresh interpreters and torchrun jobs: on loopback, under a timeout, in a clean environment.

A value of None in `env` removes that variable. Nothing here checks the exit status: call `.check()`.
A `warm` interpreter has imported torch already (see warm_python.py). torchrun and its workers are warm.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ContextManager, Iterator, Mapping, Optional, Sequence

import psutil

from mindspeed_perf.demo.command import free_port
from tests.support import warm_python

ROOT = Path(__file__).resolve().parents[2]
JOBS = ROOT / "tests" / "jobs"
PRETRAIN_JOB = JOBS / "pretrain_job.py"
DEFAULT_MEGATRON = "0.17.1"
TIMEOUT_S = 300.0

# Two pipeline stages when there are two processes, four microbatches a step, dropout on.
TINY_MODEL_FLAGS = """
    --num-layers 4 --hidden-size 32 --num-attention-heads 4 --seq-length 32 --max-position-embeddings 32
    --micro-batch-size 2 --global-batch-size 8 --lr 1e-2 --lr-decay-style constant
    --distributed-backend gloo --transformer-impl local --num-workers 0
    --log-interval 1 --eval-iters 1 --eval-interval 1000 --no-one-logger
    --no-masked-softmax-fusion --no-gradient-accumulation-fusion --no-persist-layer-norm
""".split()  # noqa: SIM905
TRAIN_ITERS = 6

Environment = Optional[Mapping[str, Optional[str]]]

_SCRUBBED = ("MINDSPEED_PERF", "ML_VERSION", "VIRTUAL_VRAM_SIZE", "PYTHONDONTWRITEBYTECODE", "PYTHONPATH")
_LOSS_LINE = re.compile(r"^microbatch-loss (\d+) (\S+) (\d+)$", re.MULTILINE)


@dataclass(frozen=True)
class Result:
    output: str  # stdout and stderr of every rank, together
    returncode: int

    @property
    def losses(self) -> dict[int, float]:
        """Iteration (from 1) -> mean loss per token, from the lines that pretrain_job.py prints."""
        microbatches: dict[int, list[tuple[float, int]]] = {}
        for iteration, loss, tokens in _LOSS_LINE.findall(self.output):
            microbatches.setdefault(int(iteration), []).append((float(loss), int(tokens)))
        # fsum is exact, so the order in which the ranks printed does not matter.
        return {
            iteration: math.fsum(loss for loss, _ in parts) / sum(tokens for _, tokens in parts)
            for iteration, parts in sorted(microbatches.items())
        }

    def check(self) -> Result:
        assert self.returncode == 0, f"exit status {self.returncode}:\n{self.output[-8000:]}"
        return self


class Running:
    """A command that was started and not waited for."""

    def __init__(
        self, process: subprocess.Popen[bytes] | warm_python.Process, log: Path, timeout: float
    ) -> None:
        self.process = process
        self._log = log
        self._deadline = time.monotonic() + timeout
        self._descendants: set[psutil.Process] = set()

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def worker_pids(self) -> dict[int, int]:
        """Local rank -> process id, for torchrun's workers, which are forked in that order."""
        workers = psutil.Process(self.process.pid).children()
        workers.sort(key=lambda worker: (worker.create_time(), worker.pid))
        return {rank: worker.pid for rank, worker in enumerate(workers)}

    def wait_for(self, pattern: str) -> re.Match[str]:
        """Wait until the output matches a regular expression."""
        while True:
            ended = self._has_ended()
            match = re.search(pattern, self.output)
            if match:
                return match
            assert not ended, f"ended without printing {pattern!r}:\n{self.output[-8000:]}"

    def wait(self) -> Result:
        while not self._has_ended():
            pass
        return Result(self.output, self.process.returncode)

    def kill(self) -> None:
        """End the command and all that it started. torchrun puts each worker in a group of its own."""
        self._note_descendants()
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        for descendant in self._descendants:
            # psutil refuses to signal a process id that has since been reused.
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.kill()
        self.process.wait()

    def _has_ended(self) -> bool:
        self._note_descendants()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(0.2)
            return True
        assert time.monotonic() < self._deadline, f"timed out:\n{self.output[-8000:]}"
        return False

    def _note_descendants(self) -> None:
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._descendants.update(psutil.Process(self.process.pid).children(recursive=True))


def megatron_path(version: str) -> Path:
    path = ROOT / ".cache" / "megatron" / version
    assert (path / "megatron").is_dir(), f"Megatron {version} is not in {path}: scripts/test.sh fetches it"
    return path


def environment(megatron: str | None = None, env: Environment = None) -> dict[str, str]:
    """A PYTHONPATH in `env` is put in front of Megatron's folder and the checkout."""
    merged: dict[str, str | None] = {
        name: value for name, value in os.environ.items() if not name.startswith(_SCRUBBED)
    }
    merged.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", PYTHONUNBUFFERED="1")
    merged.update(env or {})
    folders = [merged.get("PYTHONPATH"), megatron and megatron_path(megatron), ROOT]
    merged["PYTHONPATH"] = os.pathsep.join(str(folder) for folder in folders if folder)
    return {name: str(value) for name, value in merged.items() if value is not None}


@contextlib.contextmanager
def start_python(
    words: Sequence[object],
    megatron: str | None = None,
    env: Environment = None,
    timeout: float = TIMEOUT_S,
    cwd: Path | None = None,
    *,
    warm: bool = False,
    workers: int = 0,
) -> Iterator[Running]:
    """Start `python WORDS...`, in a temporary folder unless `cwd` is given, and end it on leaving."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.NamedTemporaryFile("ab") as log:
        texts, variables, folder = list(map(str, words)), environment(megatron, env), str(cwd or scratch)
        if warm:
            process = warm_python.start(warm_python.Program(texts, variables, folder, log.name, workers))
        else:
            process = subprocess.Popen(
                [sys.executable, *texts],
                env=variables,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        running = Running(process, Path(log.name), timeout)
        try:
            yield running
        finally:
            running.kill()


def run_python(
    code_or_script: str | Path,
    megatron: str | None = None,
    env: Environment = None,
    timeout: float = TIMEOUT_S,
    *,
    args: Sequence[object] = (),
    cwd: Path | None = None,
    warm: bool = False,
) -> Result:
    """Run a script (a Path) or source code (a string, which may be indented) in a fresh interpreter."""
    target = [code_or_script] if isinstance(code_or_script, Path) else ["-c", textwrap.dedent(code_or_script)]
    with start_python([*target, *args], megatron, env, timeout, cwd, warm=warm) as running:
        return running.wait()


def start_torchrun(
    script: str | Path,
    args: Sequence[object] = (),
    nproc: int = 2,
    megatron: str | None = DEFAULT_MEGATRON,
    env: Environment = None,
    cwd: Path | None = None,
    patched: bool = True,
    *,
    timeout: float = TIMEOUT_S,
    nnodes: int = 1,
    node_rank: int = 0,
    port: int | None = None,
) -> ContextManager[Running]:
    """Start `torchrun -m mindspeed_perf run --cpu SCRIPT ARGS...`. The nodes of a job share a `port`."""
    words = [
        *("-m", "torch.distributed.run", "--nproc-per-node", nproc, "--nnodes", nnodes),
        *("--node-rank", node_rank, "--master-addr", "127.0.0.1", "--master-port", port or free_port()),
        *("--monitor-interval", "0.1", "-m", "mindspeed_perf", "run", "--cpu", script, *args),
    ]
    switch = {} if patched else {"MINDSPEED_PERF": "0"}
    return start_python(words, megatron, {**(env or {}), **switch}, timeout, cwd, warm=True, workers=nproc)


def torchrun(script: str | Path, args: Sequence[object] = (), *more: Any, **options: Any) -> Result:
    """`start_torchrun`, and wait for the end."""
    with start_torchrun(script, args, *more, **options) as running:
        return running.wait()


def start_pretrain(
    tmp_path: Path,
    flags: str | Sequence[object] = (),
    *,
    nproc: int = 2,
    script: str | Path = PRETRAIN_JOB,
    nnodes: int = 1,
    **options: Any,
) -> ContextManager[Running]:
    """Start the tiny model in `tmp_path`, a pipeline stage to a process. `flags` override the defaults."""
    words = flags.split() if isinstance(flags, str) else [str(flag) for flag in flags]
    # Megatron takes one or the other, and a ramp-up needs samples.
    length = [] if "--train-samples" in words else ["--train-iters", TRAIN_ITERS]
    args = [*TINY_MODEL_FLAGS, *length, "--pipeline-model-parallel-size", nproc * nnodes, *words]
    tmp_path.mkdir(parents=True, exist_ok=True)
    return start_torchrun(script, args, nproc, cwd=tmp_path, nnodes=nnodes, **options)


def pretrain(tmp_path: Path, flags: str | Sequence[object] = (), **options: Any) -> Result:
    """`start_pretrain`, and wait for the end. Options: megatron, nproc, patched, env, script, timeout."""
    with start_pretrain(tmp_path, flags, **options) as running:
        return running.wait()
