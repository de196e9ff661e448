"""The names of a run and of a launch, and how the ranks agree on them without a collective."""

from __future__ import annotations

import datetime
import glob
import hashlib
import json
import os
import threading
from typing import Any, NamedTuple

from mindspeed_perf.runtime.recording.settings import DIR
from mindspeed_perf.runtime.store import from_rank_0
from mindspeed_perf.schema.files import STEPS_SUFFIX, safe_name
from mindspeed_perf.schema.model_shape import ModelShape

_DEFAULT_PARENT = "mindspeed_perf_runs"
_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "MA_JOB_ID", "VC_JOB_ID")
AGREEMENT_TIMEOUT_S = 30.0
_LOOKING_TIMEOUT_S = 5.0
_LONGEST_HEADER_BYTES = 2**20


class LaunchName(NamedTuple):
    name: str
    #: None where the launch's own name serves for the run.
    run_folder: str | None
    parent: str
    agreed: bool = True

    @property
    def folder(self) -> str:
        return self.run_folder or os.path.join(self.parent, self.name)


def rank_folder(run_folder: str, rank: int) -> str:
    return os.path.join(run_folder, f"rank-{rank:05d}")


def propose(save_folder: str | None, earlier_folder: str | None = None) -> LaunchName:
    """`earlier_folder` is where this process recorded before an in-process restart."""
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
        folder = os.path.join(parent, f"job-{safe_name(job_id)}") if job_id else earlier_folder
    return LaunchName(name, folder, parent)


def apart_from_other_models(launch: LaunchName, model: ModelShape) -> LaunchName:
    """A folder of the model's own, if the usual one holds another model. Rank 0 decides for all."""
    if launch.run_folder is None or DIR.read() or model == ModelShape():
        return launch
    usual, own = launch.run_folder, f"{launch.run_folder}-{model.digest()}"
    chosen = [usual]

    def choose() -> None:
        if os.path.isdir(own) or _holds_only_other_models(usual, model):
            chosen.append(own)

    # On a thread, so that a disk that hangs cannot stop the job from starting.
    thread = threading.Thread(target=choose, name="mindspeed_perf-naming", daemon=True)
    thread.start()
    thread.join(_LOOKING_TIMEOUT_S)
    return launch._replace(run_folder=chosen[-1])


def _holds_only_other_models(folder: str, model: ModelShape) -> bool:
    found_another = False
    pattern = os.path.join(glob.escape(rank_folder(folder, 0)), "*" + STEPS_SUFFIX)
    for path in sorted(glob.glob(pattern), reverse=True):
        try:
            with open(path, "rb") as file:
                recorded = ModelShape.from_header(json.loads(file.readline(_LONGEST_HEADER_BYTES)))
        except (AttributeError, OSError, RecursionError, ValueError):
            continue
        if recorded.is_another_model_than(model):
            found_another = True
        elif recorded != ModelShape():
            return False
    return found_another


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
