"""The test's side: starts jobs, and reads what became of them."""

from __future__ import annotations

import contextlib
import json
import pickle
import select
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass, replace
from pathlib import Path

from tests.support.launch import environment

from .job import Job
from .rank import truth_path
from .truth import Truth

_SERVER_TIMEOUT_S = 240


@dataclass(frozen=True)
class Outcome:
    job: Job
    #: The package's run directory.
    run: Path
    output: str
    #: For each rank. None while it runs; negative for a signal.
    statuses: list[int | None]
    #: For each rank. None if a signal ended it first.
    truths: list[Truth | None]

    def check(self) -> Outcome:
        assert set(self.statuses) == {0}, f"exit statuses {self.statuses}:\n{self.output[-8000:]}"
        return self

    @property
    def losses(self) -> dict[int, float]:
        return {step.number: step.loss for step in self.truths[-1].steps}

    def total_ms(self, steps=None) -> float:
        """The time of these steps, or of all, as a mean over the ranks."""
        every = [step for truth in self.truths for step in truth.steps]
        return sum(step.step_ms for step in every if steps is None or step.number in steps) / self.job.ranks

    def cost_against(self, healthy: Outcome, steps=None) -> float:
        """The share of this job's time that its faults cost."""
        return 1 - healthy.total_ms(steps) / self.total_ms(steps)


class RunningJob:
    def __init__(self, job, folder):
        self.job, self.run, self._folder = job, Path(job.env["MINDSPEED_PERF_DIR"]), folder
        self._deadline_s = time.monotonic() + job.timeout_s

    def pids(self) -> list[int]:
        self._wait_until(lambda: self._read("pids.json"))
        return self._read("pids.json")

    def wait(self) -> Outcome:
        self._wait_until(lambda: self._read("statuses.json"))
        return self._outcome()

    def wait_until_hung(self) -> Outcome:
        """Return once every rank has blocked for ever or ended. The blocked ones stay alive."""
        paths = [truth_path(self._folder, rank) for rank in range(self.job.ranks)]
        self._wait_until(lambda: all(map(Path.exists, paths)) or self._read("statuses.json"))
        outcome = self._outcome()
        assert outcome.statuses[0] is None, f"it ended with {outcome.statuses}:\n{outcome.output[-8000:]}"
        return outcome

    def _wait_until(self, condition):
        while not condition():
            assert time.monotonic() < self._deadline_s, f"timed out:\n{self._outcome().output[-8000:]}"
            time.sleep(0.02)

    def _read(self, name):
        path = self._folder / name
        return json.loads(path.read_text()) if path.exists() else None

    def _outcome(self):
        paths = [truth_path(self._folder, rank) for rank in range(self.job.ranks)]
        return Outcome(
            self.job,
            self.run,
            (self._folder / "output.txt").read_text(errors="replace"),
            self._read("statuses.json") or [None] * self.job.ranks,
            [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths],
        )


class Cluster:
    """Keeps a server for each Megatron release until it is closed. Jobs get folders under `folder`."""

    def __init__(self, folder):
        self._folder = folder
        self._servers = {}
        self._outcomes = {}

    def run(self, job: Job) -> Outcome:
        """A job that must succeed. The same job is run only once, so leave its files as they are."""
        if repr(job) not in self._outcomes:
            with self.start(job) as running:
                self._outcomes[repr(job)] = running.wait()
        return self._outcomes[repr(job)].check()

    @contextlib.contextmanager
    def start(self, job: Job, cwd: Path | None = None):
        """Give a `RunningJob`, and kill what is left of it on leaving. Launches of one job share `cwd`."""
        folder = Path(tempfile.mkdtemp(prefix="job-", dir=self._folder))
        cwd = cwd or folder
        self._ask(job.megatron, "ready")
        job = replace(
            job,
            env={"MINDSPEED_PERF_DIR": cwd / "run", **job.env},
            start_s=job.start_s or float(int(time.time())),
            hook=textwrap.dedent(job.hook),
        )
        (folder / "job.pickle").write_bytes(pickle.dumps((job, cwd)))
        (folder / "output.txt").touch()
        supervisor = self._ask(job.megatron, f"start {folder}")
        try:
            yield RunningJob(job, folder)
        finally:
            self._ask(job.megatron, f"end {supervisor}")

    def close(self):
        for server in self._servers.values():
            try:
                server.communicate(timeout=_SERVER_TIMEOUT_S)
            finally:
                server.kill()

    def _ask(self, megatron, request):
        log = self._folder / f"server-{megatron}.txt"
        if megatron not in self._servers:
            with log.open("w") as errors:
                self._servers[megatron] = subprocess.Popen(
                    [sys.executable, "-m", f"{__package__}.server"],
                    env=environment(megatron, {"PYTHONHASHSEED": "0"}),
                    cwd=self._folder,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    text=True,
                )
        server = self._servers[megatron]
        print(request, file=server.stdin, flush=True)
        answered, _, _ = select.select([server.stdout], [], [], _SERVER_TIMEOUT_S)
        answer = server.stdout.readline() if answered else ""
        assert answer, f"the server does not answer:\n{log.read_text()[-8000:]}"
        return int(answer)
