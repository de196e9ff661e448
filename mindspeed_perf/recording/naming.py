"""The names of a run and of a launch, and how the ranks agree on them without a collective."""

from __future__ import annotations

import datetime
import hashlib
import json
import os
import sys
import threading
from typing import Any, NamedTuple

from mindspeed_perf import settings
from mindspeed_perf.recording.metrics import safe_name

_DEFAULT_PARENT = "mindspeed_perf_runs"
_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "MA_JOB_ID", "VC_JOB_ID")
AGREEMENT_TIMEOUT_S = 30.0
_POLL_S = 0.25


class Launch(NamedTuple):
    name: str
    #: None where the launch's own name serves for the run.
    run_folder: str | None
    parent: str
    agreed: bool = True

    @property
    def folder(self) -> str:
        return self.run_folder or os.path.join(self.parent, self.name)


def propose(save_folder: str | None) -> Launch:
    now = datetime.datetime.now(datetime.timezone.utc)
    name = f"{now:%Y%m%d-%H%M%S}.{now.microsecond // 1000:03d}-{os.urandom(2).hex()}"
    parent = os.path.abspath(_DEFAULT_PARENT)
    job_id = next((os.environ[variable] for variable in _JOB_IDS if os.environ.get(variable)), None)
    if settings.DIR.read():
        folder = os.path.abspath(settings.DIR.read())
    elif save_folder:
        path = os.path.abspath(save_folder)
        digest = hashlib.sha256(os.fsencode(path)).hexdigest()[:6]
        folder = os.path.join(parent, f"{safe_name(os.path.basename(path))}-{digest}")
    else:
        folder = os.path.join(parent, f"job-{safe_name(job_id)}") if job_id else None
    return Launch(name, folder, parent)


def default_store() -> Any:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return None
    return distributed.distributed_c10d._get_default_store()


def agree(own: Launch, store: Any, rank: int, world_size: int, give_up: threading.Event) -> Launch:
    """Rank 0's names if they arrive in time, else this rank's own."""
    if world_size == 1:
        return own
    if store is None:
        return own._replace(agreed=False)
    try:
        # The store can outlive an elastic restart, so each launch has keys of its own.
        key = f"mindspeed_perf/launch/{store.add(f'mindspeed_perf/launches/{rank}', 1)}"
        if rank == 0:
            store.set(key, json.dumps([own.name, os.path.basename(own.folder)]))
            store.add(key + "/ready", 1)
            return own
        # Polled, because a blocking get would lock the job's own threads out of the store.
        for _ in range(int(AGREEMENT_TIMEOUT_S / _POLL_S) + 1):
            if store.add(key + "/ready", 0):
                name, run_name = json.loads(store.get(key))
                folder = own.run_folder if settings.DIR.read() else os.path.join(own.parent, run_name)
                return own._replace(name=name, run_folder=folder)
            if give_up.wait(_POLL_S):
                break
    except RuntimeError:
        pass  # The store has gone, as it does when rank 0 dies.
    return own._replace(agreed=False)
