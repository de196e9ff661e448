"""Looks for requests often, and dawdles until the file `hurry` exists, so that a test can ask for a trace."""

import os
import time

from mindspeed_perf.schema import profiles
from tests.jobs import pretrain_job


def forward_step(data_iterator, model):
    time.sleep(0 if os.path.exists("hurry") else 0.06)
    return pretrain_job.train.forward_step(data_iterator, model)


if __name__ == "__main__":
    profiles.POLL_S = 0.2
    pretrain_job.main(forward_step)
