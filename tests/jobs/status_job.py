"""Trains as pretrain_job does, then prints what each patch did and the blocking calls of a steady step.

CLOCK_SKEW_S shifts this node's clock. HANG="RANK STEP" makes that rank's loader hang.
"""

import collections
import functools
import json
import os
import sys
import time

import torch

import mindspeed_perf
from mindspeed_perf.runtime.device import Device

STEADY_STEPS = (4, 5)
COLLECTIVES = (
    "barrier",
    "all_reduce",
    "broadcast",
    "all_gather",
    "all_gather_into_tensor",
    "reduce_scatter_tensor",
)
calls = collections.Counter()
iteration = 0


def count(owner, name):
    original = getattr(owner, name)

    @functools.wraps(original)
    def counted(*args, **kwargs):
        if iteration in STEADY_STEPS:
            calls[name] += 1
        return original(*args, **kwargs)

    setattr(owner, name, counted)


def hang_in_the_loader():
    time.sleep(600)


def main():
    for name in COLLECTIVES:
        count(torch.distributed, name)
    # In CPU mode our own waits go to the CPU device, and Megatron's to torch.cuda.
    count(torch.cuda, "synchronize"), count(Device, "synchronize"), count(torch.Tensor, "item")
    now, skew_s = time.time, float(os.environ.get("CLOCK_SKEW_S", 0))
    time.time = lambda: now() + skew_s
    from tests.jobs import pretrain_job

    def forward_step(data_iterator, model):
        global iteration
        iteration = pretrain_job.finished_iterations() + 1
        if os.environ.get("HANG") == f"{os.environ['RANK']} {iteration}":
            hang_in_the_loader()
        return pretrain_job.train.forward_step(data_iterator, model)

    pretrain_job.main(forward_step)
    sys.stdout.write(f"\nstatus {json.dumps(mindspeed_perf.status())}\n")
    sys.stdout.write(f"\ncalls {os.environ['RANK']} {sorted(calls.items())}\n")


if __name__ == "__main__":
    main()
