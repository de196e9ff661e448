"""A job that a test steers while it runs, by making and removing files in its working directory.

`slow` makes rank 1 a straggler, `hang` holds it inside a forward, and `stop` ends the job after a step.
Sleeps stand for compute, so that the job is cheap and a busy machine fakes no fault.
"""

import os
import time

import torch

from tests.jobs import pretrain_job

FORWARD_S = 0.2
SLOW_FORWARD_S = 0.5


def forward_step(data_iterator, model):
    is_faulty = torch.distributed.get_rank() == 1
    result = pretrain_job.train.forward_step(data_iterator, model)
    time.sleep(SLOW_FORWARD_S if is_faulty and os.path.exists("slow") else FORWARD_S)
    while is_faulty and os.path.exists("hang"):
        time.sleep(0.05)
    return result


def stopping_on_request(training_log):
    def log(*args, **kwargs):
        # The ranks must agree on the last step, though one may see the file a step sooner.
        stop = torch.tensor([int(os.path.exists("stop"))])
        torch.distributed.all_reduce(stop)
        if stop.item():
            pretrain_job.train.get_args().train_iters = 0
        return training_log(*args, **kwargs)

    return log


if __name__ == "__main__":
    training = pretrain_job.train.megatron_training
    training.training_log = stopping_on_request(training.training_log)
    pretrain_job.main(forward_step)
