"""Prints the values of CUDA_DEVICE_MAX_CONNECTIONS that Megatron accepts for each job and GPU."""

from __future__ import annotations

import json
import os
import sys

from mindspeed_perf import cpu_mode

VARIABLE = "CUDA_DEVICE_MAX_CONNECTIONS"


def accepts(value, flags, capability) -> bool:
    from megatron.training import arguments

    os.environ.pop(VARIABLE, None)
    os.environ.update({VARIABLE: value} if value else {}, WORLD_SIZE="2")
    arguments.get_device_arch_version = lambda: int(float(capability))
    sys.argv[1:] = flags
    try:
        arguments.validate_args(arguments.parse_args())
    except AssertionError as error:
        if VARIABLE not in str(error):
            raise
        return False
    return True


if __name__ == "__main__":
    jobs, *common = sys.argv[1:]
    cpu_mode.enable()
    accepted = [
        [value for value in (None, "1") if accepts(value, [*common, *flags.split()], capability)]
        for flags, capability in json.loads(jobs)
    ]
    print(json.dumps(accepted))
