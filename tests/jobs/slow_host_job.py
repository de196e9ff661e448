"""Loses time outside the schedule in three ways, one after another."""

import os
import time

import torch

import mindspeed_perf
from tests.jobs import pretrain_job

LOGGER_STEPS, UPLOAD_STEPS, SAVE_STEPS = range(1, 11), range(15, 21), range(21, 28)
STALL_S, SAVE_S = 0.5, 2.5


def step():
    return pretrain_job.finished_iterations() + 1


def slow_log(training_log):
    def log(*args, **kwargs):
        with mindspeed_perf.get_timers().my_upload:
            time.sleep(STALL_S * (step() in UPLOAD_STEPS))
        result = training_log(*args, **kwargs)
        time.sleep(STALL_S * (step() in LOGGER_STEPS and os.environ["RANK"] == "1"))
        return result

    return log


def slow_save(save):
    def call(*args, **kwargs):
        time.sleep(SAVE_S * (step() in SAVE_STEPS))
        return save(*args, **kwargs)

    return call


if __name__ == "__main__":
    training = pretrain_job.train.megatron_training
    training.training_log = slow_log(training.training_log)
    torch.save = slow_save(torch.save)
    pretrain_job.main()
