"""Replays a written run into another folder, as if its job were running there.

    growing = GrowingRun(tmp_path / "run", Job(dp=4, steps=60, fault=SlowRank(5, 1.2, when=When(31))))
    growing.advance_to(0)                     headers only: the set-up
    growing.advance_to(30)                    every rank has done step 30, and has just beaten
    growing.advance_to(33, ranks=[0, 1])      the others lag
    growing.beat(stack=["in forward"], quiet_s=70)    a stall; any key of the heartbeat can be set
    growing.finish()

A restart is a second `GrowingRun` in the same folder. Step lines keep their own times.
"""

import json
import shutil
import tempfile
import time
from pathlib import Path

from mindspeed_perf.schema.files import DETAILS_SUFFIX, HEARTBEAT_SUFFIX, SPANS_SUFFIX, STEPS_SUFFIX
from tests.support.synthetic_job import Job, write_run


class GrowingRun:
    def __init__(self, folder, source):
        """`source` is a `Job`, or a run directory with one launch."""
        self.folder = Path(folder)
        if isinstance(source, Job):
            self._scratch = tempfile.TemporaryDirectory()
            write_run(self._scratch.name, source)
            source = self._scratch.name
        self._sources = sorted(Path(source).glob("rank-*/*" + STEPS_SUFFIX))
        self._pending = [path.read_bytes().splitlines(keepends=True)[::-1] for path in self._sources]
        self._steps = [None] * len(self._sources)
        self.ranks = range(len(self._sources))

    def step_file(self, rank):
        source = self._sources[rank]
        return self.folder / source.parent.name / source.name

    def advance_to(self, step, ranks=None):
        for rank in self.ranks if ranks is None else ranks:
            path, pending = self.step_file(rank), self._pending[rank]
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                for file in self._sources[rank].parent.iterdir():
                    if file.name.endswith((SPANS_SUFFIX, DETAILS_SUFFIX)):
                        shutil.copy(file, path.parent)
            with path.open("ab") as file:
                while pending and (number := json.loads(pending[-1]).get("step", 0)) <= step:
                    file.write(pending.pop())
                    self._steps[rank] = number or self._steps[rank]
        self.beat(ranks)

    def beat(self, ranks=None, **changes):
        for rank in self.ranks if ranks is None else ranks:
            beat = {"time_s": time.time(), "state": "running", "step": self._steps[rank], "open_spans": []}
            path = str(self.step_file(rank))[: -len(STEPS_SUFFIX)] + HEARTBEAT_SUFFIX
            Path(path).write_text(json.dumps({**beat, "quiet_s": 0.0, "stack": None, **changes}))

    def finish(self):
        self.advance_to(float("inf"))
        self.beat(state="finished")
