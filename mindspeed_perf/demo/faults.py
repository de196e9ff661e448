"""The faults that `plants.py` can plant, each with a job in which the report can tell it."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

PLANTS_SCRIPT = Path(__file__).with_name("plants.py")
PROCESSES = 2
GLOBAL_BATCH_SIZE = 12
#: Over the whole run, however long that is.
LEAK_MIB = 512
_SAVE_INTERVAL = 5
# Sleeps are most of a layer's cost, so that a busy machine cannot hide the fault or fake another.
_LAYER_MS = 5


class Fault(NamedTuple):
    description: str
    ms: float
    stages: int
    layers: int = 4
    steps: int = 16


FAULTS = {
    # A rank is compared with its peers in the stage, so these two need data parallelism.
    "slow_rank": Fault("rank 1 computes slowly", ms=20, stages=1),
    "data_wait": Fault("rank 1 has a slow data loader", ms=60, stages=1),
    "gc_pause": Fault("the ranks collect garbage at different steps", ms=300, stages=1),
    "sequence_imbalance": Fault("some microbatches cost far more than others", ms=20, stages=2),
    # As heavy as four layers, so that six and two is an even split.
    "stage_imbalance": Fault("the last stage has a heavy output layer", ms=4 * _LAYER_MS, stages=2, layers=8),
    "job_slowdown": Fault("all ranks compute slowly from half-way on", ms=20, stages=1, steps=40),
    "host_work": Fault("rank 1 uploads its metrics between steps", ms=200, stages=1),
    "checkpoint": Fault("checkpoints go to slow storage", ms=1500, stages=1, steps=20),
    # In CPU mode these two count only when they are very large.
    "exposed_communication": Fault("the gradient sync is slow and not overlapped", ms=1000, stages=1),
    "jitter": Fault("every rank is late now and then, at random", ms=900, stages=1, steps=24),
    # On the host: CPU mode has no device memory.
    "memory_leak": Fault(f"rank 1 leaks {LEAK_MIB} MiB of host memory", ms=0, stages=1, steps=32),
}


def flags(cause: str, steps: int, checkpoint_folder: str) -> list[str]:
    """What to append to the demo's flags, which are for `FAULTS[cause].stages` stages."""
    values = {
        "--plant": cause,
        "--plant-rank": 1,
        "--plant-layer-ms": _LAYER_MS,
        "--num-layers": FAULTS[cause].layers,
        "--micro-batch-size": 2,
        "--global-batch-size": GLOBAL_BATCH_SIZE,
    }
    if cause == "job_slowdown":
        values["--plant-from"] = steps // 2 + 1
    if cause == "checkpoint":
        values.update(
            {"--save": checkpoint_folder, "--save-interval": _SAVE_INTERVAL, "--ckpt-format": "torch"}
        )
    return [str(word) for pair in values.items() for word in pair]
