"""Trains as pretrain_job does, then prints what each patch did."""

import json
import sys

import mindspeed_perf
from tests.jobs import pretrain_job

if __name__ == "__main__":
    pretrain_job.main()
    sys.stdout.write(f"\nstatus {json.dumps(mindspeed_perf.status())}\n")
