"""Snapshots of simulated jobs in the states that alerts and metrics tell apart."""

import argparse
import json
import time
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

from mindspeed_perf.analysis.live.watcher import Watcher
from mindspeed_perf.cli import watch_outputs
from mindspeed_perf.schema.files import HEARTBEAT_SUFFIX
from tests.support.heartbeats import FORWARD, GRAD_SYNC, stack
from tests.support.synthetic_job import Job, write_run

RUNNING = Job(stages=1, dp=4, microbatches=2, steps=30, ranks_per_host=2, state="running")


def beat(folder, job, stalled=None, inside=(), **keys):
    """Fresh heartbeats. With `stalled`, that rank is stuck in a forward and the others wait for it."""
    for rank in range(job.world_size):
        fields = {"state": job.state, "time_s": time.time(), "step": job.last_step + 1, "quiet_s": 0}
        spans = list(inside)
        if stalled is not None:
            spans.append(FORWARD if rank == stalled else GRAD_SYNC)
            fields.update(quiet_s=130, stack=stack("forward" if rank == stalled else "all_reduce"))
        path = Path(folder, f"rank-{rank:05d}", job.launch + HEARTBEAT_SUFFIX)
        path.write_text(json.dumps({**fields, "open_spans": spans, **keys}))


def look_at(job=RUNNING, **beats):
    with TemporaryDirectory() as folder:
        write_run(folder, job)
        beat(folder, job, **beats)
        return Watcher([folder]).refresh()


@lru_cache(maxsize=None)
def look(stalled=None, state="running", **changes):
    """The tests share these."""
    return look_at(RUNNING.but(state=state, **changes), stalled=stalled)


def output_options(*words, once=False):
    parser = argparse.ArgumentParser()
    parser.set_defaults(once=once, launch=None)
    watch_outputs.add_arguments(parser)
    return parser.parse_args(map(str, words))
