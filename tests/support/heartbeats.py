"""A simulated job whose heartbeats a test writes by hand."""

import json
import time
from pathlib import Path
from types import SimpleNamespace

from mindspeed_perf.analysis.health import liveness
from mindspeed_perf.schema.files import HEARTBEAT_SUFFIX, STEPS_SUFFIX
from mindspeed_perf.schema.stack_dumps import STACKS_SUFFIX
from tests.support.run_edits import edit_lines
from tests.support.runs import report_json, report_text
from tests.support.synthetic_job import Job, write_run

FORWARD = {"name": "forward-compute", "kind": "forward", "microbatch": 2, "chunk": 0}
RECEIVE = {"name": "forward-recv", "kind": "p2p"}
GRAD_SYNC = {"name": "all-grads-sync", "kind": "grad_sync"}
OPTIMIZER = {"name": "optimizer", "kind": "optimizer"}
CHECKPOINT = {"name": "checkpoint", "kind": "checkpoint"}
EVALUATE = {"name": "evaluate", "kind": "evaluate"}
THREAD = 0x7F00


def stack(*functions):
    return [f'  File "train.py", line 1, in {name}\n' for name in functions]


def group(role, ranks, sequence):
    members = [[rank, rank + 1, 1] for rank in ranks]
    return {"name": role, "roles": [role], "backend": "nccl", "members": members, "sequence": sequence}


def behind(*spans, step=6):
    return {"state": "behind", "step": step, "open_spans": spans}


class HandWrittenRun:
    """Five steps are done. The reader's waits take no time, and the ranks in `alive` beat during them."""

    def __init__(self, monkeypatch, **options):
        self.job = Job(**{"stages": 4, "microbatches": 4, "steps": 5, **options})
        write_run("run", self.job)
        self._files = sorted(Path("run").glob(f"*/*{STEPS_SUFFIX}"))
        self.ranks, self.alive = range(len(self._files)), set()
        self.now_s, self.waited_s = time.time(), 0.0
        clock = SimpleNamespace(time=time.time, monotonic=lambda: self.waited_s, sleep=self._sleep)
        monkeypatch.setattr(liveness, "time", clock)

    def _sleep(self, seconds):
        self.waited_s += seconds
        for rank in self.alive:
            beat = json.loads(self.path(rank).read_text())
            self.path(rank).write_text(json.dumps({**beat, "time_s": beat["time_s"] + seconds}))

    def path(self, rank, suffix=HEARTBEAT_SUFFIX):
        return self._files[rank].with_name(self._files[rank].name.replace(STEPS_SUFFIX, suffix))

    def change_headers(self, change):
        edit_lines(Path("run"), "run", change)

    def add_line(self, rank, **line):
        with self._files[rank].open("a") as file:
            print(json.dumps(line), file=file)

    def beat(self, rank, *spans, at_s=0, alive=True, **keys):
        beat = {"state": "running", "time_s": self.now_s + at_s, "step": 6, "quiet_s": 0, "thread": THREAD}
        self.path(rank).write_text(json.dumps({**beat, "open_spans": spans, **keys}))
        (self.alive.add if alive else self.alive.discard)(rank)

    def stall(self, rank, *spans, **keys):
        device = {"state": "caught_up", "step": 6, "open_spans": spans}
        self.beat(rank, *spans, **{"quiet_s": 300, "stack": stack("wait"), "device": device, **keys})

    def end(self, rank, how, at_s, **keys):
        state = "failed" if how == "exception" or keys.get("status") else "finished"
        ended = {"how": how, "time_s": self.now_s + at_s, "step": 6, "stack": stack(how), **keys}
        self.beat(rank, at_s=at_s, alive=False, state=state, ended=ended)

    def lose_peer(self, rank, at_s):
        self.end(rank, "exception", at_s, error="RuntimeError", peer_lost=True)

    def terminate(self, rank):
        """After its last beat."""
        self._dump(rank, "Stack (most recent call first):\n" + "".join(stack("terminated")))

    def hold_lock(self, rank, function):
        threads = {1: "another_thread", THREAD: function}
        dumps = (
            f"Thread {id:#x} (most recent call first):\n{stack(name)[0]}" for id, name in threads.items()
        )
        self._dump(rank, "Timeout (0:05:00)!\n" + "\n".join(dumps))

    def _dump(self, rank, text):
        self.alive.discard(rank)
        with self.path(rank, STACKS_SUFFIX).open("a") as file:
            file.write(text)

    def health(self):
        return report_json("run")["health"]

    def suspects(self):
        health = self.health()
        return health["suspect_ranks"], health["suspect_reason"]

    def text(self, *arguments):
        return report_text("run", *arguments)
