"""The names of a run and of a launch, and how the ranks agree on them without a collective."""

from __future__ import annotations

import datetime
import hashlib
import json
import os
import threading
from typing import Any, NamedTuple

from mindspeed_perf.runtime.recording.settings import DIR
from mindspeed_perf.runtime.store import from_rank_0
from mindspeed_perf.schema.files import safe_name

_DEFAULT_PARENT = "mindspeed_perf_runs"
_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "MA_JOB_ID", "VC_JOB_ID")
AGREEMENT_TIMEOUT_S = 30.0


class LaunchName(NamedTuple):
    name: str
    #: None where the launch's own name serves for the run.
    run_folder: str | None
    parent: str
    agreed: bool = True

    @property
    def folder(self) -> str:
        return self.run_folder or os.path.join(self.parent, self.name)


def propose(save_folder: str | None) -> LaunchName:
    now = datetime.datetime.now(datetime.timezone.utc)
    name = f"{now:%Y%m%d-%H%M%S}.{now.microsecond // 1000:03d}-{os.urandom(2).hex()}"
    parent = os.path.abspath(_DEFAULT_PARENT)
    job_id = next((os.environ[variable] for variable in _JOB_IDS if os.environ.get(variable)), None)
    if DIR.read():
        folder = os.path.abspath(DIR.read())
    elif save_folder:
        path = os.path.abspath(save_folder)
        digest = hashlib.sha256(os.fsencode(path)).hexdigest()[:6]
        folder = os.path.join(parent, f"{safe_name(os.path.basename(path))}-{digest}")
    else:
        folder = os.path.join(parent, f"job-{safe_name(job_id)}") if job_id else None
    return LaunchName(name, folder, parent)


def agree(own: LaunchName, store: Any, rank: int, world_size: int, give_up: threading.Event) -> LaunchName:
    """Rank 0's names if they arrive in time, else this rank's own."""
    if world_size == 1:
        return own
    proposal = json.dumps([own.name, os.path.basename(own.folder)])
    agreed = None
    if store is not None:
        agreed = from_rank_0(store, "launch", rank, proposal, AGREEMENT_TIMEOUT_S, give_up)
    if agreed is None:
        return own._replace(agreed=False)
    name, run_name = json.loads(agreed)
    return own._replace(
        name=name, run_folder=own.run_folder if DIR.read() else os.path.join(own.parent, run_name)
    )
